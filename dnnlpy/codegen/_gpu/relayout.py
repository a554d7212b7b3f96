"""dpas's interior loop reads the neighbours in a sum as words, so they must lie side by side.

A source in any other layout is first copied into scratch memory.
"""

from collections.abc import Callable
from dataclasses import replace

from ... import _sizes as sizes
from ..._problems.elementwise import MapProblem
from ..._problems.epilogue import Epilogue
from ..._problems.tensor import Spec, dense
from .._plan import Place, Plan, Tensors
from .._schedule import ONCE
from .._target import Target
from .elements import plan_map
from .tiling import has_much_tail

_COPY = "dense_src"
_LARGEST_COPY = 2**30  # in bytes


def with_dense_terms(
    plan: Callable[[Tensors], Plan], tensors: Tensors, axis: int, inner: int, target: Target
) -> Plan:
    """Plans a product whose terms have `inner` elements along that axis of "src", 1 or -1."""
    src = tensors["src"]
    instruction = target.special_instruction(src.dtype, tensors["weights"].dtype)
    uses_dpas = instruction and instruction.is_collective and "weight_zero_point" not in tensors
    size = src.size * src.dtype.itemsize
    if not uses_dpas or src.strides[axis] == 1 or has_much_tail(src.dtype, sizes.typical(inner)):
        return plan(tensors)
    if not 0 < size <= min(_LARGEST_COPY, target.max_allocation):
        return plan(tensors)
    copy = dense(Spec(src.shape, src.dtype, "channels_last" if axis == 1 else "plain"))
    copying = MapProblem(Epilogue((), src.dtype, src.dtype))
    made = plan({**tensors, "src": copy})
    launches = []
    for launch in plan_map(copying, {"src": src, "dst": copy}, target, ONCE).launches:
        to = Place(_COPY, launch.places.get("dst", Place("dst")).offset)
        launches.append(replace(launch, places={**launch.places, "dst": to}))
    launches += (replace(launch, places={"src": Place(_COPY)}) for launch in made.launches)
    return replace(made, launches=tuple(launches), scratch={**made.scratch, _COPY: size})
