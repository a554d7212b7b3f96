"""What each step of a chain computes, in IR. All values have the chain's math type."""

import functools
import math
from collections.abc import Callable, Sequence

from .._problems.epilogue import Step
from ..ir import _dsl as ir
from . import _math

_Formulas = dict[str, Callable[..., ir.Expr]]


def formula_name(step: Step) -> str:
    """Its op, or the name of a special case that needs other or fewer instructions."""
    if step.op == "relu" and step.alpha:
        return "leaky_relu"
    if step.op == "swish" and step.alpha == 1:
        return "silu"
    if step.op == "pow" and step.beta in (2, 3):
        return f"pow{int(step.beta)}"
    return step.op


def evaluate(
    name: str, x: ir.Expr, operands: Sequence[ir.Expr], parameter: Callable[[str], ir.Expr]
) -> ir.Expr:
    """One step. `parameter` gives its "alpha" or "beta", which only some steps ask for."""
    if x.type.scalar.is_float:
        plain, with_parameters = _FLOAT, _FLOAT_WITH_PARAMETERS
    else:
        plain, with_parameters = _INTEGER, _INTEGER_WITH_PARAMETERS
    if name in plain:
        return plain[name](x, *operands)
    alpha, beta = (ir.broadcast(parameter(each), x.type.lanes) for each in ("alpha", "beta"))
    return with_parameters[name](x, *operands, alpha, beta)


def look_up(x: ir.Expr, quarters: Sequence[ir.Expr]) -> ir.Expr:
    """The step "lookup", in four vectors of words. Its conversions to and from bytes may cancel."""
    places = ir.cast(ir.cast(x, ir.Scalar.U8), ir.Scalar.U32)
    lanes = x.type.lanes
    name = f"dn_math_look_up{lanes if lanes > 1 else ''}"
    entries = ir.call(name, places, *quarters, returns=ir.Type(ir.Scalar.U8, lanes))
    return ir.cast(entries, x.type.scalar)


def _as_number(condition: ir.Expr, like: ir.Expr) -> ir.Expr:
    return ir.select(condition, ir.Const(1, like.type), 0)


def _clip(x: ir.Expr, low: ir.Value, high: ir.Value) -> ir.Expr:
    raised = ir.select(x < low, low, x)
    return ir.select(raised > high, high, raised)


def _sign_differs(remainder: ir.Expr, y: ir.Expr) -> ir.Expr:
    """Whether the truncated division that left this remainder differs from the floored one."""
    return ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))


def _floored(remainder: ir.Expr, y: ir.Expr) -> ir.Expr:
    """The remainder with the sign of the divisor."""
    return remainder + ir.select(_sign_differs(remainder, y), y, 0)


# A comparison with NaN is false. Each is written so that its false branch lets the NaN through.
_ANY_TYPE: _Formulas = {
    "take": lambda x, y: y,
    "select": lambda x, y, condition: ir.select(ir.unequal(condition, 0), x, y),
    "max": lambda x, y: ir.select((x < y) | ir.unequal(y, y), y, x),
    "min": lambda x, y: ir.select((x > y) | ir.unequal(y, y), y, x),
    "eq": lambda x, y: _as_number(ir.equal(x, y), x),
    "ne": lambda x, y: _as_number(ir.unequal(x, y), x),
    "ge": lambda x, y: _as_number(x >= y, x),
    "gt": lambda x, y: _as_number(x > y, x),
    "le": lambda x, y: _as_number(x <= y, x),
    "lt": lambda x, y: _as_number(x < y, x),
    "isnan": lambda x: _as_number(ir.unequal(x, x), x),
    "relu": lambda x: ir.select(x < 0, 0, x),
    "sign": lambda x: ir.select(x > 0, 1, ir.select(x < 0, -1, x)),
}


def _soft_plus(x: ir.Expr) -> ir.Expr:
    return ir.select(x < 0, 0, x) + ir.call("log1p", _math.exp(-ir.call("fabs", x)))


def _mish(x: ir.Expr) -> ir.Expr:
    """tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). From e = exp(20) on it rounds to 1."""
    e = _math.quick_exp(ir.select(x > 20, 20, x))
    n = e * (e + 2)
    return x * (n / (n + 2))


def _gelu_tanh(x: ir.Expr) -> ir.Expr:
    """(1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u)), which does not cancel."""
    factor = -2 * math.sqrt(2 / math.pi)
    return x / _math.quick_exp(x * ir.fma(x * x, 0.044715 * factor, factor), 1)


def _floor_div(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """The floor of the exact quotient. `floor(x / y)` would round the quotient first."""
    remainder = ir.call("fmod", x, y)
    truncated = ir.call("rint", (x - remainder) / y)
    return ir.select(ir.equal(y, 0), x / y, truncated - _as_number(_sign_differs(remainder, y), x))


def _round_to_unsigned_byte(x: ir.Expr) -> ir.Expr:
    """As a cast there and back, in fewer instructions. NaN gives 0."""
    raised = ir.select(x > 0, x, 0)
    return ir.call("rint", ir.select(raised < 255, raised, 255))


_BUILT_INS = (
    "sqrt", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "log1p", "expm1", "floor", "ceil", "trunc", "fmod",
)  # fmt: skip

_FLOAT: _Formulas = {
    **_ANY_TYPE,
    **{name: functools.partial(ir.call, name) for name in _BUILT_INS},
    "abs": lambda x: ir.call("fabs", x),
    "erf": _math.erf,
    "exp": _math.exp,
    "gelu_erf": _math.gelu,
    "gelu_tanh": _gelu_tanh,
    "isinf": lambda x: _as_number(ir.equal(ir.call("fabs", x), math.inf), x),
    "log": _math.log,
    "log10": _math.log10,
    "log2": _math.log2,
    "logistic": lambda x: 1 / _math.quick_exp(-x, 1),
    "mish": _mish,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "round": lambda x: ir.call("rint", x),
    "round_bf16": lambda x: ir.cast(ir.cast(x, ir.Scalar.BF16), x.type.scalar),
    "round_f16": lambda x: ir.cast(ir.cast(x, ir.Scalar.F16), x.type.scalar),
    "round_s8": lambda x: ir.cast(ir.cast(x, ir.Scalar.S8), x.type.scalar),
    "round_u8": _round_to_unsigned_byte,
    "rsqrt": lambda x: 1 / ir.call("sqrt", x),
    "silu": lambda x: x / _math.quick_exp(-x, 1),
    "square": lambda x: x * x,
    "tanh": _math.tanh,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "fma": ir.fma,
    "floor_div": _floor_div,
    "mod": lambda x, y: _floored(ir.call("fmod", x, y), y),
    "power": lambda x, y: ir.call("pow", x, y),
    "prelu": lambda x, y: ir.select(x > 0, x, x * y),
}

_FLOAT_WITH_PARAMETERS: _Formulas = {
    "add_scaled": lambda x, y, a, b: ir.fma(a, y, x),
    "clip": _clip,
    "elu": lambda x, a, b: ir.select(x > 0, x, a * ir.call("expm1", x)),
    "hardsigmoid": lambda x, a, b: _clip(ir.fma(a, x, b), 0, 1),
    "hardswish": lambda x, a, b: x * _clip(ir.fma(a, x, b), 0, 1),
    "leaky_relu": lambda x, a, b: ir.select(x > 0, x, a * x),
    "linear": lambda x, a, b: ir.fma(a, x, b),
    "pow": lambda x, a, b: a * ir.call("pow", x, b),
    "pow2": lambda x, a, b: a * (x * x),
    "pow3": lambda x, a, b: a * (x * x * x),
    "soft_relu": lambda x, a, b: _soft_plus(a * x) / a,
    "sum": lambda x, previous, a, b: x + a * (previous - b),
    "swish": lambda x, a, b: x / _math.quick_exp(-a * x, 1),
}


def _wrapping(name: str, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """The IR's own integer operations must not overflow, and these wrap. They take 64 bits."""
    if x.type.scalar is ir.Scalar.U64 and name in ("div", "fmod"):
        divisor = ir.maximum(y, 1)
        return x % divisor if name == "fmod" else ir.select(ir.equal(y, 0), 0, x // divisor)
    signed = (ir.bitcast(each, ir.Type(ir.Scalar.S64, x.type.lanes)) for each in (x, y))
    return ir.bitcast(_math.library_call(name, *signed), x.type)


_add, _sub, _mul, _div, _fmod, _power = (
    functools.partial(_wrapping, name) for name in ("add", "sub", "mul", "div", "fmod", "power")
)


def _shifted(name: str, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """It brings in zeros. OpenCL C would take the distance modulo 64."""
    return ir.select((y < 0) | (y > 63), 0, _wrapping(name, x, y))


def _shift_right(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    """A negative number is inverted before and after, so that ones come in."""
    shifted = _shifted("shift_right", ir.select(x < 0, -1 - x, x), y)
    return ir.select(x < 0, -1 - shifted, shifted)


def _neg(x: ir.Expr) -> ir.Expr:
    return _sub(ir.Const(0, x.type), x)


_INTEGER: _Formulas = {
    **_ANY_TYPE,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
    "abs": lambda x: ir.select(x < 0, _neg(x), x),
    "isinf": lambda x: ir.Const(0, x.type),
    "neg": _neg,
    "square": lambda x: _mul(x, x),
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "floor_div": lambda x, y: _sub(_div(x, y), _as_number(_sign_differs(_fmod(x, y), y), x)),
    "fmod": _fmod,
    "mod": lambda x, y: _floored(_fmod(x, y), y),
    "power": _power,
    "prelu": lambda x, y: ir.select(x > 0, x, _mul(x, y)),
    "bit_and": lambda x, y: x & y,
    "bit_or": lambda x, y: x | y,
    "bit_xor": lambda x, y: (x | y) - (x & y),
    "shift_left": functools.partial(_shifted, "shift_left"),
    "shift_right": _shift_right,
}

_INTEGER_WITH_PARAMETERS: _Formulas = {
    "clip": _clip,
    "leaky_relu": lambda x, a, b: ir.select(x > 0, x, _mul(a, x)),
    "linear": lambda x, a, b: _add(_mul(a, x), b),
    "sum": lambda x, previous, a, b: _add(x, _mul(a, _sub(previous, b))),
}
