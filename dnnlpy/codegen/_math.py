"""Elementary functions of scalars or vectors: those of `kernels/math.cl` for float32, and OpenCL's
own for float64."""

import math

from ..ir import _dsl as ir


def library_call(name: str, x: ir.Expr, *others: ir.Expr) -> ir.Expr:
    """A function of `kernels/math.cl`. The emitter defines it for the type of `x`."""
    lanes = x.type.lanes
    return ir.call(f"dn_math_{name}{lanes if lanes > 1 else ''}", x, *others)


def _function(name: str, built_in: str, x: ir.Expr) -> ir.Expr:
    return library_call(name, x) if x.type.scalar is ir.Scalar.F32 else ir.call(built_in, x)


def larger(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """It gives `b` if either is NaN, so a running maximum in `b` passes over a NaN in `a`."""
    return ir.select(a > b, a, b)


def exp(x: ir.Expr) -> ir.Expr:
    return _function("exp", "exp", x)


def quick_exp(x: ir.Expr, addend: float = -0.0) -> ir.Expr:
    """`exp(x) + addend`. In float32 it may give 0 for a subnormal, and overflows from 88.68 on."""
    if x.type.scalar is ir.Scalar.F32:
        return library_call("quick_exp", x, ir.Const(addend, x.type))
    return ir.call("exp", x) + addend


def log(x: ir.Expr) -> ir.Expr:
    return _function("log", "log", x)


def log2(x: ir.Expr) -> ir.Expr:
    return _function("binary_log", "log2", x)


def log10(x: ir.Expr) -> ir.Expr:
    return _function("decimal_log", "log10", x)


def tanh(x: ir.Expr) -> ir.Expr:
    return _function("tanh", "tanh", x)


def erf(x: ir.Expr) -> ir.Expr:
    return _function("erf", "erf", x)


def gelu(x: ir.Expr) -> ir.Expr:
    """`x (1 + erf(x / sqrt(2))) / 2`, without that formula's cancellation far below 0."""
    if x.type.scalar is ir.Scalar.F32:
        return library_call("gelu", x)
    return x * (0.5 * ir.call("erfc", x * -math.sqrt(0.5)))
