"""New rows for a cache, at a place that each sequence of the batch gives when the kernel runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import types
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor
from .types import S32

AXIS = 2  # of the rows


@dataclass(frozen=True)
class Append(Problem):
    """ "src", "rows" and "dst" are (batch, heads, any, width), and "starts" is (batch,).

    "dst" is a copy of "src", in which "rows" replace those from number `start` on, and zeros those
    from there up to `end`. It has at least `end` rows. A start is clipped so that its rows fit, and
    leave no gap. A kernel finds the copy already made, and writes nothing once "fault" is set. So a
    cache that is appended to in place outlasts a call that fails.
    """

    end: int
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "past"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        views = {name: inputs[name] for name in ("src", "rows", "starts", "fault")}
        src, rows, starts, _ = views.values()
        batch, heads, count, width = rows.shape
        if len(src.shape) != 4:
            raise ValueError(f"the past has shape {src.shape}; it must have four axes")
        require_shape("the past", src.shape, (batch, heads, src.shape[AXIS], width))
        require_shape("starts", starts.shape, (batch,))
        types.require("the past", src.dtype, (rows.dtype,))
        types.require("starts", starts.dtype, (S32,))
        if self.end < count:
            raise ValueError(f"{count} new rows do not fit a length of {self.end}")
        shape = (batch, heads, max(self.end, src.shape[AXIS]), width)
        return Description(self, views, {"dst": Spec(shape, src.dtype)})
