"""Fuses an elementwise node into the reduction that reads it."""

from dataclasses import replace

from ..._problems.reduce import Reduce
from ..._problems.result import Result
from ..._problems.types import F32, F64
from ..graph import Graph, Value, apply
from ..rewrite import IsPrivate, rewrite
from .fuse import is_plain_map


def fuse_prologues(graph: Graph) -> Graph:
    return rewrite(graph, _fused)


def _fused(value: Value, is_private: IsPrivate) -> Value | None:
    if value.node is None or not isinstance(value.operation, Reduce) or value.operation.pre_ops:
        return None
    mapped = value["src"]
    if mapped.node is None or mapped.is_constant or not is_private(mapped):
        return None
    if not is_plain_map(mapped.node) or mapped.dtype not in (F32, F64):
        return None
    if not mapped.operation.post_ops:
        return None
    names = {name: f"pre{i}" for i, name in enumerate(mapped.node.inputs)} | {"src": "src"}
    steps = tuple(
        step._replace(operands=tuple(names.get(name, name) for name in step.operands))
        for step in mapped.operation.post_ops
    )
    inputs = {names[name]: each for name, each in mapped.node.inputs.items()}
    operation = replace(value.operation, result=Result(value.dtype, None), pre_ops=steps)
    return apply(operation, **{**value.node.inputs, **inputs})
