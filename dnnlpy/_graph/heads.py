"""Attention's heads, whose arrays are (batch, heads, tokens, features). These write nodes."""

from .._problems.attention import Attention
from . import ops
from .graph import Value, apply


def split(x: Value, heads: int) -> Value:
    """From (batch, tokens, heads * features)."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"an array of shape {x.shape} cannot be split into {heads} heads")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def joined(x: Value) -> Value:
    batch, heads, tokens, features = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * features))


def attend(operation: Attention, q: Value, k: Value, v: Value, **others: Value) -> Value:
    """Each head of `k` and `v` serves a group of neighbouring heads of `q`, and is not copied.

    The `others` are further inputs of the operation, and broadcast against the heads of `q`.
    """
    fits = q.rank == k.rank == v.rank == 4 and k.shape[:2] == v.shape[:2]
    if not (fits and q.shape[0] == k.shape[0] and k.shape[1] and not q.shape[1] % k.shape[1]):
        raise ValueError(f"the heads have shapes {q.shape}, {k.shape} and {v.shape}, which differ")
    heads, groups = q.shape[1], k.shape[1]
    inputs = {"src": q, "keys": k, "values": v, **others}
    if heads == groups:
        return apply(operation, **inputs)

    def grouped(name: str, x: Value) -> Value:
        batch, count, *matrix = (1,) * (4 - x.rank) + x.shape
        if x.rank > 4 or (name in others and count not in (1, heads)):
            raise ValueError(f"{name} has shape {x.shape}, which does not fit {heads} heads")
        axes = (groups, heads // groups) if count == heads else (count, 1)
        return ops.reshape(x, (batch, *axes, *matrix))

    result = apply(operation, **{name: grouped(name, x) for name, x in inputs.items()})
    return ops.reshape(result, (*q.shape[:3], v.shape[3]))


def rotated(x: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Turns pairs of the first features by angles, whose arrays are (batch, tokens, pairs).

    A pair is two neighbours if `is_interleaved`, and otherwise has one member in each half.
    """
    *rows, features = x.shape
    if cos.rank != 3 or cos.shape != sin.shape or not 0 < 2 * cos.shape[2] <= features:
        shapes = f"the cosines have shape {cos.shape} and the sines {sin.shape}"
        raise ValueError(f"{shapes}, which does not fit heads of shape {x.shape}")
    count, axis = cos.shape[2], 4 if is_interleaved else 3

    def in_pairs(y: Value, outer: list[int], members: int) -> Value:
        return ops.reshape(y, (*outer, *((count, members) if is_interleaved else (members, count))))

    pairs = in_pairs(ops.cut(x, 3, slice(2 * count)), rows, 2)
    cos, sin = (in_pairs(y, [y.shape[0], 1, y.shape[1]], 1) for y in (cos, sin))
    partners = ops.cut(pairs, axis, slice(None, None, -1))
    across = ops.step("mul", partners, ops.concat([ops.step("neg", sin), sin], axis))
    turned = ops.reshape(ops.step("add", ops.step("mul", pairs, cos), across), (*rows, 2 * count))
    return turned if features == 2 * count else ops.concat([turned, _rest(x, 2 * count)], 3)


def _rest(x: Value, first: int) -> Value:
    return ops.cut(x, 3, slice(first, None))
