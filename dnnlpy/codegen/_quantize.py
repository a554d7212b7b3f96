"""The arithmetic of dynamic quantisation, shared by the CPU's kernels and the GPU's.

Each part of the source leaves its lowest and highest value in the scratch array `EXTREMES`. The
extremes of that array are those of the source, so the same code scans both.
"""

from .._problems.tensor import Tensor
from ..ir import _dsl as ir
from ._maps import merged_axes, viewed
from ._plan import Tensors

EXTREMES = "extremes"
PAIR_BYTES = 8
_F32 = ir.Scalar.F32
_U8 = ir.Scalar.U8


def merged(tensors: Tensors) -> dict[str, Tensor]:
    """The source and the bytes, with as few axes as walk them both."""
    arrays = {name: tensors[name] for name in ("src", "dst")}
    axes = merged_axes(arrays)
    return viewed(arrays, axes, len(axes))


class Extremes:
    """The lowest and the highest of 0 and some values, in each lane.

    A NaN is kept apart from them, so that each step waits for only one instruction of the last.
    """

    def __init__(self, k: ir.Builder, lanes: int = 1) -> None:
        self._k = k
        zero = ir.Const(0, ir.Type(_F32, lanes))
        self._fields = [k.mutable(name, zero) for name in ("low", "high", "nan")]

    def add(self, x: ir.Expr) -> None:
        """A lane that is masked must hold 0."""
        x = self._k.let("x", x)
        for field, value in zip(self._fields, _joined([*self._fields], [x, x, x]), strict=True):
            self._k.assign(field, value)

    def found(self) -> tuple[ir.Expr, ir.Expr]:
        """Of all lanes. The highest is NaN if any value was."""
        fields: list[ir.Expr] = [*self._fields]
        while half := fields[0].type.lanes // 2:
            left = [ir.shuffle(field, *range(half)) for field in fields]
            right = [ir.shuffle(field, *range(half, 2 * half)) for field in fields]
            fields = [self._k.let("joined", field) for field in _joined(left, right)]
        low, high, nan = fields
        return low, self._k.let("highest", high + nan)

    def store(self, part: ir.Expr) -> None:
        for i, value in enumerate(self.found()):
            self._k.store(self._k.buffer(EXTREMES, _F32), 2 * part + i, value)


def _joined(a: list[ir.Expr], b: list[ir.Expr]) -> list[ir.Expr]:
    wins = b[0] < a[0], b[1] > a[1], ir.unequal(b[2], b[2])
    return [ir.select(*each) for each in zip(wins, b, a, strict=True)]


class ByteCoding:
    """The scale and the zero point for values from `low` to `high`."""

    def __init__(self, k: ir.Builder, low: ir.Expr, high: ir.Expr) -> None:
        self._k = k
        self._scale = k.let("step", ir.select(ir.equal(low, high), 1, (high - low) / 255))
        self._zero_byte = k.let("zero_byte", ir.cast(-low / self._scale, _U8))
        self._zero = k.let("zero", ir.cast(self._zero_byte, _F32))

    def encoded(self, x: ir.Expr) -> ir.Expr:
        return ir.cast(ir.call("rint", x / self._scale) + self._zero, _U8)

    def store(self) -> None:
        wide = ir.cast(self._zero_byte, ir.Scalar.S32)
        named = {"scale": self._scale, "zero_point": self._zero_byte, "wide_zero_point": wide}
        for name, value in named.items():
            self._k.store(self._k.buffer(name, value.type.scalar), 0, value)
