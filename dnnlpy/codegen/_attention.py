"""What attention's kernels have in common on CPUs and GPUs: masks, and the running softmax.

Each query keeps its largest score so far, and sums that are relative to that score. So the scores
are needed only a block at a time, and memory is linear in the length.
"""

import math

from .._problems.attention import AttentionProblem
from ..ir import _dsl as ir
from ._epilogue import parameter_values
from ._plan import Tensors, numbered, stride_values


def attention_values(problem: AttentionProblem, tensors: Tensors) -> dict[str, float]:
    sizes = {
        "query_count": problem.queries,
        "key_count": problem.keys,
        "depth": problem.depth,
        "width": problem.width,
        "scale": float(problem.sum_type.type(problem.scale)),
        "hidden_score": problem.hidden_score,
    }
    batch = numbered("batch", problem.batch)
    return {**sizes, **batch, **stride_values(tensors), **parameter_values(problem.epilogue)}


def masked(k: ir.Builder, score: ir.Expr, mask: ir.Expr, stored_as: ir.Scalar) -> ir.Expr:
    """`mask` has been converted to the score's type."""
    if stored_as.is_float:
        return score + mask
    return ir.select(ir.unequal(mask, 0), score, k.argument("hidden_score", score.type.scalar))


def reference_score(largest: ir.Expr) -> ir.Expr:
    """What is taken off each score. Taking -inf off -inf would give NaN, where 0 is wanted."""
    return ir.select(ir.equal(largest, -math.inf), 0, largest)


def divisor(total: ir.Expr, undefined_rows: str) -> ir.Expr:
    """The total of a row's weights. It is 0 only where all keys are masked."""
    return total if undefined_rows == "nan" else ir.select(ir.equal(total, 0), 1, total)
