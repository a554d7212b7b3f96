"""A `Size` and its tape give what plain numbers give, in every call that passes the guards."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnlpy import _sizes as sizes
from dnnlpy._runtime import loader
from dnnlpy._sizes import Scope
from dnnlpy._sizes.tape import Tape
from dnnlpy.codegen._gpu.index import magic_numbers

NEVER_GUARD = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": lambda a, b: a // (abs(b) + 1),
    "by_negative": lambda a, b: a // (-abs(b) - 1),
    "mod": lambda a, b: a % (abs(b) + 1),
    "ceil_div": lambda a, b: -(-a // sizes.maximum(b, 1)),
    "halved_twice": lambda a, b: ((a + 1) // 2 + b) // 2,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "less": sizes.less,
    "equal": sizes.equal,
    "choose": lambda a, b: sizes.choose(sizes.less(a, 7), a, b),
    "scaled": lambda a, b: math.floor(sizes.to_float32(a * 0.7)) + math.ceil(b / 3),
}
MAY_GUARD = {
    "min": min,
    "max": max,
    "if_equal": lambda a, b: a + 1 if a == b else b,
    "if_true": lambda a, b: b // a if a else b,
    "truncated": lambda a, b: math.trunc(a / 4) - b,
    "pinned": lambda a, b: int(a) + b,
    "bits": lambda a, b: (a & 3) + b.bit_length(),
}
CALLS = st.tuples(*[st.integers(2, 6) | st.integers(2, 120)] * 3)


def programs(steps):
    """Each step reads two earlier numbers, or small constants."""
    operand = st.integers(0, 30) | st.tuples(st.integers(-9, 9))
    return st.lists(st.tuples(st.sampled_from(sorted(steps)), operand, operand), max_size=10)


def computed(program, numbers):
    known = list(numbers)
    for name, *operands in program:
        pair = [x[0] if isinstance(x, tuple) else known[-1 - x % len(known)] for x in operands]
        known.append((NEVER_GUARD | MAY_GUARD)[name](*pair))
    return known


def planned(function, numbers):
    """A function that gives the results for other numbers, or None outside the class."""
    scope = Scope(numbers, dict.fromkeys(range(len(numbers)), False))
    tape = Tape(scope)
    slots = [*map(tape.slot, function([scope.extents[i] for i in range(len(numbers))]))]
    limits = tape.close()
    evaluator = loader.native().SizeTape(tape.slots, tape.instructions, limits)
    return lambda call: (values := evaluator.evaluate(call)) and list(values.whole(slots))


def bounded(program):
    """Two products at most, so that every number stays exact on the tape."""
    products = [i for i, step in enumerate(program) if step[0] == "mul"]
    return [step for i, step in enumerate(program) if i not in products[2:]]


@settings(max_examples=150)
@given(programs(NEVER_GUARD).map(bounded), CALLS, st.lists(CALLS, min_size=4, max_size=4))
def test_arithmetic_serves_every_call(program, first, later):
    evaluate = planned(lambda numbers: computed(program, numbers), first)
    for call in (first, *later):
        assert evaluate(call) == computed(program, call)


@settings(max_examples=150)
@given(programs(NEVER_GUARD | MAY_GUARD).map(bounded), CALLS, st.lists(CALLS, max_size=4))
def test_a_call_is_right_or_outside_the_class(program, first, later):
    evaluate = planned(lambda numbers: computed(program, numbers), first)
    assert evaluate(first) == computed(program, first)
    neighbours = [(first[0] + 1, *first[1:]), (*first[:2], first[2] + 4)]
    for call in (*later, *neighbours):
        assert evaluate(call) in (None, computed(program, call))


@pytest.mark.parametrize(
    ("use", "inside", "outside"),
    [
        (lambda n: min(n, 64), [2, 63], [65, 0, 1]),
        (lambda n: n + (n % 8 == 0), [8, 800], [41]),
        (lambda n: len(range(n)), [], [39, 41]),
        (lambda n: len(f"{n}") + hash(n), [], [41]),
        (lambda n: int(np.arange(n).sum()), [], [41]),
        (lambda n: sizes.typical(n) * 0 + n, [2, 4096], [4097]),
    ],
)
def test_what_each_use_of_a_size_assumes(use, inside, outside):
    evaluate = planned(lambda numbers: [use(*numbers)], (40,))
    assert [evaluate((n,)) for n in (40, *inside)] == [[use(n)] for n in (40, *inside)]
    assert [evaluate((n,)) for n in outside] == [None] * len(outside)


def test_a_number_too_large_to_be_exact_leaves_the_class():
    evaluate = planned(lambda numbers: [math.prod(numbers) + 1], (3, 5))
    assert evaluate((2**25 + 1, 2**26 + 1)) == [(2**25 + 1) * (2**26 + 1) + 1]
    assert evaluate((2**27 + 1, 2**27 + 1)) is None


def test_a_free_divisor_divides_by_multiplication():
    evaluate = planned(lambda numbers: magic_numbers(numbers[0] - 1, 32), (40,))
    near_powers = [2**bits + offset for bits in range(2, 31) for offset in (-1, 0, 1)]
    for divisor in (*range(1, 70), 641, 2**31 - 1, *near_powers):
        magic, shift = evaluate((divisor + 1,))
        last = (2**31 - 1) // divisor * divisor
        for x in (divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert (x * (magic % 2**32) // 2**32 + x) >> shift == x // divisor
