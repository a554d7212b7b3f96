"""What attention's kernels have in common on CPUs and GPUs: masks, and the running softmax.

Each query keeps its largest score so far, and sums that are relative to that score. So the scores
are needed only a block at a time, and memory is linear in the length.
"""

import math
from typing import NamedTuple

from .._problems.attention import FOR_EACH_HEAD, AttentionProblem
from ..ir import _dsl as ir
from ._epilogue import Access, parameter_values
from ._math import tanh
from ._plan import Tensors, numbered, stride_values


def attention_values(problem: AttentionProblem, tensors: Tensors) -> dict[str, float]:
    sizes = {
        "query_count": problem.queries,
        "key_count": problem.keys,
        "depth": problem.depth,
        "width": problem.width,
        "scale": float(problem.sum_type.type(problem.scale)),
        "hidden_score": problem.hidden_score,
        "window": problem.window,
        "soft_cap": problem.soft_cap,
    }
    batch = numbered("batch", problem.batch)
    return {**sizes, **batch, **stride_values(tensors), **parameter_values(problem.epilogue)}


class Rules(NamedTuple):
    """Which of the ways to hide keys and to change scores a kernel is written for."""

    is_causal: bool
    has_window: bool
    has_soft_cap: bool
    inputs: tuple[Access, ...]  # those that have one element for each head

    @classmethod
    def of(cls, problem: AttentionProblem, tensors: Tensors) -> "Rules":
        inputs = (Access.general(name, tensors[name]) for name in FOR_EACH_HEAD if name in tensors)
        return cls(problem.is_causal, bool(problem.window), bool(problem.soft_cap), tuple(inputs))

    @property
    def are_plain(self) -> bool:
        """Whether there is no rule, or only that of `is_causal`."""
        return not (self.has_window or self.has_soft_cap or self.inputs)


class Sight:
    """Which keys the queries of one head see, and the state in which their softmax starts."""

    def __init__(self, k: ir.Builder, rules: Rules, batch: list[ir.Expr], sums: ir.Scalar) -> None:
        self._k = k
        self._rules = rules

        def own(name: str, scalar: ir.Scalar) -> ir.Expr | None:
            for buffer, strides in (each.bind(k) for each in rules.inputs if each.name == name):
                return k.let(name, ir.cast(ir.load(buffer, ir.dot(batch, strides[:-2])), scalar))
            return None

        offset, length = (own(name, k.index_type.scalar) for name in ("offsets", "lengths"))
        self._offset = 0 if offset is None else offset
        self.keys: ir.Expr = k.argument("key_count")
        if length is not None:
            self.keys = k.let("keys", ir.maximum(ir.minimum(self.keys, length), 0))
        sink = own("sinks", sums)
        self.largest = ir.Const(-math.inf, ir.Type(sums)) if sink is None else sink
        self.total = ir.Const(int(sink is not None), ir.Type(sums))

    def start(self, query: ir.Expr) -> ir.Expr:
        """The first key that a query sees."""
        if not self._rules.has_window:
            return ir.Const(0, self._k.index_type)
        return ir.maximum(query + self._offset + 1 - self._k.argument("window"), 0)

    def end(self, query: ir.Expr) -> ir.Expr:
        """The key after the last one that a query sees."""
        if not self._rules.is_causal:
            return self.keys
        return ir.minimum(self.keys, query + self._offset + 1)

    def capped(self, scores: ir.Expr) -> ir.Expr:
        if not self._rules.has_soft_cap:
            return scores
        cap = self._k.argument("soft_cap", scores.type.scalar)
        return cap * tanh(scores / cap)

    def hidden(self, scores: ir.Expr, first_query: ir.Expr, key: ir.Expr) -> ir.Expr:
        """One key's scores for consecutive queries, with -inf for those that do not see it."""
        queries = ir.ramp(first_query, scores.type.lanes)
        if self._rules.is_causal:
            scores = ir.select(queries < key - self._offset, -math.inf, scores)
        if self._rules.has_window:
            end = key - self._offset + self._k.argument("window")
            scores = ir.select(queries < end, scores, -math.inf)
        return scores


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
