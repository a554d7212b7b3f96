"""Makes views, concats, padding, resizing and pooling work on bytes in place of floats."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._problems import pool
from ...._problems.concat import Concat
from ...._problems.reduce import Reduce
from ...._problems.resample import Resample
from ...._problems.result import Result
from ...._problems.types import F32, S8, U8
from ... import ops
from ...graph import Graph, Value, apply, constant, scalar
from ...match import holds_for, is_bare, number
from ...rewrite import IsPrivate, rewrite
from ...views import Expand, View
from .forms import Coding, dequantised, quantised, uniformly_dequantised


def keep_bytes(graph: Graph) -> Graph:
    """Each dequantisation moves down past such nodes, and each quantisation up, until they meet."""
    return rewrite(_with_unsigned_bytes(graph), _moved)


def _moved(value: Value, is_private: IsPrivate) -> Value | None:
    found = quantised(value)
    return _encoded_earlier(*found, is_private) if found else _decoded_later(value)


def _with_unsigned_bytes(graph: Graph) -> Graph:
    """Signed bytes that are only dequantised become unsigned, which VNNI reads where they lie."""
    unsigned: dict[Value, Value] = {}

    def rule(value: Value, _: IsPrivate) -> Value | None:
        decoding = dequantised(value)
        encoding = decoding and quantised(decoding[0])
        if not (decoding and encoding) or decoding[0].dtype != S8:
            return None
        stored, coding = decoding
        if stored not in unsigned:
            unsigned[stored] = _unsigned(encoding[1]).encode(encoding[0])
        return _unsigned(coding).decode(unsigned[stored])

    return rewrite(graph, rule)


def _unsigned(coding: Coding) -> Coding:
    return Coding(coding.scale, np.asarray(coding.zero_point.astype(int) + 128, U8))


def _encoded_earlier(real: Value, coding: Coding, is_private: IsPrivate) -> Value | None:
    """The quantised form of `real`, if the node that computes it can run on bytes instead."""

    def encoded(part: Value) -> Value:
        return _encoded_earlier(part, coding, is_private) or coding.encode(part)

    if (found := dequantised(real)) and found[1].equals(coding):
        return found[0]
    if real.node is None or real.is_constant or not (coding.is_uniform and is_private(real)):
        return None
    if _joins_floats(real):
        return ops.concat(list(map(encoded, real.node.inputs.values())), real.operation.axis)
    if _only_picks(real, coding) and not isinstance(real.operation, Expand):
        return _picked(real, encoded(real["src"]), coding)
    return None


def _decoded_later(value: Value) -> Value | None:
    assert value.node is not None
    found = uniformly_dequantised(value["src"])
    if found is None or value.dtype != F32:
        return None
    stored, coding = found
    if _joins_floats(value):
        parts = [dequantised(part) for part in value.node.inputs.values()]
        alike = [part[0] for part in parts if part and part[1].equals(coding)]
        is_whole = len(alike) == len(parts)
        return coding.decode(ops.concat(alike, value.operation.axis)) if is_whole else None
    if _only_picks(value, coding) and _holds_fill(value, coding):
        return coding.decode(_picked(value, stored, coding))
    if _averages(value, coding):
        operation = replace(value.operation, result=Result(F32, None))
        return coding.decode(apply(operation, **{**value.node.inputs, "src": stored}))
    return None


def _joins_floats(value: Value) -> bool:
    assert value.node is not None
    return is_bare(value, Concat) and all(p.dtype == F32 for p in value.node.inputs.values())


def _only_picks(value: Value, coding: Coding) -> bool:
    """Whether it only copies elements or a constant, and so works on bytes just as well."""
    assert value.node is not None
    inputs = value.node.inputs
    operation = value.operation
    if is_bare(value, Resample):
        has_weights = any(name.startswith("weights") for name in inputs)
        return not has_weights and ("fill" not in inputs or inputs["fill"].is_constant)
    if is_bare(value, pool.Forward) and operation.kind == "max" and not operation.return_indices:
        return coding.keeps_order and _no_window_is_empty(value)
    return isinstance(operation, View)


def _no_window_is_empty(pooled: Value) -> bool:
    """A window that lies wholly in the padding gives a value that no byte stands for."""
    axes = pooled.operation.geometry(pooled["src"].shape, "x")[0]
    return all(
        axis.src > 0
        and axis.dilation <= axis.src
        and axis.before < axis.span
        and (axis.dst - 1) * axis.stride - axis.before < axis.src
        for axis in axes
    )


def _fill(value: Value) -> float | None:
    assert value.node is not None
    return number(value["fill"]) if "fill" in value.node.inputs else None


def _holds_fill(value: Value, coding: Coding) -> bool:
    """Whether a byte stands for exactly the value that it pads with, if it pads."""
    fill = _fill(value)
    if fill is None:
        return True
    return number(coding.decode(scalar(coding.encoded(fill), coding.dtype))) == fill


def _picked(value: Value, stored: Value, coding: Coding) -> Value:
    """The operation that computes `value`, applied to these bytes in place of its source."""
    assert value.node is not None
    operation = value.operation
    inputs = {**value.node.inputs, "src": stored}
    if (fill := _fill(value)) is not None:
        inputs["fill"] = constant(np.array(coding.encoded(fill), coding.dtype))
    if not isinstance(operation, View):
        operation = replace(operation, result=Result(coding.dtype, None))
    return apply(operation, **inputs)


def _averages(value: Value, coding: Coding) -> bool:
    """Whether each result weighs elements of the source with weights that add up to 1."""
    assert value.node is not None
    inputs = value.node.inputs
    operation = value.operation
    if is_bare(value, Reduce):
        return operation.kind == "mean" and value["src"].size > 0
    if is_bare(value, pool.Forward) and operation.kind == "avg":
        axes = operation.geometry(value["src"].shape, "x")[0]
        is_padded = any(axis.before > 0 or axis.after > 0 for axis in axes)
        counts_zeros = operation.count_padding and is_padded and coding.zero_point != 0
        return not counts_zeros and _no_window_is_empty(value)
    if is_bare(value, Resample) and "fill" not in inputs:
        tables = [table for name, table in inputs.items() if name.startswith("weights")]
        return all(holds_for(table, _sums_to_one) for table in tables)
    return False


def _sums_to_one(weights: NDArray[Any]) -> bool:
    return np.allclose(weights.sum(1), 1, rtol=0, atol=2**-22)
