"""Recognises attention that an exporter wrote out as two products around a softmax."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._problems.attention import Attention
from ..._problems.gemm import Matmul
from ..._problems.norm import Softmax
from ..._problems.types import BOOL, F32, F64
from .. import ops
from ..graph import Graph, Value, apply
from ..match import arguments, either_way, is_bare, number, only_step, scaled
from ..rewrite import IsPrivate, rewrite
from ..views import Transpose


def recognise_attention(graph: Graph) -> Graph:
    """As one operation, attention keeps its scores in the cache, and needs only linear memory."""
    return rewrite(graph, _attention)


def _attention(value: Value, is_private: IsPrivate) -> Value | None:
    if not _is_product(value) or not is_private(value["src"]):
        return None
    softmax, undefined_rows = _without_nan_guard(value["src"])
    if not is_bare(softmax, Softmax) or softmax.operation.log:
        return None
    if softmax.operation.axis != softmax.rank - 1 or not softmax.size:
        return None
    if undefined_rows == "nan" and not is_private(softmax):
        return None
    for scores, mask, hidden_score in _readings(softmax["src"]):
        product, scale = scaled(scores)
        if not (_is_product(product) and is_private(product)) or product.shape != softmax.shape:
            continue
        queries, query_scale = _unscaled(product["src"])
        keys, key_scale = _unscaled(product["weights"])
        operation = Attention(
            ops.DEFAULT, (), scale * query_scale * key_scale, False, undefined_rows, hidden_score
        )
        named = {"keys": ops.swap_last_axes(keys), "values": value["weights"]}
        return apply(operation, src=queries, **named, **({"mask": mask} if mask else {}))
    return None


def _is_product(value: Value) -> bool:
    """Whether it is a plain product of matrices. Halves are left out, as each piece rounds."""
    if not is_bare(value, Matmul) or value.dtype not in (F32, F64):
        return False
    assert value.node is not None
    factors = value.node.inputs.values()
    return len(factors) == 2 and all(f.rank >= 2 and f.dtype == value.dtype for f in factors)


def _without_nan_guard(weights: Value) -> tuple[Value, str]:
    """Looks through `where(isnan(p), 0, p)`, by which exporters keep a fully masked row at 0."""
    if found := arguments(weights, "select"):
        zero, kept, condition = found
        test = only_step(condition)
        finds_nan = test and test.op == "isnan" and condition["src"] is kept
        if finds_nan and number(zero) == 0 and kept.shape == weights.shape:
            return kept, "zero"
    return weights, "nan"


class _Logits(NamedTuple):
    scores: Value
    mask: Value | None = None
    hidden_score: float = -math.inf  # where a boolean mask is false


def _readings(logits: Value) -> Iterator[_Logits]:
    """The possible splits of a softmax's input into scores and a mask."""
    yield _Logits(logits)
    yield from (_Logits(x, y) for x, y in either_way(logits, "add") if y.dtype == logits.dtype)
    if (found := arguments(logits, "select")) and found[2].dtype == BOOL:
        if_true, if_false, condition = found
        if (fill := number(if_false)) is not None:
            yield _Logits(if_true, condition, fill)
        elif (fill := number(if_true)) is not None:
            yield _Logits(if_false, ops.step("eq", condition, 0), fill)


def _unscaled(value: Value) -> tuple[Value, float]:
    """The factor without its constant scales, before or after a transpose, and their product."""
    value, factor = scaled(value)
    if not isinstance(value.operation, Transpose):
        return value, factor
    source, inner = scaled(value["src"])
    return ops.transpose(source, value.operation.order), factor * inner
