"""dnnlpy, through its public interface."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

import dnnlpy as dn
from benchmarks.contestants import Runner
from benchmarks.models import Model
from benchmarks.workloads import (
    DST_SCALE,
    SRC_SCALE,
    Layer,
    Network,
    Product,
    Workload,
    random_bytes,
    random_floats,
)


def float32(work: Network | Product | Model) -> Runner:
    if isinstance(work, Model):
        return _loaded(work.path(), work.input())
    if isinstance(work, Product):
        return _packed_product(work)
    if work.direction != "forward":
        return _backward(work)
    return _one_layer(work, np.float32) if len(work.layers) == 1 else _compiled(work)


def float16(net: Network) -> Runner:
    return _one_layer(net, np.float16)


def bfloat16(work: Network | Model) -> Runner:
    if isinstance(work, Model):
        return _loaded(work.path(), work.input(), "bfloat16")
    return _one_layer(work, ml_dtypes.bfloat16, "fast")


def int8(work: Network | Model) -> Runner:
    if isinstance(work, Model):
        return _loaded(work.path("int8.onnx"), work.input())
    (layer,) = work.layers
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


def _loaded(path: Path, x: NDArray[Any], precision: str = "float32") -> Runner:
    """A model on NumPy arrays: every call allocates its result and waits."""
    return Runner(partial(dn.load(path, precision=precision), x), np.asarray)


def _packed_product(product: Product) -> Runner:
    a, b = product.operands()
    src = dn.asarray(a)
    op = (dn.Brgemm if product.batch else dn.Matmul)(src, b)
    return Runner(partial(op, src, out=op(src)), np.asarray, dn.synchronize, path=op.path)


def _one_layer(net: Network, dtype: DTypeLike, algorithm: str = "auto") -> Runner:
    (layer,) = net.layers
    src = _channels_last(random_floats(layer.src_shape).astype(dtype))
    op: dn.Convolution | dn.Pooling
    if layer.has_weights:
        op = dn.Convolution(
            src,
            layer.weights().astype(dtype),
            layer.bias(),
            post_ops=[dn.post.relu()] if layer.relu else [],
            algorithm=algorithm,
            **_geometry(layer),
        )
    else:
        kind: Any = layer.op.removesuffix("_pool")
        op = dn.Pooling(src, kind, layer.kernel, stride=layer.stride, padding=layer.padding)
    return Runner(partial(op, src, out=op(src)), np.asarray, dn.synchronize, path=op.path)


def _compiled(net: Network) -> Runner:
    def network(x: Any) -> Any:
        values = [x]
        for layer in net.layers:
            values.append(_apply(layer, values))
        return values[-1]

    src = _channels_last(random_floats(net.src_shape))
    return Runner(partial(dn.compile(network), src), np.asarray, dn.synchronize)


def _apply(layer: Layer, values: list[Any]) -> Any:
    x = values[layer.src]
    if not layer.has_weights:
        return getattr(dn, layer.op)(x, layer.kernel, stride=layer.stride, padding=layer.padding)
    post_ops = [] if layer.residual is None else [dn.post.add(values[layer.residual])]
    post_ops += [dn.post.relu()] if layer.relu else []
    return dn.conv(x, layer.weights(), layer.bias(), post_ops=post_ops, **_geometry(layer))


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
