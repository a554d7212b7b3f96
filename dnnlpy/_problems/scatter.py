"""A copy of an array with updates, at indices that are only known when the kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import arguments, types
from .epilogue import Epilogue, Step, map_epilogue
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor
from .types import BOOL, FLOATS, S32, S64

REDUCTIONS = ("none", "add", "mul", "max", "min")


@dataclass(frozen=True)
class ScatterProblem(Problem):
    """ "dst" is a copy of "src", into which "updates" go one after another along their `axis`.

    "indices" has the shape of "updates", and then an axis of `depth` elements. These replace an
    update's coordinate along `axis`, and so address `depth` axes of "dst". Its other coordinates
    stay. The old element goes through `combine`, whose operand is the update. With no `combine`,
    the update replaces it.

    An index below 0 counts from the end. An update whose index is out of range is left out, and
    stores 1 to the int32 array "fault".
    """

    axis: int
    depth: int
    combine: Epilogue | None


@dataclass(frozen=True)
class Scatter:
    axis: int
    reduction: str = "none"
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        views = {name: inputs[name] for name in ("src", "indices", "updates", "fault")}
        src, indices, updates, fault = views.values()
        types.require("indices", indices.dtype, (S32, S64))
        types.require("updates", updates.dtype, (src.dtype,))
        types.require("fault", fault.dtype, (S32,))
        require_shape("fault", fault.shape, (1,))
        axis = arguments.integer("axis", self.axis, 0, len(updates.shape) - 1)
        depth = len(src.shape) - len(updates.shape) + 1
        require_shape("indices", indices.shape, (*updates.shape, depth))
        room = src.shape[:axis] + src.shape[axis + depth :]
        used = updates.shape[:axis] + updates.shape[axis + 1 :]
        if any(extent > limit for extent, limit in zip(used, room, strict=True)):
            raise ValueError(
                f"updates has shape {updates.shape} and x {src.shape}; updates may be longer only "
                f"along axis {axis}"
            )
        problem = ScatterProblem(axis, depth, self._combine(views))
        return Description(problem, views, {"dst": Spec(src.shape, src.dtype)})

    def _combine(self, views: Mapping[str, Tensor]) -> Epilogue | None:
        op, dtype = arguments.choice("reduction", self.reduction, REDUCTIONS), views["src"].dtype
        if op == "none":
            return None
        if dtype == BOOL:
            op = "max" if op in ("add", "max") else "min"
        wraps = dtype not in (*FLOATS, BOOL)
        return map_epilogue(views, (Step(op, ("updates",)),), dtype, dtype, wraps)
