"""The activations of recurrent cells, in IR."""

from collections.abc import Callable, Sequence

from ..ir import _dsl as ir
from ._formulas import evaluate

# tanh(x) is x P(x^2) / Q(x^2), fitted for the least relative error up to 8. Highest power first.
_NUMERATOR = (1.5292443e-08, 2.1939111e-05, 0.0035743127, 0.13446794, 1.0)
_DENOMINATOR = (8.547687e-07, 0.00034157175, 0.0261748, 0.46780124, 1.0)
_SATURATED = 8.018825  # the least float32 at which that quotient comes to 1
_FORMULAS = {
    "affine": "linear",
    "elu": "elu",
    "hardsigmoid": "hardsigmoid",
    "leakyrelu": "leaky_relu",
    "relu": "relu",
}


def activated(k: ir.Builder, name: str, x: ir.Expr, parameter: Callable[[str], ir.Expr]) -> ir.Expr:
    """`parameter` gives "alpha" or "beta"."""
    match name:
        case "sigmoid" if x.type.scalar is ir.Scalar.F32:
            return ir.fma(_tanh(k, x * 0.5), 0.5, 0.5)
        case "sigmoid":
            return evaluate("logistic", x, (), parameter)
        case "tanh":
            return _tanh(k, x)
        case "scaledtanh":
            return parameter("alpha") * _tanh(k, parameter("beta") * x)
        case "softplus":
            return evaluate("soft_relu", x, (), lambda _: ir.Const(1, x.type))
        case "softsign":
            return x / (1 + ir.call("fabs", x))
        case "thresholdedrelu":
            return ir.select(x < parameter("alpha"), 0, x)
    return evaluate(_FORMULAS[name], x, (), parameter)


def clipped(k: ir.Builder, x: ir.Expr, bound: ir.Value) -> ir.Expr:
    """To between -bound and bound. A NaN passes."""
    x = k.let("x", x)
    raised = k.let("raised", ir.select(x < -bound, -bound, x))
    return k.let("clipped", ir.select(raised > bound, bound, raised))


def _tanh(k: ir.Builder, x: ir.Expr) -> ir.Expr:
    """In float32, right to 4e-7 in half the instructions of the tanh in `kernels/math.cl`.

    Small layers spend half their time here. A sigmoid from it is right only to 2e-7 absolute,
    which is all that a gate needs.
    """
    if x.type.scalar is not ir.Scalar.F32:
        return ir.call("tanh", x)
    x = clipped(k, x, _SATURATED)
    square = k.let("square", x * x)
    return x * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)


def _polynomial(coefficients: Sequence[float], x: ir.Expr) -> ir.Expr:
    total: ir.Expr = ir.Const(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        total = ir.fma(total, x, coefficient)
    return total
