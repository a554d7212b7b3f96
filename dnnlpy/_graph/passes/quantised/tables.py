"""Replaces any elementwise function from bytes to bytes by a table of its 256 values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._problems.elementwise import Elementwise
from ...._problems.epilogue import Step
from ...._problems.result import Result
from ...._problems.types import BYTES, S8, U8
from ... import ops
from ...evaluate import data_of
from ...graph import Graph, Value, apply, constant, nodes_behind
from ...rewrite import IsPrivate, rewrite
from .forms import all_bytes

_MAX_NODES = 64  # of one function


def tabulate(graph: Graph) -> Graph:
    """The reference fills each table from the nodes as they stand, so no rounding is lost."""
    # Tables are composed in a second walk, when the dequantisations no longer count as readers.
    return rewrite(rewrite(graph, _tabulated), _composed)


def _tabulated(value: Value, _: IsPrivate) -> Value | None:
    if value.dtype not in BYTES or not _is_uniform_map(value):
        return None
    sources = _sources(value)
    if len(sources) > 1:  # as in x * sigmoid(x), whose second factor is a table already
        sources = {source["src"] if _is_table(source) else source for source in sources}
    if len(sources) != 1:
        return None
    (source,) = sources
    return _table(value, source) if source.dtype in BYTES and source.shape == value.shape else None


def _composed(value: Value, is_private: IsPrivate) -> Value | None:
    if _is_table(value) and _is_table(value["src"]) and is_private(value["src"]):
        return _table(value, value["src"]["src"])
    return None


def _is_uniform_map(value: Value) -> bool:
    """Whether it is elementwise, and each of its constants is one number."""
    if value.node is None or not isinstance(value.operation, Elementwise):
        return False
    constants = (each for each in value.node.inputs.values() if each.is_constant)
    return all(ops.unexpanded(each).size == 1 for each in constants)


def _is_table(value: Value) -> bool:
    operation = value.operation
    return isinstance(operation, Elementwise) and any(s.op == "lookup" for s in operation.post_ops)


def _sources(value: Value) -> set[Value]:
    """Walks back through uniform maps, and returns the bytes and other values where that ends."""
    seen: set[Value] = set()
    sources = set()
    pending = [value]
    while pending:
        each = pending.pop()
        if each.is_constant or each in seen:
            continue
        seen.add(each)
        is_inside = each is value or (each.dtype not in BYTES and len(seen) <= _MAX_NODES)
        if is_inside and each.node and _is_uniform_map(each):
            pending += each.node.inputs.values()
        else:
            sources.add(each)
    return sources


def _table(value: Value, source: Value) -> Value:
    entries = _entries(value, source)
    if value.dtype == source.dtype and np.array_equal(entries, all_bytes(source.dtype)):
        return source
    # A table goes from unsigned bytes to unsigned bytes, so signed ones are shifted on the way.
    steps = [Step("linear", (), 1.0, 128.0)] * (source.dtype == S8)
    unsigned = entries.astype(int) - np.iinfo(value.dtype).min
    steps.append(Step("lookup", table=unsigned.astype(U8).tobytes()))
    steps += [Step("linear", (), 1.0, -128.0)] * (value.dtype == S8)
    return apply(Elementwise(Result(value.dtype, None), tuple(steps)), src=source)


def _entries(value: Value, source: Value) -> NDArray[Any]:
    """The value for each byte of `source`, in rising order."""
    copies = {source: constant(all_bytes(source.dtype))}
    for node in nodes_behind([value], lambda each: each is not source and not each.is_constant):
        inputs = {
            name: ops.reshape(ops.unexpanded(each), ()) if each.is_constant else copies[each]
            for name, each in node.inputs.items()
        }
        inputs["src"] = ops.expand(inputs["src"], (256,))
        copies[node.result()] = apply(node.operation, **inputs)
    return data_of(copies[value])
