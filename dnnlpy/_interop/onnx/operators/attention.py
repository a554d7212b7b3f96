"""ONNX's own Attention and RotaryEmbedding."""

import math
from typing import Any

from ...._graph import heads, ops
from ...._graph.graph import Value, array_of
from ...._problems.attention import Attention
from ...._problems.result import require_shape
from ...._problems.types import BF16, BOOL, F32, F64, FLOATS, S32
from ..element_types import TYPE_CODES
from ..table import operator
from .common import concatenated, unrounded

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
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    outputs: int,
) -> Any:
    """What needs all the scores at once, or rounds them, is left to ONNX's function."""
    if outputs > 3 or softmax_precision not in (
        None,
        TYPE_CODES[F64 if query.dtype == F64 else F32],
    ):
        return NotImplemented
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
        if attn_mask.dtype not in (BOOL, *FLOATS) or attn_mask.shape[-1:] != k.shape[2:3]:
            return NotImplemented
        others["mask"] = attn_mask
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
    # On bfloat16 queries the kernel would round its weights too.
    wide = unrounded(q) if q.dtype == BF16 else q
    result = ops.cast(heads.attend(operation, wide, k, v, **others), query.dtype)
    return [result if query.rank == 4 else heads.joined(result), k, v]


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
