"""ONNX's own Attention and RotaryEmbedding."""

import math
from typing import Literal

from ...._graph import heads, ops
from ...._graph.graph import Value, array_of, scalar
from ...._problems.attention import Attention
from ...._problems.result import require_shape
from ...._problems.types import BF16, BOOL, F32, F64, FLOATS, S32, S64, DType
from ..table import operator
from .common import concatenated, places, repeated, unrounded

_WIDEST_WINDOW = 2**29  # so that positions stay within 32 bits


@operator("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: DType | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    outputs: int,
) -> list[Value]:
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1:
        raise ValueError("a window's size must be -1 or more")
    q, k, v = (
        x if query.rank == x.rank == 4 else heads.split(x, count)
        for x, count in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    if past_key and past_value:
        k, v = concatenated([past_key, k], 2), concatenated([past_value, v], 2)
    others = {}
    if attn_mask:
        others["mask"] = _whole_mask(attn_mask, k.shape[2])
    # To see some keys ahead is to be causal from a later position.
    ahead = 0 if is_causal else min(right_window_size, _WIDEST_WINDOW)
    shift = max(ahead, 0)
    window = min(left_window_size, _WIDEST_WINDOW) + 1 + shift if left_window_size >= 0 else 0
    if nonpad_kv_seqlen:
        require_shape("nonpad_kv_seqlen", nonpad_kv_seqlen.shape, q.shape[:1])
        lengths = ops.cast(ops.reshape(nonpad_kv_seqlen, (q.shape[0], 1, 1, 1)), S32)
        others |= {"lengths": lengths, "offsets": ops.step("add", lengths, shift - q.shape[2])}
    elif (past_key or shift) and (ahead >= 0 or window):
        others["offsets"] = array_of([(past_key.shape[2] if past_key else 0) + shift], (), S32)
    factor = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    operation = Attention(
        ops.DEFAULT, (), factor, ahead >= 0, window=window, soft_cap=max(softcap, 0.0)
    )
    scores = []
    if outputs > 3 or softmax_precision not in (None, F64 if query.dtype == F64 else F32):
        result, stages = _in_stages(operation, q, k, v, others, softmax_precision)
        scores = [ops.cast(stages[qk_matmul_output_mode], query.dtype)]
    else:
        # On bfloat16 queries the kernel would round its weights too.
        result = heads.attend(operation, unrounded(q) if q.dtype == BF16 else q, k, v, **others)
    result = ops.cast(result, query.dtype)
    return [result if query.rank == 4 else heads.joined(result), k, v, *scores]


def _whole_mask(mask: Value, keys: int) -> Value:
    """A mask that is shorter than the keys hides the others."""
    mask = mask if mask.dtype in (BOOL, *FLOATS) else ops.cast(mask, F32)
    if not mask.rank or mask.shape[-1] >= keys:
        return mask
    hidden = scalar(False if mask.dtype == BOOL else -math.inf, mask.dtype)
    return ops.pad(mask, [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])], hidden)


def _in_stages(
    operation: Attention, q: Value, k: Value, v: Value, others: dict[str, Value], soft: DType | None
) -> tuple[Value, list[Value]]:
    """The operation's result, with all its scores: as multiplied, capped, masked and weights.

    `soft` is the type in which the softmax is taken.
    """
    if not (k.shape[:3] == v.shape[:3] and k.shape[1] and not q.shape[1] % k.shape[1]):
        raise ValueError(f"the heads have shapes {q.shape}, {k.shape} and {v.shape}, which differ")
    if soft not in (None, *FLOATS):
        raise ValueError(f"softmax_precision is {soft}; it must be a type of floats")
    q = unrounded(q)
    k, v = (repeated(ops.cast(x, q.dtype), 1, q.shape[1] // x.shape[1]) for x in (k, v))
    capped = products = ops.step("mul", ops.matmul(q, ops.swap_last_axes(k)), operation.scale)
    if cap := operation.soft_cap:
        capped = ops.step("mul", ops.step("tanh", ops.step("div", products, cap)), cap)
    masked, seen = capped, _seen_keys(operation, capped.shape, others)
    if (mask := others.get("mask")) and mask.dtype == BOOL:
        seen.append(ops.expand(mask, capped.shape))
    elif mask:
        masked = ops.step("add", masked, ops.expand(ops.cast(mask, q.dtype), capped.shape))
    for each in seen:
        masked = ops.where(each, masked, scalar(-math.inf, q.dtype))
    weights = ops.cast(ops.softmax(ops.cast(masked, soft or q.dtype), -1), q.dtype)
    sees_none = ops.step("eq", ops.reduce(masked, "max", [-1], keepdims=True), -math.inf)
    weights = ops.where(sees_none, scalar(0, q.dtype), weights)
    return ops.matmul(weights, v), [products, capped, masked, weights]


def _seen_keys(
    operation: Attention, shape: tuple[int, ...], others: dict[str, Value]
) -> list[Value]:
    """Conditions on the scores of that shape, which all hold for the keys that a query sees."""
    keys, positions = places(shape, 3), places(shape, 2)
    if "offsets" in others:
        positions = ops.step("add", positions, ops.cast(others["offsets"], S64))
    seen = [ops.step("le", keys, positions)] if operation.is_causal else []
    if operation.window:
        seen.append(ops.step("gt", keys, ops.step("sub", positions, operation.window)))
    if "lengths" in others:
        seen.append(ops.step("lt", keys, ops.cast(others["lengths"], S64)))
    return seen


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    own = x if x.rank == 4 else heads.split(x, num_heads)
    cos, sin = (
        unrounded(ops.gather(table, position_ids, 0) if position_ids else table)
        for table in (cos_cache, sin_cache)
    )
    require_shape("a row of cosines", cos.shape[2:], ((rotary_embedding_dim or own.shape[3]) // 2,))
    result = ops.cast(heads.rotated(unrounded(own), cos, sin, bool(interleaved)), x.dtype)
    return result if x.rank == 4 else heads.joined(result)
