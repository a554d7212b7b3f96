"""Scaled dot-product attention."""

from collections.abc import Sequence
from typing import Any

from .._primitives import arrays, options
from .._primitives.dispatch import call, repeatable
from .._problems import arguments
from .._problems.attention import Attention
from .._problems.result import Result
from ..post import PostOp


@repeatable
def attention(
    q: Any, k: Any, v: Any, mask: Any = None, *, scale: float | None = None,
    is_causal: bool = False, post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None,
    device: Any = None,
) -> Any:  # fmt: skip
    """`softmax(scale * q @ k.T + mask) @ v` over the last two axes, as PyTorch's function.

    A boolean mask is true where a query may see a key. `is_causal` lets query `i` see only keys 0
    to `i`. A query that sees no key gives 0. `scale` defaults to `1 / sqrt(q.shape[-1])`.
    """
    steps, operands = options.post_op_steps(post_ops)
    src = q if hasattr(q, "shape") else arrays.source("q", q)
    if scale is None:
        scale = max(src.shape[-1] if len(src.shape) else 1, 1) ** -0.5
    operation = Attention(
        Result.parse(dtype),
        steps,
        arguments.real("scale", scale),
        arguments.flag("is_causal", is_causal),
    )
    masks = {} if mask is None else {"mask": mask}
    return call(
        operation, {"src": src, "keys": k, "values": v, **masks, **operands}, out, device, q
    )
