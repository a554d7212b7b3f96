"""Recognises a softmax, or its logarithm, that an exporter wrote out in pieces."""

from ..._problems.types import FLOATS
from .. import ops
from ..graph import Graph, Value
from ..match import arguments, reduced_axes
from ..rewrite import IsPrivate, rewrite


def recognise_softmax(graph: Graph) -> Graph:
    """The pattern must subtract the maximum. Otherwise it overflows where a softmax does not."""
    return rewrite(graph, _softmax)


def _softmax(value: Value, _: IsPrivate) -> Value | None:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    if value.dtype not in FLOATS:
        return None
    if quotient := arguments(value, "div"):
        numerator, total = quotient
        shifted = next(iter(arguments(numerator, "exp")), None)
    elif (difference := arguments(value, "sub")) and (found := arguments(difference[1], "log")):
        shifted, total = difference[0], found[0]
    else:
        return None
    axes = reduced_axes(total, "sum")
    if shifted is None or len(axes) != 1 or arguments(total["src"], "exp") != (shifted,):
        return None
    x, largest = arguments(shifted, "sub") or (shifted, shifted)
    if reduced_axes(largest, "max") != axes or largest["src"] is not x:
        return None
    if (x.shape, x.dtype) != (value.shape, value.dtype) or total["src"].shape != value.shape:
        return None
    return ops.softmax(x, axes[0], log=not quotient)
