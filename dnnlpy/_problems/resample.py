"""A few weighted taps along each of some axes: resizing, padding and gathers with fixed indices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import types
from .elementwise import map_operands, stored_type
from .epilogue import Chain, Epilogue, map_epilogue
from .problem import Description, Problem
from .result import Result, require_shape
from .tensor import Tensor
from .types import F32, F64, FLOATS, S32, S64, DType


@dataclass(frozen=True)
class ResampleProblem(Problem):
    """Along each of `axes`, result i is the sum over t of weights[i, t] * src[indices[i, t]].

    The tables of axis a are the int32 "indices{a}" and the float "weights{a}", both of shape
    (results, taps). Indices lie inside the axis; the kernels do not check them. A tap whose weight
    is 0 counts for nothing, even on a NaN. An axis without weights has one tap, which is copied.
    If no axis has weights, `sum_type` is the source's own type.

    Where the scalar "fill" is given, a result whose first index on any axis is -1 takes that
    value. Its weights on that axis must all be 0.
    """

    axes: tuple[int, ...]
    sum_type: DType
    epilogue: Epilogue


@dataclass(frozen=True)
class Resample:
    result: Result
    post_ops: Chain
    axes: tuple[int, ...]
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        if len(set(self.axes).intersection(range(len(src.shape)))) != len(self.axes):
            raise ValueError(f"axes {self.axes} must be different axes of x, of shape {src.shape}")
        views = {"src": src}
        extents = list(src.shape)
        for axis in self.axes:
            views |= _tables(inputs, axis)
            extents[axis] = views[f"indices{axis}"].shape[0]
            if extents[axis] and not src.shape[axis] and "fill" not in inputs:
                raise ValueError(f"x has shape {src.shape}; axis {axis} has nothing to resample")
        if "fill" in inputs:
            if inputs["fill"].size != 1:
                raise ValueError(f"fill has shape {inputs['fill'].shape}; it must hold one value")
            views["fill"] = Tensor((), (), inputs["fill"].dtype)
        shape = tuple(extents)
        dtype = stored_type(self.result, inputs, src.dtype)
        summed = src.dtype
        if any(f"weights{axis}" in views for axis in self.axes):
            summed = F64 if src.dtype in (F64, S32, S64) else F32
        epilogue = map_epilogue(inputs, self.post_ops, summed, dtype)
        views |= map_operands(epilogue, inputs, shape)
        results = {"dst": self.result.spec(shape, dtype, src)}
        return Description(ResampleProblem(self.axes, summed, epilogue), views, results)


def _tables(inputs: Mapping[str, Tensor], axis: int) -> dict[str, Tensor]:
    indices, weights = f"indices{axis}", f"weights{axis}"
    shape = inputs[indices].shape
    types.require(indices, inputs[indices].dtype, (S32,))
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"{indices} has shape {shape}; it must have a row of taps for each result")
    if weights not in inputs:
        require_shape(indices, shape, (shape[0], 1))
        return {indices: inputs[indices]}
    require_shape(weights, inputs[weights].shape, shape)
    types.require(weights, inputs[weights].dtype, FLOATS)
    return {indices: inputs[indices], weights: inputs[weights]}
