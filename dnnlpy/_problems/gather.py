"""Elements picked along an axis, by indices that are only known when the kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import arguments, types
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor
from .types import S32, S64


@dataclass(frozen=True)
class GatherProblem(Problem):
    """`numpy.take` of "src" at "indices", or with `elements` ONNX's GatherElements.

    With `negative`, an index below 0 counts from the end. An index out of range reads nothing,
    gives 0, and stores 1 to the int32 array "fault". Nothing here ever clears "fault".
    """

    axis: int
    elements: bool
    negative: bool


@dataclass(frozen=True)
class Gather:
    axis: int
    elements: bool
    negative: bool = True
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src, indices, fault = (inputs[name] for name in ("src", "indices", "fault"))
        types.require("indices", indices.dtype, (S32, S64))
        types.require("fault", fault.dtype, (S32,))
        require_shape("fault", fault.shape, (1,))
        rank = len(src.shape)
        if not rank:
            raise ValueError("x is a scalar, which has no axis to gather along")
        axis = arguments.integer("axis", self.axis, -rank, rank - 1) % rank
        if self.elements:
            shape = indices.shape
            others = (a for a in range(rank) if a != axis)
            if len(shape) != rank or any(shape[a] > src.shape[a] for a in others):
                raise ValueError(
                    f"indices has shape {shape} and x {src.shape}; they must have one rank, and "
                    f"indices may be longer only along axis {axis}"
                )
        else:
            shape = (*src.shape[:axis], *indices.shape, *src.shape[axis + 1 :])
        problem = GatherProblem(axis, self.elements, self.negative)
        views = {"src": src, "indices": indices, "fault": fault}
        return Description(problem, views, {"dst": Spec(shape, src.dtype)})
