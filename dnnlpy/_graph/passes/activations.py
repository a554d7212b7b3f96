"""Recognises GELU, SiLU and hard swish that an exporter wrote out in pieces."""

import math

from ..._problems.types import F32, F64
from .. import ops
from ..graph import Graph, Value
from ..match import arguments, either_way, is_about, only_step, power_of, scaled, shifted
from ..rewrite import IsPrivate, rewrite


def recognise_activations(graph: Graph) -> Graph:
    """One step is cheaper than its pieces, and does not cancel for large negative values."""
    return rewrite(graph, _activation)


def _activation(value: Value, _: IsPrivate) -> Value | None:
    if value.dtype not in (F32, F64):  # in halves, the pieces round on the way
        return None
    factors, coefficient = _factors(value)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if (x.shape, x.dtype) != (value.shape, value.dtype):
            continue
        if coefficient == 1 and (found := arguments(gate, "logistic")):
            inner, alpha = (x, 1.0) if found[0] is x else scaled(found[0])
            if inner is x:
                return ops.step("swish", x, alpha=alpha)
        if coefficient == 0.5 and (op := _gelu_gated_by(gate, x)):
            return ops.step(op, x)
        if line := _hard_gate_of(gate, coefficient, x):
            return ops.step("hardswish", x, alpha=line[0], beta=line[1])
    return None


def _factors(value: Value) -> tuple[list[Value], float]:
    """The two array factors of a product, and the product of its constant factors."""
    value, coefficient = scaled(value)
    pair = arguments(value, "mul")
    if not pair:
        return [value], coefficient
    # Exporters put GELU's 0.5 on either factor. Any other number stays part of its factor.
    parts = [found if (found := scaled(part))[1] == 0.5 else (part, 1.0) for part in pair]
    return [part for part, _ in parts], coefficient * parts[0][1] * parts[1][1]


def _gelu_gated_by(gate: Value, x: Value) -> str | None:
    """The kind of GELU that `0.5 * x * gate` is, if it is one."""
    curve, shift = shifted(gate) or (gate, 0.0)
    if shift != 1:
        return None
    if found := arguments(curve, "erf"):
        return "gelu_erf" if _is_multiple(found[0], x, math.sqrt(0.5)) else None
    if found := arguments(curve, "tanh"):
        polynomial, factor = scaled(found[0])
        for linear, cubic in either_way(polynomial, "add"):
            weight = _cube_factor(cubic, x)
            constants = is_about(factor, math.sqrt(2 / math.pi), x) and is_about(
                weight, 0.044715, x
            )
            if constants and linear is x:
                return "gelu_tanh"
    return None


def _cube_factor(value: Value, x: Value) -> float | None:
    """`c` such that the value is `c * x ** 3`. It is applied last, or first: `c * x * x * x`."""
    cube, factor = scaled(value)
    if power_of(cube, 3) is x:
        return factor
    for _ in range(2):
        value = next((rest for rest, last in either_way(value, "mul") if last is x), x)
    base, factor = scaled(value)
    return factor if base is x and value is not x else None


def _hard_gate_of(gate: Value, coefficient: float, x: Value) -> tuple[float, float] | None:
    """`a` and `b` such that `coefficient * gate` is `clip(a * x + b, 0, 1)`."""
    clipped, factor = scaled(gate)
    factor *= coefficient
    if (step := only_step(clipped)) is None:
        return None
    if (found := arguments(clipped, "hardsigmoid")) and found[0] is x and factor == 1:
        return step.alpha, step.beta
    if (found := arguments(clipped, "clip")) and step.alpha == 0 and factor > 0:
        base, shift = shifted(found[0]) or (None, math.nan)
        if base is x and math.isfinite(shift) and is_about(step.beta * factor, 1, x):
            return factor, shift * factor
    return None


def _is_multiple(value: Value, x: Value, factor: float) -> bool:
    (base, found), (own_base, own) = scaled(value), scaled(x)
    return base is own_base and is_about(found / own, factor, x)
