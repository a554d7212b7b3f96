"""Post-ops: operations on each value `x` of a result, fused into the kernel that stores it.

Their arrays broadcast against the result as in NumPy, and are held by reference.
NaN goes through all of them but the comparisons.
"""

import dataclasses as _dataclasses
import typing as _typing

from ._problems import arguments as _arguments

_Array = _typing.Any


@_dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PostOp:
    """What the constructors of this module return."""

    _name: str
    _alpha: float = 0.0
    _beta: float = 0.0
    _arrays: tuple[_Array, ...] = ()

    def __repr__(self) -> str:
        return f"<post-op {self._name}>"

    @property
    def _key_parts(self) -> tuple[_typing.Any, ...]:
        return self._name, self._alpha, self._beta, self._arrays

    def __reduce__(self) -> tuple[_typing.Any, ...]:
        return PostOp, (self._name, self._alpha, self._beta, self._arrays)


def _eltwise(name: str, **parameters: float) -> PostOp:
    values = [_arguments.real(f"{name}'s {key}", value) for key, value in parameters.items()]
    alpha, beta = (*values, 0.0, 0.0)[:2]
    return PostOp(name, alpha, beta)


def abs() -> PostOp:
    """`|x|`"""
    return PostOp("abs")


def clip(lo: float, hi: float) -> PostOp:
    """`x`, held between `lo` and `hi`."""
    post_op = _eltwise("clip", lo=lo, hi=hi)
    if lo > hi:
        raise ValueError(f"clip's lo={lo} must not exceed hi={hi}")
    return post_op


def clip_v2(lo: float, hi: float) -> PostOp:
    """`clip`. In oneDNN the two differ only in their gradients."""
    return clip(lo, hi)


def elu(alpha: float = 1.0) -> PostOp:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _eltwise("elu", alpha=alpha)


def exp() -> PostOp:
    """`exp(x)`"""
    return PostOp("exp")


def gelu_erf() -> PostOp:
    """`x / 2 * (1 + erf(x / sqrt(2)))`"""
    return PostOp("gelu_erf")


def gelu_tanh() -> PostOp:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`"""
    return PostOp("gelu_tanh")


def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> PostOp:
    """`alpha * x + beta`, held between 0 and 1."""
    return _eltwise("hardsigmoid", alpha=alpha, beta=beta)


def hardswish(alpha: float = 1 / 6, beta: float = 0.5) -> PostOp:
    """`x * hardsigmoid(x)`"""
    return _eltwise("hardswish", alpha=alpha, beta=beta)


def linear(a: float, b: float = 0.0) -> PostOp:
    """`a * x + b`"""
    return _eltwise("linear", a=a, b=b)


def log() -> PostOp:
    """The natural logarithm."""
    return PostOp("log")


def logistic() -> PostOp:
    """`1 / (1 + exp(-x))`"""
    return PostOp("logistic")


def mish() -> PostOp:
    """`x * tanh(log(1 + exp(x)))`"""
    return PostOp("mish")


def pow(alpha: float, beta: float) -> PostOp:
    """`alpha * x**beta`"""
    return _eltwise("pow", alpha=alpha, beta=beta)


def relu(alpha: float = 0.0) -> PostOp:
    """`x` where it is positive, else `alpha * x`; with `alpha=0`, else 0."""
    return _eltwise("relu", alpha=alpha)


def round() -> PostOp:
    """The nearest integer; halves go to the even one."""
    return PostOp("round")


def soft_relu(alpha: float = 1.0) -> PostOp:
    """`log(1 + exp(alpha * x)) / alpha`"""
    return _eltwise("soft_relu", alpha=alpha)


def sqrt() -> PostOp:
    """The square root."""
    return PostOp("sqrt")


def square() -> PostOp:
    """`x * x`"""
    return PostOp("square")


def swish(alpha: float = 1.0) -> PostOp:
    """`x * logistic(alpha * x)`"""
    return _eltwise("swish", alpha=alpha)


def tanh() -> PostOp:
    """The hyperbolic tangent."""
    return PostOp("tanh")


def _binary(name: str, meaning: str) -> _typing.Callable[[_Array], PostOp]:
    def constructor(array: _Array) -> PostOp:
        return PostOp(name, _arrays=(array,))

    constructor.__name__ = constructor.__qualname__ = name
    constructor.__doc__ = meaning
    return constructor


add = _binary("add", "`x + array`")
sub = _binary("sub", "`x - array`")
mul = _binary("mul", "`x * array`")
div = _binary("div", "`x / array`")
max = _binary("max", "The larger of `x` and `array`.")
min = _binary("min", "The smaller of `x` and `array`.")
eq = _binary("eq", "1 where `x == array`, else 0.")
ne = _binary("ne", "1 where `x != array`, else 0.")
ge = _binary("ge", "1 where `x >= array`, else 0.")
gt = _binary("gt", "1 where `x > array`, else 0.")
le = _binary("le", "1 where `x <= array`, else 0.")
lt = _binary("lt", "1 where `x < array`, else 0.")
prelu = _binary("prelu", "`x` where it is positive, else `array * x`. A 1D array is per channel.")


def select(array: _Array, condition: _Array) -> PostOp:
    """`x` where `condition` is not 0, else `array`."""
    return PostOp("select", _arrays=(array, condition))


def sum(scale: float = 1.0, zero_point: float = 0) -> PostOp:
    """`x + scale * (out - zero_point)`, with the value that `out` held before the call."""
    return _eltwise("sum", scale=scale, zero_point=zero_point)
