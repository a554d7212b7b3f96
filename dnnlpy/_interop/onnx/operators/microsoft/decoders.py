"""GroupQueryAttention and RotaryEmbedding, of which onnxruntime-genai builds its decoders."""

import math
from itertools import accumulate, pairwise
from typing import Literal

from ....._graph import heads, norms, ops
from ....._graph.graph import FAULT, Value, apply, scalar
from ....._problems.append import Append
from ....._problems.attention import Attention
from ....._problems.result import require_shape
from ....._problems.types import F32, S32
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers
from ...table import operator
from ..common import unrounded
from .attention import refusing

_MAX_LENGTH = 2**31 - 1


@operator("RotaryEmbedding", MICROSOFT)
def rotary_embedding(
    x: Floats,
    position_ids: Integers,
    cos_cache: Floats,
    sin_cache: Floats,
    *,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0, 1] = 0,
    scale: float = 1.0,
) -> Value:
    """As in ONNX Runtime, `scale` and `is_packed_batching` change no result."""
    if x.rank not in (3, 4) or cos_cache.rank != 2 or not cos_cache.shape[1]:
        raise ValueError(f"the input has shape {x.shape}, and the cosines {cos_cache.shape}")
    own = x if x.rank == 4 else heads.split(x, num_heads or x.shape[2] // (2 * cos_cache.shape[1]))
    batch, _, tokens, features = own.shape
    if position_ids.size == 1:
        position_ids = _counted_from(ops.reshape(position_ids, (1,)), tokens)
    else:
        require_shape("position_ids", position_ids.shape, (batch, tokens))
    pairs = (rotary_embedding_dim or features) // 2
    tables = (ops.cut(table, -1, slice(pairs)) for table in (cos_cache, sin_cache))
    cos, sin = (_angles(table, position_ids) for table in tables)
    require_shape("the cosines", cos.shape[2:], (pairs,))
    result = ops.cast(heads.rotated(unrounded(own), cos, sin, bool(interleaved)), x.dtype)
    return result if x.rank == 4 else heads.joined(result)


@operator("GroupQueryAttention", MICROSOFT, **refusing(["k_scale", "v_scale"], 3))
def group_query_attention(
    query: Floats,
    key: Floats | None,
    value: Floats | None,
    past_key: Floats | None,
    past_value: Floats | None,
    seqlens_k: Integers,
    total_sequence_length: int,
    cos_cache: Floats | None = None,
    sin_cache: Floats | None = None,
    position_ids: Integers | None = None,
    attention_bias: Floats | None = None,
    head_sink: Floats | None = None,
    k_scale: Floats | None = None,
    v_scale: Floats | None = None,
    q_norm_weight: Floats | None = None,
    k_norm_weight: Floats | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: Literal[0, 1] = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    do_rotary: Literal[0, 1] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
) -> list[Value]:
    """Sequence `b` has `seqlens_k[b] + 1` tokens with the new ones, and padding after them.

    `sliding_window_cache` lets a runtime drop the rows before the window. Here they are all kept.
    """
    q, k, v = _heads_of(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, depth = q.shape
    total = total_sequence_length
    if (past_key is None) != (past_value is None):
        raise ValueError("it must have both past_key and past_value, or neither")
    past = past_key.shape[2] if past_key and past_key.rank == 4 else 0
    if not tokens <= total <= min(past + tokens, _MAX_LENGTH):
        hint = "; pass the whole of the last call's present cache" * sliding_window_cache
        raise ValueError(
            f"the total length is {total}, with {past} past and {tokens} new tokens{hint}"
        )
    starts, lengths = _bounds(seqlens_k, batch, tokens, total)
    q = _normalised(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalised(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not (cos_cache and sin_cache and cos_cache.rank == 2):
            raise ValueError("do_rotary needs the matrices cos_cache and sin_cache")
        if total > (longest := cos_cache.shape[0]):
            raise ValueError(f"{total} tokens are more than the longest context, of {longest}")
        if position_ids and total == tokens:  # a first prompt takes only the first of them
            positions = _counted_from(ops.cut(ops.reshape(position_ids, [-1]), 0, slice(1)), tokens)
        else:
            positions = position_ids or _counted_from(starts, tokens)
            require_shape("position_ids", positions.shape, (batch, tokens))
        turn = (
            _angles(cos_cache, positions),
            _angles(sin_cache, positions),
            bool(rotary_interleaved),
        )
        q, k = (ops.cast(heads.rotated(unrounded(x), *turn), x.dtype) for x in (q, k))
    k, v = _appended(past_key, k, starts, total), _appended(past_value, v, starts, total)

    others = {"offsets": starts, "lengths": lengths}
    others = {name: ops.reshape(each, (batch, 1, 1, 1)) for name, each in others.items()}
    if attention_bias:
        others["mask"] = ops.cut(attention_bias, -1, slice(total))
    if head_sink:
        require_shape("head_sink", head_sink.shape, (num_heads,))
        others["sinks"] = ops.reshape(head_sink, (num_heads, 1, 1))
    elif smooth_softmax == 1:
        others["sinks"] = scalar(0, F32)
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise ValueError(f"local_window_size is {local_window_size}, and causal is {causal}")
    operation = Attention(
        ops.DEFAULT, (), scale or 1 / math.sqrt(depth), bool(causal),
        window=min(max(local_window_size, 0), _MAX_LENGTH), soft_cap=max(softcap, 0.0),
    )  # fmt: skip
    filled = (ops.cut(x, 2, slice(total)) for x in (k, v))
    return [heads.joined(heads.attend(operation, q, *filled, **others)), k, v]


def _heads_of(
    query: Value, key: Value | None, value: Value | None, count: int, shared: int
) -> list[Value]:
    counts = (count, shared, shared)
    if min(counts) < 1 or count % shared:
        raise ValueError(f"{count} heads cannot share {shared} heads of keys and values")
    if key and value:
        parts = [heads.split(x, n) for x, n in zip((query, key, value), counts, strict=True)]
    elif key or value:
        raise ValueError("it must have both a key and a value, or neither")
    else:
        packed = heads.split(query, sum(counts))
        parts = [ops.cut(packed, 1, slice(*ends)) for ends in pairwise([0, *accumulate(counts)])]
    if not parts[0].shape[3]:
        raise ValueError(f"the query has shape {query.shape}, and so its heads are empty")
    for name, x in zip(("the keys", "the values"), parts[1:], strict=True):
        require_shape(name, x.shape, (parts[0].shape[0], shared, *parts[0].shape[2:]))
    return parts


def _bounds(last_places: Value, batch: int, tokens: int, total: int) -> tuple[Value, Value]:
    """Where each sequence's new tokens start, and its length. A first prompt may end in padding."""
    if last_places.size != batch:
        raise ValueError(f"seqlens_k has shape {last_places.shape}, and the batch is {batch}")
    last = ops.cast(ops.reshape(last_places, (batch,)), S32)
    is_first = total == tokens
    # A gather from ones gives 1, and raises for a length that is out of range.
    places, count = (
        (last, total) if is_first else (ops.step("sub", last, tokens - 1), total - tokens + 1)
    )
    one = ops.gather(ops.expand(scalar(1, S32), (count,)), places, 0, negative=False)
    starts = ops.expand(scalar(0, S32), (batch,)) if is_first else places
    return starts, ops.step("add", last, one)


def _counted_from(starts: Value, tokens: int) -> Value:
    column = ops.reshape(starts, (starts.size, 1))
    return (
        column if tokens == 1 else ops.step("add", column, ops.arange(tokens, dtype=starts.dtype))
    )


def _angles(table: Value, positions: Value) -> Value:
    return unrounded(ops.gather(table, positions, 0, negative=False))


def _normalised(x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    require_shape("the weight of a head's norm", weight.shape, x.shape[3:])
    return norms.layer_norm(x, (3,), epsilon, weight, None, x.dtype, centred=False)


def _appended(past: Value | None, rows: Value, starts: Value, total: int) -> Value:
    """A file may leave a cache's last size free, so an empty past may have any."""
    if past is None:
        return rows
    if past.rank == 4 and not past.shape[2]:
        past = ops.reshape(past, (*rows.shape[:2], 0, rows.shape[3]))
    return apply(Append(total), src=past, rows=rows, starts=starts, fault=FAULT)
