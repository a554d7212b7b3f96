"""Images read at coordinates that are only known when the kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from . import types
from .errors import UnsupportedError
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor, broadcast_shape
from .types import F32, F64, FLOATS, S64, DType

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection", "margin"]
Units = Literal["pixels", "centres", "edges"]

MAX_AXES = 8  # the work of one sample is exponential in them
MAX_DENSE_SAMPLES = 2**10  # along one axis of a bin, where they are under half a pixel apart
CUBIC_A = -0.75


@dataclass(frozen=True)
class Sample(Problem):
    """It is its own problem. "src" is (images, channels, *extents), and "dst" (batch, channels,
    rows, columns).

    The arrays of points broadcast to (batch, groups, rows, columns), where each group is an equal
    part of the channels. "coordinates{a}" are the places along spatial axis a. In the `units`
    "centres" and "edges", -1 and 1 are those of the outermost pixels. The optional "scales"
    multiply the results. The optional "images" names the image for each place in the batch, and is
    clamped.

    The `padding` "margin" is "border" up to one pixel outside, and gives 0 beyond. A coordinate
    that is NaN counts as -inf, and the reflection of an infinity is pixel 0. "nearest" rounds ties
    to even, before it pads.

    With `pooling`, each point is the start of a bin of "spans{a}" pixels. That is cut into
    "counts{a}" equal parts, whose middles are sampled. "mean" averages the samples, and "max" takes
    the largest of their weighted taps. A bin with no samples gives 0. The padding must be "margin".
    """

    mode: Mode
    padding: Padding
    units: Units = "pixels"
    pooling: Literal["mean", "max"] | None = None
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "x"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src = inputs["src"]
        rank = len(src.shape) - 2
        if rank > MAX_AXES:
            raise UnsupportedError(f"sampling over {rank} spatial axes")
        kinds = ("coordinates", "spans", "counts") if self.pooling else ("coordinates",)
        names = [f"{kind}{axis}" for kind in kinds for axis in range(rank)]
        names += ["scales"] * ("scales" in inputs)
        for name in ("src", *names):
            types.require(name, inputs[name].dtype, FLOATS)
        batch, groups, rows, columns = points = broadcast_shape(*(inputs[n].shape for n in names))
        views = {"src": src} | {name: inputs[name].broadcast(points, name) for name in names}
        if "images" in inputs:
            types.require("images", inputs["images"].dtype, (S64,))
            require_shape("images", inputs["images"].shape, (batch,))
            views["images"] = inputs["images"]
        if (
            ("images" not in inputs and batch != src.shape[0])
            or not groups
            or src.shape[1] % groups
        ):
            raise ValueError(f"points of shape {points} do not fit x, of shape {src.shape}")
        if not src.size and batch * src.shape[1] * rows * columns:
            raise ValueError(f"x has shape {src.shape}, and so nothing to sample")
        result = Spec((batch, src.shape[1], rows, columns), src.dtype)
        return Description(self, views, {"dst": result})


def math_type(dtype: DType) -> DType:
    """The type in which coordinates, or sums of elements, of that type are computed."""
    return F64 if dtype == F64 else F32
