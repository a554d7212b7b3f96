"""Scaled dot-product attention and its gradient, and the fused layers of `nn.Transformer`."""

import math
from functools import reduce
from typing import Any

from .... import _sizes as sizes
from ...._graph import norms, ops
from ...._graph.graph import Value, apply, scalar
from ...._problems.attention import Attention
from ...._problems.elementwise import Elementwise
from ...._problems.epilogue import Step
from ...._problems.gemm import Matmul
from ...._problems.types import BOOL
from .common import Expected, add, choose, div, mul, require, sub, times, total, translates, wide
from .norms import layer_norm
from .reductions import safe_softmax

_MAX_SCORES = 2**22  # the gradient takes blocks of queries, so that its memory is linear
_MIN_QUERIES = 128  # the fewest that a block has
# A score stays where its key's position (operand 0) is not after its query's (operand 1). Any other
# score becomes operand 2, which is -inf.
_CAUSAL = (
    Step("take", ("operand0",)),
    Step("le", ("operand1",)),
    Step("take", ("@0",)),
    Step("select", ("operand2", "@2")),
)


def _grouped(x: Value, q: Value, k: Value) -> Value:
    """Where several heads of queries share one of keys, those get an axis of their own."""
    if q.shape[1] == k.shape[1]:
        return x
    batch, heads, *matrix = (1,) * (4 - x.rank) + x.shape
    groups = min(heads, k.shape[1])
    return ops.reshape(x, (batch, groups, heads // groups, *matrix))


def _scores(
    q: Value, k: Value, mask: Value | None, scale: float, is_causal: bool, queries: slice
) -> Value:
    scores = times(ops.matmul(ops.cut(q, -2, queries), ops.swap_last_axes(k)), scale)
    if mask:
        scores = add(scores, mask if mask.shape[-2] == 1 else ops.cut(mask, -2, queries))
    if not is_causal:
        return scores
    return apply(
        Elementwise(ops.DEFAULT, _CAUSAL),
        src=scores,
        operand0=ops.arange(k.shape[-2], dtype=q.dtype),
        operand1=ops.reshape(ops.cut(ops.arange(q.shape[-2], dtype=q.dtype), 0, queries), (-1, 1)),
        operand2=scalar(-math.inf, q.dtype),
    )


def _scale(q: Value, given: float | None) -> float:
    return q.shape[-1] ** -0.5 if given is None else given


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Expected, q: Value, k: Value, v: Value, dropout: float, is_causal: bool,
    mask: Value | None, scale: float | None,
) -> list[Value]:  # fmt: skip
    require(not dropout, "no dropout")
    mask = mask and _grouped(ops.unexpanded(mask), q, k)
    q, k, v = (_grouped(x, q, k) for x in (q, k, v))
    layer = Attention(ops.DEFAULT, (), _scale(q, scale), is_causal)
    y = apply(layer, src=q, keys=k, values=v, **({"mask": mask} if mask else {}))
    if 1 not in out.used:
        return [y]
    scores = _scores(wide(q), wide(k), _as_matrices(mask), layer.scale, is_causal, slice(None))
    sums = norms.logsumexp(scores, (scores.rank - 1,), keepdims=True)
    return [y, choose(ops.step("eq", sums, -math.inf), 0, sums)]


def _as_matrices(mask: Value | None) -> Value | None:
    return mask and ops.reshape(mask, (1,) * (2 - mask.rank) + mask.shape)


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    out: Expected, grad: Value, q: Value, k: Value, v: Value, y: Value, _: Any, dropout: float,
    is_causal: bool, mask: Value | None, scale: float | None,
) -> list[Value]:  # fmt: skip
    """It computes the softmax again, and so needs no saved logarithms of its sums."""
    require(not dropout, "no dropout")
    mask = _as_matrices(mask and _grouped(ops.unexpanded(mask), q, k))
    grad, y, q, k, v = (_grouped(wide(x), q, k) for x in (grad, y, q, k, v))
    factor = _scale(q, scale)
    block = sizes.maximum(_MAX_SCORES // (math.prod(q.shape[:-2]) * k.shape[-2]), _MIN_QUERIES)
    blocks = int(-(-q.shape[-2] // block))  # only their number is pinned
    block = -(-q.shape[-2] // blocks)
    expected = total(mul(grad, y), [-1])
    of_q: list[Value] = []
    of_k_and_v: list[list[Value]] = []  # transposed, since a product's left side needs dense rows
    for i in range(blocks):
        queries = slice(i * block, (i + 1) * block if i < blocks - 1 else None)
        own_grad, own_q, own_expected = (ops.cut(x, -2, queries) for x in (grad, q, expected))
        weights = safe_softmax(_scores(q, k, mask, factor, is_causal, queries), -1)
        of_weights = ops.matmul(own_grad, ops.swap_last_axes(v))
        of_scores = times(mul(sub(of_weights, own_expected), weights), factor)
        of_q.append(ops.matmul(of_scores, k))
        pairs = ((own_q, of_scores), (own_grad, weights))
        of_k_and_v.append([ops.matmul(ops.swap_last_axes(a), b) for a, b in pairs])
        of_k_and_v = [[reduce(add, terms) for terms in zip(*of_k_and_v, strict=True)]]
    shared = [total(x, [2]) if x.rank == 5 else x for x in of_k_and_v[0]]
    return [ops.concat(of_q, -2), *map(ops.swap_last_axes, shared)]


def _linear(x: Value, w: Value, bias: Value) -> Value:
    weights, bias = (ops.cast(each, x.dtype) for each in (w, bias))
    return apply(Matmul(ops.DEFAULT, ()), src=x, weights=ops.swap_last_axes(weights), bias=bias)


def _multi_head(
    sources: list[Value], heads: int, parameters: list[Value], mask: Value | None, mask_type: Any
) -> list[Value]:
    """The result, and each head's weights. The mask hides whatever is not 0 in it."""
    in_weights, in_bias, out_weights, out_bias = parameters
    batch, length, width = sources[0].shape
    projected = []
    for i, x in enumerate(sources):
        own = (ops.cut(p, 0, slice(i * width, (i + 1) * width)) for p in (in_weights, in_bias))
        split = ops.reshape(_linear(x, *own), (batch, -1, heads, width // heads))
        projected.append(ops.transpose(split, (0, 2, 1, 3)))
    q, k, v = projected
    layer = Attention(ops.DEFAULT, (), _scale(q, None), False, "nan")
    scores = times(ops.matmul(q, ops.swap_last_axes(k)), layer.scale)
    named = {}
    if mask:
        hides_keys = mask_type == 1 and mask.rank == 2
        mask = ops.reshape(mask, (batch, 1, 1, -1)) if hides_keys else mask
        named["mask"] = ops.step("eq", ops.cast(mask, BOOL), 0)
        scores = choose(named["mask"], scores, -math.inf)
    y = apply(layer, src=q, keys=k, values=v, **named)
    merged = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (batch, length, width))
    return [_linear(merged, out_weights, out_bias), ops.softmax(scores, -1)]


@translates("_native_multi_head_attention")
def _multi_head_attention(
    out: Expected, q: Value, k: Value, v: Value, _: int, heads: int, *rest: Any
) -> list[Value]:
    *parameters, mask, _, averages, mask_type = rest
    y, weights = _multi_head([q, k, v], heads, parameters, mask, mask_type)
    return [y, div(total(weights, [1]), heads) if averages else weights]


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(out: Expected, x: Value, width: int, heads: int, *rest: Any) -> Value:
    parameters, (uses_gelu, is_norm_first, eps) = list(rest[:4]), rest[4:7]
    norms, linears = (rest[7:9], rest[9:11]), (rest[11:13], rest[13:15])

    def attend(x: Value) -> Value:
        return _multi_head([x] * 3, heads, parameters, *rest[15:])[0]

    def feed_forward(x: Value) -> Value:
        hidden = ops.step("gelu_erf" if uses_gelu else "relu", _linear(x, *linears[0]))
        return _linear(hidden, *linears[1])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = add(block(layer_norm(out, x, [width], weight, bias, eps)[0]), x)
        else:
            x = layer_norm(out, add(block(x), x), [width], weight, bias, eps)[0]
    return x
