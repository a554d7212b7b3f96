"""The interpreter judges the passes, so its own answers are written out here."""

import numpy as np
import pytest

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir._interpreter import Interpreter, UndefinedError
from dnnlpy.ir._ops import from_bits

INDEX, FLOAT = ir.Type(ir.Scalar.S64), ir.Type(ir.Scalar.F32)
X, ZERO = ir.Var("x", INDEX), ir.Var("zero", INDEX)
REALS = ir.Var("reals", ir.Type(ir.Scalar.F32, 4))
TENS = ir.Buffer("tens", ir.Scalar.S32)
LANES = ir.ramp(X, 4, 2)


def value(expr):
    arguments = {X: -7, ZERO: 0, REALS: [2.5, -300, np.nan, 3.5]}
    return Interpreter(arguments, {TENS: np.arange(0, 50, 10, np.int32)}).value(expr).tolist()


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (ir.vector(X // 2, X % 2), [-3, -1]),
        (LANES, [-7, -5, -3, -1]),
        (ir.shuffle(LANES, 3, 0), [-1, -7]),
        (ir.to_bits(LANES < -2), [0b0111]),
        (from_bits(ir.to_bits(LANES < -4), 4), [True, True, False, False]),
        (ir.cast(REALS, ir.Scalar.S8), [2, -128, 0, 4]),
        (ir.select(REALS < 3, X, 1), [-7, -7, 1, 1]),
        (ir.select(ZERO > 0, X // ZERO, 1), [1]),
        (ir.bitcast(ir.shuffle(REALS, 0), ir.Type(ir.Scalar.U16, 2)), [0, 0x4020]),
        (ir.load(TENS, 4, 4, stride=-2, mask=LANES < -2), [40, 20, 0, 0]),
        (ir.load(TENS, X // ZERO, mask=ZERO > 0), [0]),
        (ir.fma(ir.Const(1 + 2**-12, FLOAT), 1 + 2**-12, -1), [2**-11 + 2**-24]),
        # Just above a tie in float32, by less than float64 can hold.
        (ir.fma(ir.Const(1 + 2**-12, FLOAT), 1 + 2**-12, 2**-80), [1 + 2**-11 + 2**-23]),
    ],
    ids=str,
)
def test_value(expr, expected):
    assert value(expr) == expected


@pytest.mark.parametrize(
    ("expr", "cause"),
    [
        (X % ZERO, "divides by zero"),
        (ir.load(TENS, -1), "tens has 5 elements"),
        (ir.load(TENS, 2, 4), "tens has 5 elements"),
        (ir.Var("stray", INDEX), "stray is not in scope"),
    ],
    ids=str,
)
def test_what_is_undefined_is_refused(expr, cause):
    with pytest.raises(UndefinedError, match=cause):
        value(expr)


def test_a_variable_is_held_to_its_range():
    with pytest.raises(UndefinedError, match="outside its range"):
        Interpreter({ir.Var("size", INDEX, low=1): 0}, {})


def test_control_flow():
    k = ir.Builder("collatz")
    steps = k.buffer("steps", ir.Scalar.S64)
    with k.loop("start", 8, start=1, step=2) as start:
        n = k.mutable("n", start)
        with k.repeat_while(n > 1):
            with k.when(ir.equal(n % 2, 0)):
                k.assign(n, n // 2)
            with k.otherwise():
                k.assign(n, 3 * n + 1)
            k.store(steps, start // 2, ir.load(steps, start // 2) + 1)
    counted = np.zeros(4, np.int64)
    Interpreter({}, {steps: counted}).run(k.finish().body)
    assert counted.tolist() == [0, 7, 5, 16]
    assert str(k.finish()).splitlines()[:4] == [
        "collatz(steps):",
        "    for start in range(1, 8, 2):",
        "        var n: s64 = start",
        "        while 1 < n:",
    ]
