"""Reads an operand of a product: any type and strides in, the type of the sum out."""

from collections.abc import Sequence
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._borders import locate
from ..._epilogue import Access
from ..._instructions import Instruction
from ..._plan import Tensors, strides_of

_ZERO_POINTS = {"src": "src_zero_point", "weights": "weight_zero_point"}


class Source(NamedTuple):
    """A tensor that is read in vectors along `lane_axis`."""

    access: Access
    lane_axis: int
    zero_point: str | None  # the array of zero points to subtract from it
    zero_byte: str | None = None  # the array that holds the byte to pad it with
    padding_mode: str = "zeros"

    @classmethod
    def of(cls, name: str, tensors: Tensors, lane_axis: int) -> "Source":
        zero_point = _ZERO_POINTS.get(name)
        access = Access.of(name, tensors[name], lane_axis)
        return cls(access, lane_axis, zero_point if zero_point in tensors else None)

    @classmethod
    def of_rows(cls, tensors: Tensors, lane_axis: int, instruction: Instruction) -> "Source":
        """The source as A. Under compensation it keeps its zero point, and is padded with it."""
        source = cls.of("src", tensors, lane_axis)
        if not (instruction.needs_compensation and source.zero_point):
            return source
        return source._replace(zero_point=None, zero_byte=zero_byte(tensors))

    @property
    def is_dense(self) -> bool:
        return self.access.strides[self.lane_axis] == 1

    @property
    def is_extended(self) -> bool:
        """Whether its padding repeats its own elements."""
        return self.padding_mode != "zeros"

    def locate(
        self, k: ir.Builder, place: list[ir.Expr], extents: Sequence[ir.Expr]
    ) -> tuple[list[ir.Expr], ir.Expr]:
        return locate(k, place, extents, self.padding_mode)

    def is_ready(self, wanted: ir.Scalar) -> bool:
        """Whether a microkernel can read it where it lies."""
        return self.is_dense and self.access.scalar is wanted

    def strides(self, k: ir.Builder) -> list[ir.Expr]:
        return self.access.bind(k)[1]

    def is_compensated(self, instruction: Instruction) -> bool:
        """Whether that instruction reads it with a zero point, which the sums must make up for."""
        is_shifted = self.zero_byte is not None or self.access.scalar is ir.Scalar.S8
        return instruction.needs_compensation and is_shifted

    def staged_zero(self, k: ir.Builder) -> ir.Expr:
        """The unsigned byte that stands for a real 0."""
        return _unsigned(self._stored_zero(k))

    def _stored_zero(self, k: ir.Builder) -> ir.Expr:
        if self.zero_byte is None:
            return ir.Const(0, ir.Type(self.access.scalar))
        return ir.load(k.buffer(self.zero_byte, self.access.scalar), 0)

    def load(
        self, k: ir.Builder, at: ir.Expr, lanes: int, stride: ir.Expr, mask: ir.Expr
    ) -> ir.Expr:
        """Stored elements along any axis. A stride that turns out to be 1 takes one instruction."""
        buffer = self.access.bind(k)[0]
        stored = k.mutable("stored", ir.Const(0, ir.Type(buffer.scalar, lanes)))
        with k.when(ir.equal(stride, 1)):
            k.assign(stored, ir.load(buffer, at, lanes, 1, mask))
        with k.otherwise():
            k.assign(stored, ir.load(buffer, at, lanes, stride, mask))
        return stored

    def read(
        self,
        k: ir.Builder,
        at: ir.Expr,
        wanted: ir.Type,
        channel: ir.Value = 0,
        lanes_mask: ir.Expr = ir.TRUE,
        inside: ir.Expr = ir.TRUE,
    ) -> ir.Expr:
        """Reads values and subtracts the zero points from `channel` on. Padding gives 0."""
        buffer, strides = self.access.bind(k)
        stored = ir.load(buffer, at, wanted.lanes, strides[self.lane_axis], inside & lanes_mask)
        return self.real(k, stored, wanted, channel, lanes_mask, inside)

    def real(
        self,
        k: ir.Builder,
        stored: ir.Expr,
        wanted: ir.Type,
        channel: ir.Value,
        lanes_mask: ir.Expr,
        inside: ir.Expr,
    ) -> ir.Expr:
        """As `read`, for elements that are already loaded. They must be 0 unless `inside`."""
        if wanted.scalar is ir.Scalar.U8:  # the compensation takes `staged_zero` off the sums
            return _unsigned(
                ir.select(inside, stored, self._stored_zero(k)) if self.zero_byte else stored
            )
        value = ir.cast(stored, wanted.scalar)
        if self.zero_point is None:
            return value
        points = k.buffer(self.zero_point, ir.Scalar.S32)
        (step,) = strides_of(k, self.zero_point, 1)
        zero = k.mutable("zero", ir.Const(0, ir.Type(ir.Scalar.S32, wanted.lanes)))
        with k.when(inside & ir.equal(step, 0)):
            k.assign(zero, ir.load(points, 0))
        with k.otherwise():
            k.assign(zero, ir.load(points, channel, wanted.lanes, 1, inside & lanes_mask))
        return value - ir.cast(zero, wanted.scalar)


def zero_byte(tensors: Tensors) -> str:
    return f"src_zero_{tensors['src'].dtype}"


def _unsigned(value: ir.Expr) -> ir.Expr:
    if value.type.scalar is ir.Scalar.U8:
        return value
    return ir.cast(ir.cast(value, ir.Scalar.S16) + 128, ir.Scalar.U8)


def lanes_below(first: ir.Value, lanes: int, end: ir.Expr, ragged: bool = True) -> ir.Expr:
    """The mask of a vector that starts at `first`. It is whole unless the axis is `ragged`."""
    return ir.ramp(ir.index(first), lanes) < end if ragged else ir.TRUE


def lanes_within(first: ir.Expr, lanes: int, begin: ir.Expr, end: ir.Expr) -> ir.Expr:
    return lanes_below(first, lanes, end) & ~lanes_below(first, lanes, begin)
