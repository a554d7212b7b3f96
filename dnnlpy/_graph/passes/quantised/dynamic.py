"""Scales a layer's sums in its epilogue, where the source's scale is known only at run time."""

from ...._problems.types import F32
from ... import ops
from ...graph import Graph, Value
from ...match import either_way
from ...rewrite import IsPrivate, rewrite
from .layers import is_byte_layer


def spread_dynamic_scales(graph: Graph) -> Graph:
    """In `sums * (source_scale * weight_scales)`, the inner product gets the shape of the sums.

    It then fuses with them, and takes no launch of its own. No bit of a result changes.
    """
    return rewrite(graph, _spread)


def _spread(value: Value, _: IsPrivate) -> Value | None:
    for sums, scales in either_way(value, "mul"):
        if not is_byte_layer(sums) or (sums.shape, sums.dtype) != (value.shape, F32):
            continue
        for fixed, dynamic in either_way(scales, "mul"):
            if fixed.is_constant and fixed.dtype == F32 and not dynamic.rank:
                spread = ops.step("mul", ops.expand(fixed, sums.shape), dynamic)
                return ops.step("mul", sums, spread)
    return None
