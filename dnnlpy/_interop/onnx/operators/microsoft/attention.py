"""Attention with several heads. Arrays of heads have the axes (batch, heads, tokens, features)."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from ....._graph import ops
from ....._graph.graph import Value, apply, array_of, scalar
from ....._graph.heads import joined, split
from ....._problems.attention import Attention
from ....._problems.errors import UnsupportedError
from ....._problems.result import require_shape
from ....._problems.types import F32, S32
from ...nodes import OnnxNode
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers, with_attributes_of
from ...table import operator
from ..common import concatenated, require_length, unrounded
from ..quantised import takes_bytes
from .quantised import integer_matmul_to_float


class _Scoring(NamedTuple):
    """The attributes that all these operators have."""

    heads: int
    scale: float
    is_causal: bool
    filter_value: float  # is added to the score of a key that the mask hides


def _scoring(
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
    mask_filter_value: float = -10000.0,
) -> _Scoring:
    if num_heads < 1:
        raise ValueError(f"num_heads is {num_heads}; it must be at least 1")
    return _Scoring(num_heads, scale, bool(unidirectional), mask_filter_value)


def refusing(inputs: Sequence[str], outputs: int) -> dict[str, Any]:
    """The options of an operator whose last optional inputs and outputs are not handled."""

    def check(node: OnnxNode) -> None:
        name = node.schema.name
        for formal, given in zip(node.schema.definition.inputs, node.inputs, strict=False):
            if given and formal.name in inputs:
                raise UnsupportedError(f"{name} with the input {formal.name}")
        if len(node.outputs) > outputs:
            raise UnsupportedError(f"{name} with more than {outputs} outputs")

    limits = [*(f"no `{name}`" for name in inputs), f"up to {outputs} outputs"]
    return {"check": check, "limits": "; ".join(limits)}


@operator("Attention", MICROSOFT, **refusing(["past_sequence_length"], 2))
@with_attributes_of(_scoring)
def attention(
    x: Floats,
    weights: Floats,
    bias: Floats | None = None,
    mask_index: Integers | None = None,
    past: Floats | None = None,
    attention_bias: Floats | None = None,
    past_sequence_length: Integers | None = None,
    *,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    """`rotary_embedding_dim` applies only with `do_rotary`."""
    _require_projection(x, weights, bias)
    projected = ops.matmul(x, weights)
    projected = ops.step("add", projected, bias) if bias else projected
    scoring = _scoring(**attributes)
    parts = _parts(projected, qkv_hidden_sizes)
    return _self_attention(parts, scoring, mask_index, attention_bias, past, outputs)


@operator("QAttention", MICROSOFT, **takes_bytes(0, 1))
@with_attributes_of(_scoring)
def quantised_attention(
    x: Integers,
    weights: Integers,
    bias: Floats,
    x_scale: Floats,
    weight_scale: Floats,
    mask_index: Integers | None = None,
    x_zero_point: Integers | None = None,
    weight_zero_point: Integers | None = None,
    past: Floats | None = None,
    *,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    _require_projection(x, weights, bias)
    projected = integer_matmul_to_float(
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    scoring = _scoring(**attributes)
    return _self_attention(_parts(projected, None), scoring, mask_index, None, past, outputs)


@operator(
    "MultiHeadAttention", MICROSOFT, **refusing(["past_sequence_length", "cache_indirection"], 3)
)
@with_attributes_of(_scoring)
def multi_head_attention(
    query: Floats,
    key: Floats | None = None,
    value: Floats | None = None,
    bias: Floats | None = None,
    key_padding_mask: Integers | None = None,
    attention_bias: Floats | None = None,
    past_key: Floats | None = None,
    past_value: Floats | None = None,
    past_sequence_length: Integers | None = None,
    cache_indirection: Integers | None = None,
    **attributes: Any,
) -> list[Value]:
    """A key and a value of four axes are heads from a cache, and hold their bias already."""
    scoring = _scoring(**attributes)
    if key is None and value is None:
        parts = _unpacked(query, 3, scoring.heads)
    elif key is None:
        raise ValueError("it has a value, but no key")
    else:
        parts = [query, key, value] if value else [query, *_unpacked(key, 2, scoring.heads)]
    if parts[0].rank != 3:
        raise ValueError(f"the query has shape {query.shape}; it must have three axes")
    if bias:
        widths = [x.shape[-1] * (scoring.heads if x.rank == 4 else 1) for x in parts if x.rank]
        require_shape("bias", bias.shape, (sum(widths),))
        pairs = zip(parts, _parts(bias, widths), strict=True)
        parts = [x if x.rank == 4 else ops.step("add", x, own) for x, own in pairs]
    q, k, v = (x if x.rank == 4 else split(x, scoring.heads) for x in parts)
    if (past_key is None) != (past_value is None):
        raise ValueError("it must have both past_key and past_value, or neither")
    past = 0
    if past_key and past_value:
        k, v = concatenated([past_key, k], 2), concatenated([past_value, v], 2)
        past = past_key.shape[2]
    return [_attend(q, k, v, past, scoring, key_padding_mask, attention_bias), k, v]


def _require_projection(x: Value, weights: Value, bias: Value | None) -> None:
    if (x.rank, weights.rank) != (3, 2):
        shapes = f"the input has shape {x.shape} and the weights {weights.shape}"
        raise ValueError(f"{shapes}; they must have three axes and two")
    if bias:
        require_shape("bias", bias.shape, weights.shape[1:])


def _parts(joined: Value, widths: list[int] | None) -> list[Value]:
    """The columns of the queries, the keys and the values. By default each has a third."""
    total = joined.shape[-1]
    widths = widths or [total // 3] * 3
    require_length("qkv_hidden_sizes", widths, 3)
    if min(widths) < 1 or sum(widths) != total:
        raise ValueError(f"{total} columns cannot be split into parts of {widths}")
    return [ops.cut(joined, -1, slice(*ends)) for ends in pairwise([0, *accumulate(widths)])]


def _unpacked(packed: Value, count: int, heads: int) -> list[Value]:
    """The parts of an array of (batch, tokens, heads, count, features), with their heads joined."""
    if packed.rank != 5 or packed.shape[2:4] != (heads, count):
        raise ValueError(f"shape {packed.shape} does not pack {count} arrays of {heads} heads")
    shape = (*packed.shape[:2], heads * packed.shape[4])
    return [ops.reshape(ops.cut(packed, 3, slice(i, i + 1)), shape) for i in range(count)]


def _self_attention(
    parts: list[Value], scoring: _Scoring, mask: Value | None, bias: Value | None,
    past: Value | None, outputs: int,
) -> list[Value]:  # fmt: skip
    """`past` and the second result hold the keys and then the values, along a first axis."""
    q, k, v = (split(x, scoring.heads) for x in parts)
    if past is None and outputs == 1:
        return [_attend(q, k, v, 0, scoring, mask, bias)]
    present = ops.concat([ops.reshape(x, (1, *x.shape)) for x in (k, v)], 0)
    if past:
        present = ops.concat([past, present], 3)
        halves = (ops.cut(present, 0, slice(i, i + 1)) for i in range(2))
        k, v = (ops.reshape(half, present.shape[1:]) for half in halves)
    return [_attend(q, k, v, past.shape[3] if past else 0, scoring, mask, bias), present]


def _attend(
    q: Value, k: Value, v: Value, past: int, scoring: _Scoring, mask: Value | None,
    bias: Value | None,
) -> Value:  # fmt: skip
    """The result has its heads joined. The first `past` keys come before the first query."""
    if not q.shape[:2] == k.shape[:2] == v.shape[:2] or not q.shape[3]:
        raise ValueError(f"the heads have shapes {q.shape}, {k.shape} and {v.shape}, which differ")
    batch, _, queries, depth = q.shape
    keys = k.shape[2]
    terms = [unrounded(bias)] if bias else []
    if mask:
        visible = _visible(mask, batch, queries, keys, past)
        terms.append(ops.where(visible, scalar(0, F32), scalar(scoring.filter_value, F32)))
    added = {"mask": functools.reduce(functools.partial(ops.step, "add"), terms)} if terms else {}
    is_causal = scoring.is_causal and queries > 1  # as in ONNX Runtime, a lone query sees every key
    if is_causal and past:
        added["offsets"] = array_of([past], (), S32)
    scale = scoring.scale or 1 / math.sqrt(depth)
    operation = Attention(ops.DEFAULT, (), scale, is_causal, "nan")
    return joined(apply(operation, src=q, keys=k, values=v, **added))


def _visible(mask: Value, batch: int, queries: int, keys: int, past: int) -> Value:
    """Booleans that broadcast to (batch, heads, queries, keys), from any form of the mask."""
    if mask.rank == 1 and mask.size in (batch, 2 * batch, 3 * batch + 2):
        # It holds each sequence's end, and then either its start or offsets that add nothing.
        places = ops.arange(keys, dtype=mask.dtype)

        def compared(test: str, first: int) -> Value:
            bounds = ops.cut(mask, 0, slice(first, first + batch))
            return ops.step(test, places, ops.reshape(bounds, (batch, 1, 1, 1)))

        if mask.size != 2 * batch:
            return compared("lt", 0)
        return ops.step("min", compared("lt", 0), compared("ge", batch))
    if mask.rank == 4:  # it is made for the longest sequence
        mask = ops.cut(ops.cut(mask, 2, slice(past, past + queries)), 3, slice(keys))
    elif mask.rank in (2, 3):
        mask = ops.reshape(mask, (mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    else:
        raise ValueError(f"a mask of shape {mask.shape} does not fit a batch of {batch}")
    return ops.step("gt", mask, 0)
