"""Reads an operand of a product: any type and strides in, the type of the sum out."""

from typing import NamedTuple

from ...ir import _dsl as ir
from .._epilogue import Access
from .._plan import Tensors, strides_of

_ZERO_POINTS = {"src": "src_zero_point", "weights": "weight_zero_point"}


class Source(NamedTuple):
    """A tensor that is read in vectors along `lane_axis`."""

    access: Access
    lane_axis: int
    zero_point: str | None

    @classmethod
    def of(cls, name: str, tensors: Tensors, lane_axis: int) -> "Source":
        zero_point = _ZERO_POINTS.get(name)
        access = Access.of(name, tensors[name], lane_axis)
        return cls(access, lane_axis, zero_point if zero_point in tensors else None)

    @property
    def is_dense(self) -> bool:
        return self.access.strides[self.lane_axis] == 1

    def is_ready(self, wanted: ir.Scalar) -> bool:
        """Whether a microkernel can read it where it lies."""
        return self.is_dense and self.access.scalar is wanted

    def strides(self, k: ir.Builder) -> list[ir.Expr]:
        return self.access.bind(k)[1]

    def read(
        self,
        k: ir.Builder,
        at: ir.Expr,
        wanted: ir.Type,
        channel: ir.Value = 0,
        lanes_mask: ir.Expr = ir.TRUE,
        inside: ir.Expr = ir.TRUE,
    ) -> ir.Expr:
        """Real values: less the zero points from `channel` on, and 0 in the padding."""
        buffer, strides = self.access.bind(k)
        stored = ir.load(buffer, at, wanted.lanes, strides[self.lane_axis], inside & lanes_mask)
        value = ir.cast(stored, wanted.scalar)
        if self.zero_point is None:
            return value
        points, (step,) = (
            k.buffer(self.zero_point, ir.Scalar.S32),
            strides_of(k, self.zero_point, 1),
        )
        zero = k.mutable("zero", ir.Const(0, ir.Type(ir.Scalar.S32, wanted.lanes)))
        with k.when(inside & ir.equal(step, 0)):
            k.assign(zero, ir.load(points, 0))
        with k.otherwise():
            k.assign(zero, ir.load(points, channel, wanted.lanes, 1, inside & lanes_mask))
        return value - ir.cast(zero, wanted.scalar)


def lanes_below(first: ir.Value, lanes: int, end: ir.Expr, ragged: bool = True) -> ir.Expr:
    """The mask of a vector that starts at `first`. It is whole unless the axis is `ragged`."""
    return ir.ramp(ir.index(first), lanes) < end if ragged else ir.TRUE
