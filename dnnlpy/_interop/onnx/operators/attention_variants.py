"""LinearAttention, and FlexAttention, whose scores and weights go through graphs of the model's."""

from typing import Literal

from ...._graph import ops
from ...._graph.graph import Value, node_of, scalar
from ...._problems.errors import UnsupportedError
from ...._problems.linear_attention import LinearAttention
from ...._problems.types import F32, F64, DType
from ..host import is_step
from ..nodes import OnnxNode
from ..table import Subgraph, operator
from .common import repeated


@operator("LinearAttention")
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    outputs: int,
) -> list[Value]:
    """`chunk_size` is only a hint."""
    heads = v_num_heads or kv_num_heads
    is_shared = min(q_num_heads, kv_num_heads, heads) > 0 and not q_num_heads % kv_num_heads
    if not is_shared or heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError(f"{q_num_heads}, {kv_num_heads} and {heads} heads do not go together")
    if (bool(decay), bool(beta)) != ("gated" in update_rule, "delta" in update_rule):
        raise ValueError(f"decay and beta must be given exactly where {update_rule!r} uses them")
    keys, values = _by_heads(key, kv_num_heads), _by_heads(value, heads)
    (batch, _, tokens, depth), width = keys.shape, values.shape[3]
    steps, sharing = (batch, heads, tokens), q_num_heads // kv_num_heads
    if query.shape != (batch, tokens, q_num_heads * depth) or not depth:
        raise ValueError(f"a query of shape {query.shape} does not fit a key of {key.shape}")
    queries = repeated(_by_heads(query, kv_num_heads), 1, heads // kv_num_heads)
    inputs = {
        "src": ops.reshape(queries, (*steps, sharing, depth)),
        "keys": repeated(keys, 1, heads // kv_num_heads),
        "values": values,
        "past": past_state or ops.expand(scalar(0, F32), (batch, heads, depth, width)),
    }
    if decay:
        gates = ops.step("exp", _by_heads(decay, heads), dtype=F32)
        inputs["gates"] = ops.expand(gates, (*steps, depth))
    if beta:
        inputs["rates"] = ops.expand(ops.transpose(beta, (0, 2, 1)), steps)
    node = node_of(LinearAttention(scale or int(depth) ** -0.5, outputs > 2), inputs)
    found = ops.transpose(node.result(), (0, 2, 1, 3, 4))
    states = [node.result("state")]
    if outputs > 2:
        states.append(ops.transpose(node.result("states"), (0, 2, 1, 3, 4)))
    return [
        ops.cast(ops.reshape(found, (batch, tokens, heads * sharing * width)), query.dtype),
        *(ops.cast(each, (past_state or query).dtype) for each in states),
    ]


def _by_heads(x: Value, heads: int) -> Value:
    """From (batch, tokens, heads * width) to (batch, heads, tokens, width)."""
    if x.rank != 3 or x.shape[2] % heads:
        raise ValueError(f"an array of shape {x.shape} does not hold {heads} heads for each token")
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _check_modifiers(node: OnnxNode) -> None:
    for name, body in node.bodies.items():
        if len(body.inputs) != 1 or len(body.outputs) != 1:
            raise ValueError(f"its {name} must have one input and one output")
    if is_step(node):
        raise UnsupportedError("FlexAttention with a modifier that needs a host step")


@operator(
    "FlexAttention",
    "ai.onnx.preview",
    since=1,
    check=_check_modifiers,
    limits="no loops or shapes that depend on the data in a modifier",
)
def flex_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float | None = None,
    softmax_precision: DType | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Value:
    if {query.rank, key.rank, value.rank} != {4} or not key.shape[1] or not query.shape[3]:
        raise ValueError(f"the shapes {query.shape}, {key.shape} and {value.shape} hold no heads")
    dtype = softmax_precision or (F64 if query.dtype == F64 else F32)
    wide = F64 if F64 in (dtype, query.dtype) else F32
    keys, values = (
        ops.cast(repeated(x, 1, query.shape[1] // key.shape[1]), wide) for x in (key, value)
    )
    if not query.shape[:2] == keys.shape[:2] == values.shape[:2]:
        raise ValueError(f"the heads of {query.shape}, {key.shape} and {value.shape} do not match")
    products = ops.matmul(ops.cast(query, wide), ops.swap_last_axes(keys))
    factor = int(query.shape[3]) ** -0.5 if scale is None else scale
    scores = _modified(ops.cast(ops.step("mul", products, factor), dtype), score_mod)
    weights = _modified(ops.softmax(scores, -1), prob_mod)
    return ops.cast(ops.matmul(ops.cast(weights, wide), values), query.dtype)


def _modified(x: Value, modifier: Subgraph | None) -> Value:
    found: Value = modifier(x)[0] if modifier else x
    if (found.shape, found.dtype) != (x.shape, x.dtype):
        raise ValueError(f"a modifier makes {found} of {x}, and must keep the shape and the type")
    return found
