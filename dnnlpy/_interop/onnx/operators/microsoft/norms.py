"""Layer norms that are fused with the sum before them. That sum is float32 at least."""

import functools
from collections.abc import Iterable

from ....._graph import norms, ops
from ....._graph.graph import Value, scalar
from ....._problems.errors import IndexRangeError
from ....._problems.result import require_shape
from ....._problems.types import F32, S32, DType
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers
from ...table import operator
from ..common import unrounded
from ..norms import rms_norm
from .quantised import dequantised

_EPSILON = 1e-12


def _sum(first: Value, others: Iterable[Value | None]) -> Value:
    terms = [first, *filter(None, others)]
    total = functools.reduce(functools.partial(ops.step, "add"), map(unrounded, terms))
    require_shape("the sum", total.shape, first.shape)
    return total


def _normalised(
    x: Value, gamma: Value, beta: Value | None, epsilon: float, dtype: DType, centred: bool = True
) -> Value:
    require_shape("gamma", gamma.shape, x.shape[-1:])
    return norms.layer_norm(x, (x.rank - 1,), epsilon, gamma, beta, dtype, centred)


def _reciprocal_rms(x: Value, axis: int, epsilon: float) -> Value:
    squares = ops.step("square", unrounded(x))
    mean = ops.reduce(squares, "mean", range(axis % x.rank, x.rank), keepdims=True)
    return norms.reciprocal_deviation(mean, epsilon)


@operator("SimplifiedLayerNormalization")  # ONNX Runtime writes it in ONNX's own domain
def simplified_norm(
    x: Floats,
    scale: Floats,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType | None = None,
) -> tuple[Value, Value]:
    result = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return result, ops.cast(_reciprocal_rms(x, axis, epsilon), stash_type or F32)


@operator("SkipLayerNormalization", MICROSOFT)
def skip_norm(
    x: Floats,
    skip: Floats,
    gamma: Floats,
    beta: Floats | None = None,
    bias: Floats | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Value, Value, Value, Value]:
    total = _sum(x, [bias, skip])  # the bias comes first, so that the layer before can take it
    result = _normalised(total, gamma, beta, epsilon, x.dtype)
    return result, *norms.statistics(total, (x.rank - 1,), epsilon), ops.cast(total, x.dtype)


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_simplified_norm(
    x: Floats, skip: Floats, gamma: Floats, bias: Floats | None = None, *, epsilon: float = _EPSILON
) -> tuple[Value, Value, Value, Value]:
    """Its second result is the mean that it subtracts, which is 0."""
    total = _sum(x, [bias, skip])
    result = _normalised(total, gamma, None, epsilon, x.dtype, centred=False)
    factor = _reciprocal_rms(total, -1, epsilon)
    mean = ops.expand(scalar(0, factor.dtype), factor.shape)
    return result, mean, factor, ops.cast(total, x.dtype)


@operator("EmbedLayerNormalization", MICROSOFT)
def embedding_norm(
    input_ids: Integers,
    segment_ids: Integers | None,
    words: Floats,
    positions: Floats,
    segments: Floats | None,
    gamma: Floats,
    beta: Floats,
    mask: Integers | None = None,
    position_ids: Integers | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """`mask_index_type` only says whether the second result is used."""
    first = _rows(words, input_ids)
    placed = _rows(positions, position_ids) if position_ids else _first_rows(positions, input_ids)
    total = _sum(first, [placed, _segment_rows(segments, segment_ids)])
    result = _normalised(total, gamma, beta, epsilon, words.dtype)
    return result, _lengths(mask, input_ids), ops.cast(total, words.dtype)


@operator("QEmbedLayerNormalization", MICROSOFT)
def quantised_embedding_norm(
    input_ids: Integers,
    segment_ids: Integers | None,
    words: Integers,
    positions: Integers,
    segments: Integers | None,
    gamma: Integers,
    beta: Integers,
    mask: Integers | None,
    word_scale: Floats,
    position_scale: Floats,
    segment_scale: Floats | None,
    gamma_scale: Floats,
    beta_scale: Floats,
    word_zero: Integers,
    position_zero: Integers,
    segment_zero: Integers | None,
    gamma_zero: Integers,
    beta_zero: Integers,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Value, Value]:
    """Rows are picked first, so that the tables stay bytes."""
    first = dequantised(_rows(words, input_ids), word_scale, word_zero)
    others = [dequantised(_first_rows(positions, input_ids), position_scale, position_zero)]
    if rows := _segment_rows(segments, segment_ids):
        if segment_scale is None:
            raise ValueError("its segment embedding has no scale")
        others.append(dequantised(rows, segment_scale, segment_zero))
    affine = dequantised(gamma, gamma_scale, gamma_zero), dequantised(beta, beta_scale, beta_zero)
    return _normalised(_sum(first, others), *affine, epsilon, F32), _lengths(mask, input_ids)


def _rows(table: Value, ids: Value) -> Value:
    if (table.rank, ids.rank) != (2, 2):
        raise ValueError(f"a table of shape {table.shape} and ids of {ids.shape} must be matrices")
    return ops.gather(table, ids, 0, negative=False)


def _first_rows(table: Value, ids: Value) -> Value:
    """One for each token."""
    if table.rank != 2 or table.shape[0] < ids.shape[1]:
        raise IndexRangeError(
            f"a table of shape {table.shape} has no rows for {ids.shape[1]} tokens"
        )
    return ops.cut(table, 0, slice(ids.shape[1]))


def _segment_rows(table: Value | None, ids: Value | None) -> Value | None:
    if (table is None) != (ids is None):
        raise ValueError("it must have both segment ids and their embedding, or neither")
    return _rows(table, ids) if table and ids else None


def _lengths(mask: Value | None, ids: Value) -> Value:
    """The number of ones in each row of the mask. With no mask, ONNX Runtime gives zeros."""
    if mask is None:
        return ops.expand(scalar(0, S32), ids.shape[:1])
    require_shape("mask", mask.shape, ids.shape)
    return ops.reduce(ops.step("eq", mask, 1, dtype=S32), "sum", [1])
