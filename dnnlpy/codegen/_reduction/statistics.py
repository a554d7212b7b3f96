"""What each kind of reduction gathers from a part of a row, and what it makes of that.

| Kinds                 | State of a part                                                     |
|-----------------------|---------------------------------------------------------------------|
| sum, mean, prod       | The sum or product.                                                 |
| rms_norm              | The sum of squares.                                                 |
| max, min              | The best value.                                                     |
| argmax, argmin        | The best value, and its index.                                      |
| moments, norm         | The count, a pivot, the mean less the pivot, the squares about it.  |
| deviation             | The same.                                                           |
| softmax               | The largest value, and the sum of `exp(x - largest)`.               |
| log_softmax           | The largest value, that sum over the smaller ones, the ties' count. |
"""

import abc
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import _dsl as ir
from .._math import exp, quick_exp

State = Sequence[ir.Expr]
Merge = Callable[[State, State], State]
_S64 = ir.Scalar.S64


class Statistic(NamedTuple):
    kind: str
    value: ir.Scalar  # of an element
    real: ir.Scalar  # in which floats are summed
    merges: bool  # the elements are the states of an earlier level's parts

    @property
    def sum_type(self) -> ir.Scalar:
        return self.real if self.value.is_float else _S64

    @property
    def fields(self) -> tuple[ir.Scalar, ...]:
        """The types of a state."""
        match self.kind:
            case "max" | "min":
                return (self.value,)
            case "argmax" | "argmin":
                return self.value, _S64
            case "moments" | "norm" | "deviation":
                return (self.real,) * 4
            case "softmax":
                return self.value, self.real
            case "log_softmax":
                return self.value, self.real, self.real
        return (self.sum_type,)


class Part(abc.ABC):
    """The elements that one work-item reduces: of one row, or of one row in each lane.

    An element is a state where the statistic `merges`. Otherwise it is a value, which for "argmax"
    and "argmin" is followed by its index.
    """

    k: ir.Builder
    statistic: Statistic
    lanes: int
    length: ir.Expr  # the number of elements of each row

    @abc.abstractmethod
    def elements(self) -> Iterator[tuple[State, ir.Expr]]:
        """Writes loops, and in the body of each yields an element and the mask of its lanes."""

    @abc.abstractmethod
    def first(self) -> State:
        """Each row's first element."""

    def across_lanes(self, state: State, merge: Merge) -> State:
        """Merges the lanes that belong to one row."""
        return state

    def keep(self, exponential: ir.Expr) -> None:  # noqa: B027
        """A softmax offers each exponential, so that it need not be computed again."""

    def fold(self, start: State, step: Merge, merge: Merge | None = None) -> State:
        """`step` adds an element to a state. `merge` joins two states, if `step` cannot."""
        state = [self.k.mutable("state", ir.broadcast(field, self.lanes)) for field in start]
        for element, mask in self.elements():
            stepped = zip(step(state, element), state, strict=True)
            values = [self.k.let("next", ir.select(mask, new, old)) for new, old in stepped]
            for field, value in zip(state, values, strict=True):
                self.k.assign(field, value)
        return self.across_lanes(state, merge or step)


def gather(part: Part) -> State:
    """Writes the passes over a part that give its state."""
    match part.statistic.kind:
        case "max" | "min" | "argmax" | "argmin":
            return _best(part)
        case "moments" | "norm" | "deviation":
            return _moments(part)
        case "softmax" | "log_softmax":
            return _exponentials(part)
    return _total(part)


def row_value(k: ir.Builder, statistic: Statistic, state: State) -> ir.Expr:
    """What a whole row's state gives for "dst"."""
    match statistic.kind:
        case "mean":
            return ir.cast(state[0], statistic.real) / _row_length(k, statistic)
        case "moments":
            _, pivot, offset, _ = state
            return pivot + offset
        case "deviation":
            return ir.call("sqrt", variance(k, statistic, state))
    return state[-1]


def variance(k: ir.Builder, statistic: Statistic, state: State) -> ir.Expr:
    """For "rms_norm" it is the mean square."""
    return state[-1] * (1 / _row_length(k, statistic))


FACTOR_COUNTS = {"norm": 3, "rms_norm": 1, "softmax": 2, "log_softmax": 2}


def normalised(kind: str, x: ir.Expr, factors: State) -> ir.Expr:
    """What a normalising kind makes of an element, given its row's factors."""
    match kind:
        case "norm":
            return (x - factors[0] - factors[1]) * factors[2]
        case "rms_norm":
            return x * factors[0]
        case "softmax":
            return quick_exp(x - factors[0]) * factors[1]
    return x - factors[0] - factors[1]


def row_factors(k: ir.Builder, statistic: Statistic, state: State) -> State:
    """What `normalised` needs of a whole row's state."""
    if statistic.kind == "softmax":
        values = [state[0], 1 / state[1]]
    elif statistic.kind == "log_softmax":
        peak, rest, ties = state
        values = [peak, ir.call("log1p", rest + (ties - 1))]
    else:
        spread = variance(k, statistic, state) + k.argument("eps", statistic.real)
        values = [1 / ir.call("sqrt", spread)]
    if statistic.kind == "norm":
        # The mean is subtracted in two pieces, since its rounding can be large beside the spread.
        _, pivot, offset, _ = state
        centre = k.let("centre", ir.cast(pivot + offset, statistic.value))
        values = [centre, pivot - ir.cast(centre, statistic.real) + offset, *values]
    return [k.let("factor", ir.cast(value, statistic.value)) for value in values]


def running_values(part: Part) -> Iterator[ir.Expr]:
    """A scan's results. It yields in the loops of `elements`."""
    writers = {"scan_prod": _running_products, "scan_logsumexp": _running_log_sums}
    return writers.get(part.statistic.kind, _running_sums)(part)


def _running_products(part: Part) -> Iterator[ir.Expr]:
    k, scalar = part.k, part.statistic.sum_type
    product = k.mutable("product", ir.Const(1, ir.Type(scalar, part.lanes)))
    for (x,), _ in part.elements():
        k.assign(product, product * ir.cast(x, scalar))
        yield product


def _running_log_sums(part: Part) -> Iterator[ir.Expr]:
    """The sum of the exponentials is `exp(peak) * (1 + rest)`, which cannot overflow."""
    k, wide = part.k, ir.Type(part.statistic.real, part.lanes)
    peak, rest = k.mutable("peak", ir.Const(-math.inf, wide)), k.mutable("rest", ir.Const(0, wide))
    for (element,), _ in part.elements():
        x = k.let("x", ir.cast(element, wide.scalar))
        gap = ir.select(ir.equal(x, peak), 0, ir.call("fabs", x - peak))  # infinities may be equal
        ratio = k.let("ratio", exp(-gap))
        k.assign(rest, ir.select(x > peak, (rest + 1) * ratio, rest + ratio))
        k.assign(peak, ir.select(x > peak, x, peak))
        yield peak + ir.call("log1p", rest)


def _running_sums(part: Part) -> Iterator[ir.Expr]:
    """Kahan's compensation keeps long sums accurate."""
    k = part.k
    scalar = part.statistic.sum_type
    total, excess = (k.mutable(n, ir.Const(0, ir.Type(scalar, part.lanes))) for n in ("sum", "low"))
    for (x,), _ in part.elements():
        term = k.let("term", ir.cast(x, scalar) - excess)
        following = k.let("following", total + term)
        if scalar.is_float:
            k.assign(excess, _finite_or_zero(k.let("error", following - total - term)))
        k.assign(total, following)
        yield following


def _constant(value: float, scalar: ir.Scalar) -> ir.Expr:
    return ir.Const(value, ir.Type(scalar))


def _row_length(k: ir.Builder, statistic: Statistic) -> ir.Expr:
    return k.argument("row_length", statistic.real)


def _finite_or_zero(x: ir.Expr) -> ir.Expr:
    return ir.select(ir.call("fabs", x) < math.inf, x, 0)


def _added(a: State, b: State) -> State:
    return [x + y for x, y in zip(a, b, strict=True)]


def _total(part: Part) -> State:
    kind = part.statistic.kind
    scalar = part.statistic.sum_type
    combine = operator.mul if kind == "prod" else operator.add

    def step(state: State, element: State) -> State:
        x = part.k.let("x", ir.cast(element[0], scalar))
        squares = kind == "rms_norm" and not part.statistic.merges
        return [ir.fma(x, x, state[0]) if squares else combine(state[0], x)]

    return part.fold([_constant(kind == "prod", scalar)], step, lambda a, b: [combine(*a, *b)])


def _best(part: Part) -> State:
    kind = part.statistic.kind
    scalar = part.statistic.value
    lowest, highest = (-math.inf, math.inf) if scalar.is_float else scalar.limits
    beats = operator.gt if kind.endswith("max") else operator.lt
    worst = _constant(lowest if kind.endswith("max") else highest, scalar)

    def better(a: State, b: State) -> State:
        """A state is the best number and, apart from it, any NaN that was seen.

        Each step then waits for only one instruction of the step before. `b` may also be an
        element, whose one field serves as both.
        """
        nan = ir.select(ir.unequal(b[-1], b[-1]), b[-1], a[1])
        return [ir.select(beats(b[0], a[0]), b[0], a[0]), nan]

    def better_or_earlier(a: State, b: State) -> State:
        a_is_nan, b_is_nan = (ir.unequal(x, x) for x in (a[0], b[0]))
        ties = ir.equal(a[0], b[0]) | (a_is_nan & b_is_nan)
        wins = beats(b[0], a[0]) | (b_is_nan & ~a_is_nan) | (ties & (b[1] < a[1]))
        wins = part.k.let("wins", wins)
        return [ir.select(wins, new, old) for old, new in zip(a, b, strict=True)]

    if kind.startswith("arg"):
        return part.fold([worst, _constant(_S64.limits[1], _S64)], better_or_earlier)
    best, nan = part.fold([worst, worst], better)
    return [part.k.let("best", ir.select(ir.unequal(nan, nan), nan, best))]


def _moments(part: Part) -> State:
    """Sums the distances from the first element, so that a large offset cancels nothing.

    If that element is an outlier, the variance loses up to a factor of the part's length in
    accuracy. A sum in a wider type than the elements can afford that. Otherwise a second pass sums
    the distances from the mean.
    """
    statistic = part.statistic
    state = _moments_about(part, part.first()[1 if statistic.merges else 0])
    if statistic.real.size > statistic.value.size:
        return state
    _, pivot, offset, _ = state
    return _moments_about(part, pivot + offset)


def _moments_about(part: Part, centre: ir.Expr) -> State:
    k = part.k
    real = part.statistic.real
    zero = _constant(0, real)
    pivot = k.let("pivot", ir.cast(_finite_or_zero(k.let("centre", centre)), real))

    def add_value(state: State, element: State) -> State:
        distance = k.let("distance", ir.cast(element[0], real) - pivot)
        return [state[0] + distance, ir.fma(distance, distance, state[1])]

    def add_state(state: State, element: State) -> State:
        count, own_pivot, offset, squares = element
        distance = k.let("distance", own_pivot - pivot + offset)
        return _added(state, [count * distance, ir.fma(count * distance, distance, squares), count])

    if part.statistic.merges:
        total, squares, count = part.fold([zero] * 3, add_state, _added)
    else:
        count = ir.cast(part.length, real)
        total, squares = part.fold([zero] * 2, add_value, _added)
    offset = k.let("offset", total * (1 / count))
    squares = k.let("squares", squares - total * offset)
    return [count, pivot, offset, ir.select(squares < 0, 0, squares)]


def _exponentials(part: Part) -> State:
    k = part.k
    scalar = part.statistic.value
    real = part.statistic.real
    merges = part.statistic.merges

    def larger(a: State, b: State) -> State:
        return [ir.select(b[0] > a[0], b[0], a[0])]  # a NaN spoils the sum, which is enough

    # The start is finite, so that a part that is all -inf sums to 0.
    (peak,) = part.fold([_constant(float(np.finfo(f"f{scalar.size}").min), scalar)], larger)

    zero = _constant(0, real)

    def weight(x: ir.Expr) -> ir.Expr:
        exponential = k.let("exponential", quick_exp(k.let("below", x - peak)))
        part.keep(exponential)
        return ir.cast(exponential, real)

    def add(state: State, element: State) -> State:
        term = weight(element[0])
        return [ir.fma(term, element[1], state[0]) if merges else state[0] + term]

    def add_apart(state: State, element: State) -> State:
        """Counts the maxima apart. Each is a term of 1, which would round a tiny sum away."""
        x, rest, ties = element if merges else (element[0], zero, _constant(1, real))
        term = weight(x) * (rest + ties)
        is_peak = ir.equal(x - peak, 0)  # an infinite peak equals itself, but must give NaN
        return _added(state, [ir.select(is_peak, rest, term), ir.select(is_peak, ties, zero)])

    if part.statistic.kind == "log_softmax":
        return [peak, *part.fold([zero, zero], add_apart, _added)]
    return [peak, *part.fold([zero], add, _added)]
