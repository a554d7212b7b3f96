"""One call of a function on plain arrays, which allocates its result, or of an object."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.calls import POOLING_WINDOW, FunctionCall, ObjectCall
from benchmarks.contestants import Runner

_Function = Callable[..., Any]


def dnnlpy(work: FunctionCall) -> Runner:
    import dnnlpy as dn

    if work.compiled:
        return pytorch(work, backend="dnnlpy")
    others: dict[str, _Function] = {
        "gram": dn.matmul,
        "add": lambda x, y: dn.elementwise(x, [dn.post.add(y)]),
        "concat": lambda *arrays, axis: dn.concat(arrays, axis),
    }
    return _runner(others.get(work.function) or getattr(dn, work.function), work)


def numpy(work: FunctionCall) -> Runner | None:
    """None for what NumPy has no function for."""
    functions: dict[str, _Function] = {
        "matmul": np.matmul,
        "gram": np.matmul,
        "add": np.add,
        "concat": lambda *arrays, axis: np.concatenate(arrays, axis),
        "reduce": lambda x, kind, axis: getattr(x, kind)(axis),
    }
    return _runner(functions[work.function], work) if work.function in functions else None


def _runner(function: _Function, work: FunctionCall) -> Runner:
    return Runner(partial(function, *work.arrays(), **dict(work.options)), np.asarray)


def pytorch(work: FunctionCall, backend: str | None = None) -> Runner:
    import torch

    torch.set_grad_enabled(False)
    function = _torch_function(work)
    options = dict(work.options)

    def run(*tensors: torch.Tensor) -> Any:
        return function(*tensors, **options)

    if backend:
        torch.compiler.reset()
        run = torch.compile(run, backend=backend, dynamic=False)
    return Runner(partial(run, *map(_tensor, work.arrays())), np.asarray)


def _torch_function(work: FunctionCall) -> _Function:
    import torch
    import torch.nn.functional as F

    rank = len(work.shapes[0]) - 2
    layer: Any = getattr(F, f"{work.function}{rank}d", None)
    modes = {"linear": "bilinear", "cubic": "bicubic"}
    functions: dict[str, _Function] = {
        "matmul": torch.matmul,
        "gram": torch.matmul,
        "add": torch.add,
        "concat": lambda *tensors, axis: torch.cat(tensors, axis),
        "reduce": lambda x, kind, axis: getattr(x, "amax" if kind == "max" else kind)(axis),
        "softmax": lambda x, axis: x.softmax(axis),
        "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
        "group_norm": lambda x, groups: F.group_norm(x, groups),
        "resize": lambda x, size, mode: F.interpolate(x, size, mode=modes.get(mode) or mode),
        "attention": F.scaled_dot_product_attention,
        "adaptive_avg_pool": lambda x, size: layer(x, size),
        "avg_pool": lambda x, kernel, **options: layer(x, kernel, **options),
        "max_pool": lambda x, kernel, **options: layer(x, kernel, **options),
    }
    return functions.get(work.function, layer)


def dnnlpy_object(work: ObjectCall) -> Runner:
    import dnnlpy as dn

    x, *weights = work.arrays()
    options = weights or ["avg", POOLING_WINDOW]
    layer = getattr(dn, work.layer)(x, *options)
    kinds: dict[str, _Function] = {"numpy": np.asarray, "usm": dn.asarray, "tensor": _tensor}
    src = kinds[work.kind](x)
    run = partial(layer, src, out=layer(src)) if work.has_out else partial(layer, src)
    return (
        Runner(run, np.asarray, dn.synchronize) if work.kind == "usm" else Runner(run, np.asarray)
    )


def pytorch_layer(work: ObjectCall) -> Runner:
    """It calls the layer's function, which takes less time than its module does."""
    import torch
    import torch.nn.functional as F

    torch.set_grad_enabled(False)
    x, *weights = map(_tensor, work.arrays())
    run: _Function
    if work.layer == "Convolution":
        run = partial(F.conv2d, x, *weights)
    elif work.layer == "Pooling":
        run = partial(F.avg_pool2d, x, POOLING_WINDOW)
    else:
        run = partial(torch.addmm if work.layer == "Matmul" else torch.addbmm, weights[1], x)
        run = partial(run, weights[0])
    # Of these, only the convolution takes no `out`.
    has_out = work.has_out and work.layer != "Convolution"
    return Runner(partial(run, out=run()) if has_out else run, np.asarray)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array).clone()
