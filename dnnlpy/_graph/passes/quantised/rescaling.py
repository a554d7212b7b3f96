"""Folds the constants before a quantisation into one factor for each term, and one offset."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._problems.elementwise import Elementwise
from ...._problems.epilogue import Step
from ...._problems.result import Result
from ...._problems.types import BYTES, F32
from ... import ops
from ...evaluate import data_of
from ...graph import Graph, Value, apply, constant
from ...match import arguments, either_way, only_step
from ...rewrite import IsPrivate, rewrite
from .forms import Coding, aligned, quantised, uncast
from .layers import column_axis, for_columns, is_byte_layer

_MAX_DEPTH = 12
# The limit on a factor or an offset, in quantisation steps of the result. Larger terms that cancel
# would lose too many digits in float32.
_LARGEST_FACTOR = 2.0**6
_LARGEST_OFFSET = 2.0**14


class _Term(NamedTuple):
    value: Value  # bytes, or the sums of a layer of bytes
    factor: NDArray[np.float64]


class _LinearForm(NamedTuple):
    """The sum of the terms and the offset. The arrays broadcast with the values."""

    terms: tuple[_Term, ...]
    offset: NDArray[np.float64]

    def times(self, factor: Any) -> "_LinearForm":
        terms = tuple(_Term(value, own * factor) for value, own in self.terms)
        return _LinearForm(terms, self.offset * factor)

    def plus(self, other: "_LinearForm") -> "_LinearForm":
        return _LinearForm(self.terms + other.terms, self.offset + other.offset)


def fold_rescaling(graph: Graph) -> Graph:
    """A result that was within float32's rounding of a tie may come out one step away."""
    with np.errstate(all="ignore"):  # what is not finite is not folded
        return rewrite(graph, _folded)


def _folded(value: Value, is_private: IsPrivate) -> Value | None:
    found = quantised(value)
    if found is None or not found[1].is_uniform:
        return None
    real, coding = found
    real, clip = _without_clip(real, coding)
    form = _linear_form(real, _MAX_DEPTH)
    if form is None or not form.terms:
        return None
    form = form.times(1 / np.float64(coding.scale))
    first, *others = sorted(form.terms, key=lambda term: term.value.dtype in BYTES)
    is_layer = first.value.dtype not in BYTES
    if not _fits(form, value) or (is_layer and not is_private(first.value)):
        return None
    if not all(term.value.dtype in BYTES and term.factor.size == 1 for term in others):
        return None

    offset, rounding = _rounding(form, coding)
    if is_layer:
        vectors = [_column_vector(each, first.value) for each in (first.factor, offset)]
        operands = [vector for vector in vectors if vector]
        if len(operands) < len(vectors):
            return None
        steps = [Step("fma", ("operand0", "operand1"))]
    elif first.factor.size == offset.size == 1:
        operands = []
        steps = [Step("linear", (), first.factor.item(), offset.item())]
    else:
        return None
    for term in others:
        steps.append(Step("add_scaled", (f"operand{len(operands)}",), term.factor.item()))
        operands.append(term.value)

    chain = (*steps, *rounding, *clip)
    result = Result(value.dtype, None)
    named = {f"operand{i}": operand for i, operand in enumerate(operands)}
    if not is_layer:
        return apply(Elementwise(result, chain), src=first.value, **named)
    assert first.value.node is not None
    layer = replace(first.value.operation, result=result, post_ops=chain)
    return apply(layer, **first.value.node.inputs, **named)


def _without_clip(real: Value, coding: Coding) -> tuple[Value, list[Step]]:
    """What a ReLU or a clip reads, and the step that does its work on the rounded values.

    No step is needed where the bytes saturate at the same bounds.
    """
    step = only_step(real)
    if step is None or not arguments(real, step.op):
        return real, []
    if step.op == "relu" and not step.alpha:
        bounds = (0.0, np.inf)
    elif step.op == "clip" and step.alpha <= step.beta:
        bounds = (step.alpha, step.beta)
    else:
        return real, []
    low, high = sorted(map(coding.encoded, bounds))  # a negative scale swaps them
    limits = np.iinfo(coding.dtype)
    is_implied = (low, high) == (limits.min, limits.max)
    return real["src"], [] if is_implied else [Step("clip", (), float(low), float(high))]


def _linear_form(value: Value, depth: int) -> _LinearForm | None:
    if value.dtype != F32 or not depth:
        return None
    if value.is_constant:
        return _LinearForm((), _numbers(value))
    source = uncast(value, F32)
    if (source and source.dtype in BYTES) or is_byte_layer(value):
        return _LinearForm((_Term(source or value, np.ones(())),), np.zeros(()))
    for op, sign in (("add", 1), ("sub", -1)):
        if pair := arguments(value, op):
            a, b = (_linear_form(each, depth - 1) for each in pair)
            return a.plus(b.times(sign)) if a and b else None
    factors = [(x, _numbers(c)) for x, c in either_way(value, "mul") if c.is_constant]
    if (pair := arguments(value, "div")) and pair[1].is_constant:
        factors.append((pair[0], 1 / _numbers(pair[1])))
    if pair := arguments(value, "linear"):
        step = value.operation.post_ops[0]
        form = _linear_form(pair[0], depth - 1)
        return form and form.times(step.alpha).plus(_LinearForm((), np.array(step.beta)))
    form = _linear_form(factors[0][0], depth - 1) if factors else None
    return form and form.times(factors[0][1])


def _numbers(value: Value) -> NDArray[np.float64]:
    return np.asarray(data_of(ops.unexpanded(value)), np.float64)


def _fits(form: _LinearForm, result: Value) -> bool:
    """Whether the terms have the result's shape, and one rounding of each constant does no harm."""
    if not result.size or any(term.value.shape != result.shape for term in form.terms):
        return False
    moderate = all(np.all(np.abs(term.factor) <= _LARGEST_FACTOR) for term in form.terms)
    return moderate and bool(np.all(np.abs(form.offset) <= _LARGEST_OFFSET))


def _rounding(form: _LinearForm, coding: Coding) -> tuple[NDArray[np.float64], list[Step]]:
    """The offset, and the steps that add the zero point unless the offset holds it.

    Ties go to even before the zero point is added, so an odd one would send them the other way.
    That shows only where ties are exact, with factors that float32 holds without rounding.
    """
    zero_point = float(coding.zero_point)
    is_exact = all(np.any(factor.astype(F32) == factor) for _, factor in form.terms)
    if is_exact and zero_point % 2:
        return form.offset, [Step("round"), Step("linear", (), 1.0, zero_point)]
    return np.asarray(form.offset + zero_point), []


def _column_vector(numbers: NDArray[np.float64], layer: Value) -> Value | None:
    """A value for each of the layer's columns, unless the numbers vary along another axis."""
    axis = column_axis(layer)
    if not layer.rank or aligned(np.asarray(numbers), layer.rank).shape[axis] != numbers.size:
        return None
    vector = np.broadcast_to(numbers.ravel(), layer.shape[axis]).astype(F32)
    return for_columns(constant(vector), layer)
