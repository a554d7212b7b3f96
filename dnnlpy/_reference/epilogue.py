"""Post-ops, and the way from a block of sums into the result."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._problems.epilogue import Epilogue
from .._problems.types import BF16, F16, FLOATS, S8, S64, U8, U64
from .rounding import Array, round_to, truncate, widen


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _each(function: Callable[[float], float], x: Array) -> Array:
    """For the functions that NumPy lacks."""
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _normal_cdf(x: Array) -> Array:
    return _each(math.erfc, x * -math.sqrt(0.5)) / 2


def _integer_power(x: Array, y: Array) -> Array:
    """A negative exponent gives the truncated reciprocal: 0, unless the base is 1 or -1."""
    reciprocal = np.where(np.abs(x) == 1, np.power(x, y % 2), 0)
    return np.where(y < 0, reciprocal, np.power(x, np.maximum(y, 0)))


# Functions of x alone.
_UNARY: dict[str, Callable[[Array], Any]] = {
    "abs": np.abs,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "cos": np.cos,
    "cosh": np.cosh,
    "erf": lambda x: _each(math.erf, x),
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "gelu_erf": lambda x: x * _normal_cdf(x),
    # (1 + tanh(u)) / 2 is logistic(2u), which does not cancel.
    "gelu_tanh": lambda x: x * _logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "isinf": np.isinf,
    "isnan": np.isnan,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "logistic": _logistic,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "round": np.rint,
    "round_bf16": lambda x: round_to(x, BF16),
    "round_f16": lambda x: round_to(x, F16),
    "round_s8": lambda x: round_to(x, S8),
    "round_u8": lambda x: round_to(x, U8),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": np.sign,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "tan": np.tan,
    "tanh": np.tanh,
    "trunc": np.trunc,
}

# Functions of x, alpha and beta.
_WITH_PARAMETERS: dict[str, Callable[[Array, float, float], Array]] = {
    "clip": lambda x, a, b: np.clip(x, a, b),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "pow": lambda x, a, b: a * np.power(x, b),
    "relu": lambda x, a, b: np.where(x > 0, x, a * x) if a else np.maximum(x, 0),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "swish": lambda x, a, b: x * _logistic(a * x),
}

# Functions of x and the operands.
_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "power": np.power,
    "mod": np.mod,
    "fmod": np.fmod,
    "floor_div": np.floor_divide,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "fma": lambda x, factor, addend: x * factor + addend,
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "select": lambda x, other, condition: np.where(condition != 0, x, other),
    "take": lambda x, other: other,
}

# The steps that have another meaning for int64, or whose NumPy function would leave that type.
_INTEGER: dict[str, Callable[..., Any]] = {
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "power": _integer_power,
}
_INTEGER.update(dict.fromkeys(("floor", "ceil", "trunc", "round"), np.positive))


def apply(
    op: str, x: Array, *operands: Array, alpha: float = 0.0, beta: float = 0.0, table: bytes = b""
) -> Array:
    """One step, on values that are all float64, all int64 or all uint64."""
    x = np.asarray(x)
    is_integer = x.dtype in (S64, U64)
    if is_integer:
        alpha, beta = truncate(np.array([alpha, beta], np.float64), x.dtype)
    if op == "sum":
        result = x + alpha * (operands[0] - beta)
    elif op == "add_scaled":
        result = x + alpha * operands[0]
    elif op == "lookup":
        result = np.frombuffer(table, U8)[round_to(x, U8)]
    elif is_integer and op in _INTEGER:
        result = _INTEGER[op](x, *operands)
    elif op in _WITH_PARAMETERS:
        result = _WITH_PARAMETERS[op](x, alpha, beta)
    else:
        result = _BINARY[op](x, *operands) if operands else _UNARY[op](x)
    return np.asarray(result, x.dtype if is_integer else np.float64)


def store(
    epilogue: Epilogue, sums: Array, arrays: Mapping[str, Array], block: tuple[slice, ...]
) -> None:
    """Takes float64 or int64 sums for a block of "dst" through the epilogue, and writes them."""
    where: Any = (*block, ...)  # the ellipsis keeps an array of rank 0 an array
    is_integer = sums.dtype in (S64, U64) and epilogue.math_type not in FLOATS

    def operand(name: str) -> Array:
        if name.startswith("@"):
            return values[int(name[1:])]
        stored = _without_repeats(arrays[name][where])
        return truncate(stored, sums.dtype) if is_integer else widen(stored, epilogue.math_type)

    values = [np.asarray(sums, sums.dtype if is_integer else np.float64)]
    for step in epilogue.steps:
        operands = map(operand, step.operands)
        op, _, alpha, beta, table = step
        values.append(apply(op, values[-1], *operands, alpha=alpha, beta=beta, table=table))
    if epilogue.wraps and epilogue.dst_type not in FLOATS:
        arrays["dst"][where] = values[-1].astype(epilogue.dst_type)
    else:
        arrays["dst"][where] = round_to(values[-1], epilogue.dst_type)


def store_elements(
    epilogue: Epilogue, elements: Array, arrays: Mapping[str, Array], block: tuple[slice, ...]
) -> None:
    """As `store`, for elements of a source that are still in their own type."""
    if not epilogue.steps and elements.dtype == epilogue.dst_type:
        where: Any = (*block, ...)
        arrays["dst"][where] = elements
    elif epilogue.math_type in FLOATS:
        store(epilogue, widen(elements, epilogue.math_type), arrays, block)
    else:
        integer = U64 if epilogue.math_type == U64 else S64
        store(epilogue, truncate(elements, integer), arrays, block)


def _without_repeats(view: Array) -> Array:
    """A broadcast view, cut to one element along each axis that repeats."""
    return view[(*(slice(None if stride else 1) for stride in view.strides), ...)]
