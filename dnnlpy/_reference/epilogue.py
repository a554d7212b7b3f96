"""Post-ops, and the way from a block of sums into the result."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._problems.epilogue import Epilogue
from .rounding import Array, round_to, widen


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _normal_cdf(x: Array) -> Array:
    scaled = (x * -math.sqrt(0.5)).ravel().tolist()
    return np.fromiter(map(math.erfc, scaled), np.float64, x.size).reshape(x.shape) / 2


# Functions of x, alpha and beta.
_ELTWISE: dict[str, Callable[[Array, float, float], Array]] = {
    "abs": lambda x, a, b: np.abs(x),
    "clip": lambda x, a, b: np.clip(x, a, b),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "exp": lambda x, a, b: np.exp(x),
    "gelu_erf": lambda x, a, b: x * _normal_cdf(x),
    # (1 + tanh(u)) / 2 is logistic(2u), which does not cancel.
    "gelu_tanh": lambda x, a, b: x * _logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(a * x + b, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "log": lambda x, a, b: np.log(x),
    "logistic": lambda x, a, b: _logistic(x),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "pow": lambda x, a, b: a * np.power(x, b),
    "relu": lambda x, a, b: np.where(x > 0, x, a * x) if a else np.maximum(x, 0),
    "round": lambda x, a, b: np.rint(x),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _logistic(a * x),
    "tanh": lambda x, a, b: np.tanh(x),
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
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "select": lambda x, other, condition: np.where(condition != 0, x, other),
}


def apply(op: str, x: Array, *operands: Array, alpha: float = 0.0, beta: float = 0.0) -> Array:
    """One post-op, on float64 values."""
    if op == "sum":
        return x + alpha * (operands[0] - beta)
    if operands:
        return np.asarray(_BINARY[op](x, *operands), np.float64)
    return _ELTWISE[op](x, alpha, beta)


def store(
    epilogue: Epilogue, sums: Array, arrays: Mapping[str, Array], block: tuple[slice, ...]
) -> None:
    """Takes the sums for a block of "dst" through the epilogue, and writes them there."""
    for step in epilogue.steps:
        operands = [widen(_once(arrays[name][block]), epilogue.math_type) for name in step.operands]
        sums = apply(step.op, sums, *operands, alpha=step.alpha, beta=step.beta)
    arrays["dst"][block] = round_to(sums, epilogue.dst_type)


def _once(view: Array) -> Array:
    """A broadcast view without its repetitions."""
    return view[tuple(slice(None if stride else 1) for stride in view.strides)]
