"""dnnlpy, through its public interface."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

import dnnlpy as dn
from benchmarks.contestants import Runner
from benchmarks.workloads import (
    DST_SCALE,
    SRC_SCALE,
    Layer,
    Network,
    Product,
    Shape,
    Workload,
    random_bytes,
    random_floats,
)


def float32(net: Network) -> Runner:
    return _forward(net, np.float32) if net.direction == "forward" else _backward(net)


def float32_direct(net: Network) -> Runner:
    return _forward(net, np.float32, "direct")


def float16(net: Network) -> Runner:
    return _forward(net, np.float16)


def bfloat16(net: Network) -> Runner:
    return _forward(net, ml_dtypes.bfloat16)


def int8(net: Network) -> Runner:
    (layer,) = net.layers
    src = _channels_last(random_bytes(layer.src_shape))
    out = dn.empty(layer.dst_shape, np.uint8, layout="channels_last")
    op = dn.Convolution(
        src,
        layer.weight_bytes(),
        layer.bias(),
        quant=dn.Quant(src_scale=SRC_SCALE, weight_scale=layer.weight_scale, dst_scale=DST_SCALE),
        post_ops=[dn.post.relu()] if layer.relu else [],
        dtype=np.uint8,
        **_geometry(layer),
    )
    run = partial(op, src, out=out)
    return Runner(run, lambda y: np.asarray(y) * DST_SCALE, dn.synchronize, path=op.path)


def one_call(work: Workload) -> Runner:
    """A function on plain NumPy arrays: every call packs, allocates its result and waits."""
    if isinstance(work, Product):
        return Runner(partial(dn.brgemm if work.batch else dn.matmul, *work.operands()), np.asarray)
    (layer,) = work.layers
    arrays = random_floats(layer.src_shape), layer.weights(), layer.bias()
    return Runner(partial(dn.conv, *arrays, **_geometry(layer)), np.asarray)


def _geometry(layer: Layer) -> dict[str, Any]:
    return {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}


def _channels_last(array: NDArray[Any]) -> Any:
    return dn.asarray(np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1))


def _primitive(
    layer: Layer, src: dn.Array, residual: list[dn.Array], algorithm: str
) -> dn.Convolution | dn.Pooling:
    if not layer.has_weights:
        kind: Any = layer.op.removesuffix("_pool")
        return dn.Pooling(src, kind, layer.kernel, stride=layer.stride, padding=layer.padding)
    post_ops = [dn.post.add(array) for array in residual] + [dn.post.relu()] * layer.relu
    weights = layer.weights().astype(src.dtype)
    return dn.Convolution(
        src, weights, layer.bias(), post_ops=post_ops, algorithm=algorithm, **_geometry(layer)
    )


def _forward(net: Network, dtype: DTypeLike, algorithm: str = "auto") -> Runner:
    """Primitive objects that write into reused buffers, with residuals in place."""
    values = [_channels_last(random_floats(net.src_shape).astype(dtype))]
    spare: dict[Shape, list[dn.Array]] = defaultdict(list)
    steps: list[Callable[[], object]] = []
    for layer, dead in zip(net.layers, net.last_reads(), strict=True):
        residual = [] if layer.residual is None else [values[layer.residual]]
        if layer.residual in dead:
            (out,) = residual
        elif spare[layer.dst_shape]:
            out = spare[layer.dst_shape].pop()
        else:
            out = dn.empty(layer.dst_shape, dtype, layout="channels_last")
        op = _primitive(layer, values[layer.src], residual, algorithm)
        steps.append(partial(op, values[layer.src], *residual, out=out))
        values.append(out)
        for value in dead:
            if values[value] is not out:
                spare[values[value].shape].append(values[value])

    def run() -> Any:
        for step in steps:
            step()
        return values[-1]

    runner = Runner(run, np.asarray, dn.synchronize)
    return runner if len(steps) > 1 else replace(runner, run=steps[0], path=op.path)


def _backward(net: Network) -> Runner:
    (layer,) = net.layers
    grad = _channels_last(random_floats(layer.dst_shape, seed=1) - 1)
    call: Callable[..., Any]
    if net.direction == "backward_data":
        weights = _channels_last(layer.weights())
        call = partial(dn.conv_backward_data, grad, weights, layer.src_shape, **_geometry(layer))
        return Runner(partial(call, out=call()), np.asarray, dn.synchronize)
    src = _channels_last(random_floats(layer.src_shape))
    call = partial(dn.conv_backward_weights, src, grad, layer.weight_shape, **_geometry(layer))
    return Runner(partial(call, out=call()), lambda grads: np.append(*grads), dn.synchronize)
