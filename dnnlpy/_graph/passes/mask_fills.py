"""Finds the values that may hold a mask's fill, a huge number such as the lowest float32.

That number rounds to -inf in bfloat16. A later product with 0, or a difference of two fills, would
then give NaN where float32 gives a number.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _sizes as sizes
from ..._problems import conv
from ..._problems.attention import Attention
from ..._problems.gather import Gather
from ..._problems.gemm import Brgemm, Matmul
from ..._problems.norm import GroupNorm, LayerNorm, Softmax
from ..._problems.types import BF16, F32, F64
from .. import ops
from ..evaluate import data_of
from ..graph import Graph, Node, Value
from ..match import steps_of
from ..tables import listed

_HUGE = 2.0**100  # well below the limit of bfloat16, since fills are also added up and scaled
# These inputs do not pass a fill on: they are multiplied and summed, normalised, or only indices.
# Any other input of any operation may.
_ABSORBED: dict[type, tuple[str, ...]] = {
    conv.Forward: ("src", "weights"),
    conv.BackwardData: ("src", "weights"),
    conv.BackwardWeights: ("src", "grad"),
    Matmul: ("src", "weights"),
    Brgemm: ("src", "weights", "src_offsets", "weights_offsets"),
    Attention: ("src", "keys", "values", "mask"),
    Softmax: ("src",),
    LayerNorm: ("src",),
    GroupNorm: ("src",),
    Gather: ("indices", "fault"),
}


def holders_of_fills(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The graph's inputs, its huge constants, and every result that one of those can reach."""
    found = set(graph.inputs)
    for node in nodes:
        carried = list(_carried_inputs(node))
        found.update(value for value in carried if _is_huge_constant(value))
        numbers = [number for step in steps_of(node) for number in (step.alpha, step.beta)]
        if not found.isdisjoint(carried) or _has_huge(np.array(numbers)):
            found.update(map(node.result, node.results))
    return found


def _carried_inputs(node: Node) -> Iterator[Value]:
    operation = node.operation
    is_log_softmax = isinstance(operation, Softmax) and operation.log  # it only shifts its source
    absorbed = () if is_log_softmax else _ABSORBED.get(type(operation), ())
    return (value for name, value in node.inputs.items() if name not in absorbed)


def _is_huge_constant(value: Value) -> bool:
    if value.table and value.table.function is listed:
        return _has_huge(np.array(sizes.example(value.table.arguments), F64))
    is_candidate = value.is_constant and value.dtype in (F32, F64, BF16)
    return is_candidate and _has_huge(data_of(ops.unexpanded(value)))


def _has_huge(numbers: NDArray[Any]) -> bool:
    """Infinities do not count, since bfloat16 holds them."""
    if not numbers.size or (numbers.min() > -_HUGE and numbers.max() < _HUGE):
        return False  # this spares an embedding table the copies below
    return bool(np.any((np.abs(numbers) >= _HUGE) & np.isfinite(numbers)))
