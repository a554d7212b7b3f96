"""Keeps `F.interpolate` whole. Tracing would split it into gathers that take 20 times as long."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")
_OPTIONS = "float[]? scale, str mode, bool? corners"


def _interpolate(x: Tensor, size: Any, scale: Any, mode: str, corners: bool | None) -> Tensor:
    y: Tensor = F.interpolate(x, size, scale, mode, corners)
    return y.contiguous(memory_format=suggest_memory_format(x))


def _interpolate_backward(
    grad: Tensor, shape: Sequence[int], scale: Any, mode: str, corners: bool | None
) -> Tensor:
    kind = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    gradient = getattr(torch.ops.aten, f"{kind}{grad.ndim - 2}d_backward")
    aligned = () if mode.startswith("nearest") else (bool(corners),)
    of_x: Tensor = gradient(grad, grad.shape[2:], shape, *aligned, *(scale or ()))
    return of_x.contiguous(memory_format=suggest_memory_format(grad))


def _empty(like: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    layout = suggest_memory_format(like)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _empty_result(x: Tensor, size: Any, scale: Any, *_: Any) -> Tensor:
    extents = upsample_compute_output_size(x.shape, size, scale)  # type: ignore[no-untyped-call]
    return _empty(x, [*x.shape[:2], *extents])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[0].shape, *inputs[2:]


_backward = torch.library.custom_op(
    "dnnlpy::interpolate_backward",
    _interpolate_backward,
    mutates_args=(),
    schema=f"(Tensor grad, SymInt[] shape, {_OPTIONS}) -> Tensor",
)
_backward.register_fake(_empty)
_forward = torch.library.custom_op(
    "dnnlpy::interpolate",
    _interpolate,
    mutates_args=(),
    schema=f"(Tensor x, SymInt[]? size, {_OPTIONS}) -> Tensor",
)
_forward.register_fake(_empty_result)
_forward.register_autograd(
    lambda ctx, grad: (_backward(grad, *ctx.arguments), None, None, None, None),
    setup_context=_remember,
)


def keep_interpolation_whole(module: GraphModule) -> None:
    """Edits Dynamo's graph, before it is traced into ATen's operators."""
    if any("dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes):
        return  # the graph makes tangents, as `jvp` does, and our operator would drop them
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        bound = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        x, y = _example(given["input"]), _example(node)
        size, scale = (_per_axis(given[name], x.ndim - 2) for name in ("size", "scale_factor"))
        if given["recompute_scale_factor"] and all(isinstance(n, int) for n in y.shape[2:]):
            size, scale = list(y.shape[2:]), None
        usual = not (given["antialias"] or (given["recompute_scale_factor"] and scale))
        sizes = all(isinstance(_example(n), int | torch.SymInt) for n in size or ())
        scales = all(isinstance(factor, int | float) for factor in scale or ())
        plain = type(x) is FakeTensor and x.is_cpu and x.is_floating_point() and x.dtype == y.dtype
        if usual and sizes and scales and plain and given["mode"] in _MODES:
            node.target, node.kwargs = torch.ops.dnnlpy.interpolate.default, {}
            node.args = given["input"], size, scale, given["mode"], given["align_corners"]
    module.recompile()


def _per_axis(value: Any, rank: int) -> list[Any] | None:
    if isinstance(value, Node) and value.target is torch.Size:
        value = value.args[0]
    if value is None:
        return None
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value
