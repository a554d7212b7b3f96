"""Keeps `F.interpolate` whole. Tracing would split it into gathers that take 20 times as long."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule, Node


def _interpolate(
    x: Tensor, size: Sequence[int] | None, scale: Sequence[float] | None, mode: str, corners: Any
) -> Tensor:
    y: Tensor = F.interpolate(x, size, scale, mode, corners)
    return y.contiguous(memory_format=suggest_memory_format(x))  # the same when traced as when run


_SCHEMA = "(Tensor x, SymInt[]? size, float[]? scale, str mode, bool? corners) -> Tensor"
torch.library.custom_op(
    "dnnlpy::interpolate", _interpolate, mutates_args=(), schema=_SCHEMA
).register_fake(_interpolate)


def keep_interpolation_whole(module: GraphModule) -> None:
    """Edits Dynamo's graph, wherever no gradient is needed and autocast has nothing to change."""
    if any("dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes):
        return  # the graph makes tangents, as `jvp` does, and our operator would drop them
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        bound = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        x, y = _example(given["input"]), _example(node)
        size, scale = (_per_axis(given[name], x.ndim - 2) for name in ("size", "scale_factor"))
        usual = not (given["antialias"] or given["recompute_scale_factor"])
        sizes = all(isinstance(_example(n), int | torch.SymInt) for n in size or ())
        scales = all(isinstance(factor, int | float) for factor in scale or ())
        wide = x.is_cpu and x.dtype in (torch.float32, torch.float64)
        if usual and sizes and scales and wide and given["mode"] != "area" and not y.requires_grad:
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
