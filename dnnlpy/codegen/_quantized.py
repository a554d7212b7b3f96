"""What the CPU's and the GPU's kernels for packed matrices have in common."""

from typing import NamedTuple

from .. import _sizes as sizes
from .._problems.packing import CODES, PANEL, SCALES, ZEROS, Packing
from .._problems.quantized import QuantizedGemm, TakeColumns
from .._problems.tensor import Tensor
from ..ir import _dsl as ir
from ._epilogue import Access, parameter_values
from ._plan import Tensors, numbered, stride_values
from ._types import SCALARS

_F32, _S32, _U32 = ir.Scalar.F32, ir.Scalar.S32, ir.Scalar.U32


class PackedMatrix(NamedTuple):
    """Reads a matrix in the form of `_problems/packing.py`. Lanes are neighbouring columns."""

    packing: Packing
    scales: ir.Scalar
    zeros: ir.Scalar | None

    @classmethod
    def of(cls, packing: Packing, tensors: Tensors) -> "PackedMatrix":
        zeros = SCALARS[tensors[ZEROS].dtype] if ZEROS in tensors else None
        return cls(packing, SCALARS[tensors[SCALES].dtype], zeros)

    def buffers(self, k: ir.Builder) -> dict[str, ir.Buffer]:
        scalars = {CODES: _U32, SCALES: self.scales, ZEROS: self.zeros}
        return {name: k.buffer(name, scalar) for name, scalar in scalars.items() if scalar}

    def word_at(self, k: ir.Builder, panel: ir.Expr, word: ir.Value) -> ir.Expr:
        return (panel * k.argument("blocks") * self.packing.block_words + word) * PANEL

    def block_at(self, k: ir.Builder, panel: ir.Expr, block: ir.Value) -> ir.Expr:
        return (panel * k.argument("blocks") + block) * PANEL

    def words(self, k: ir.Builder, at: ir.Expr, lanes: int = 1) -> ir.Expr:
        return k.let("words", ir.load(self.buffers(k)[CODES], at, lanes))

    def scale(self, k: ir.Builder, at: ir.Expr, lanes: int = 1) -> ir.Expr:
        return k.let("scale", ir.cast(ir.load(self.buffers(k)[SCALES], at, lanes), _F32))

    def zero(self, k: ir.Builder, at: ir.Expr, lanes: int = 1) -> ir.Expr:
        if self.zeros is None:
            return ir.Const(self.packing.middle, ir.Type(_F32, lanes))
        return k.let("zero", ir.cast(ir.load(self.buffers(k)[ZEROS], at, lanes), _F32))

    def codes(self, words: ir.Expr) -> list[ir.Expr]:
        """Each code of the words, as a float."""
        base, halves = 2**self.packing.bits, self.packing.halves
        fields = [(words // base**i) & (base - 1) for i in range(self.packing.per_word)]
        if halves is not None:
            fields = [ir.cast(field, ir.Scalar.U16) for field in fields]
        # Signed integers convert in one instruction.
        held = ir.Type(_S32 if halves is None else SCALARS[halves], words.type.lanes)
        return [ir.cast(ir.bitcast(field, held), _F32) for field in fields]


def with_merged_rows(problem: QuantizedGemm, tensors: Tensors) -> dict[str, Tensor]:
    """The source, result and operands, with as few axes of rows as their strides allow."""
    names = ("src", "dst", *problem.epilogue.operands)
    views = {name: tensors[name] for name in names if name != problem.paired}
    extents: list[int] = []
    strides: dict[str, list[int]] = {name: [] for name in views}
    for axis, extent in reversed(list(enumerate(problem.rows))):
        if extent == 1:
            continue
        steps = {name: view.strides[axis] for name, view in views.items()}
        if extents and all(sizes.are_same(steps[n], strides[n][0] * extents[0]) for n in views):
            extents[0] *= extent
        else:
            extents.insert(0, extent)
            strides = {name: [steps[name], *strides[name]] for name in views}
    return {
        name: Tensor((*(extents or [1]), shape[-1]), (*(strides[name] or [0]), own[-1]), dtype)
        for name, (shape, own, dtype) in views.items()
    }


def product_values(problem: QuantizedGemm, views: Tensors) -> dict[str, float]:
    extents = {"n": problem.n, "depth": problem.k, "blocks": problem.packing.blocks(problem.k)}
    rows = numbered("extent", views["dst"].shape[:-1])
    return {**stride_values(views), **extents, **rows, **parameter_values(problem.epilogue)}


class ColumnTaker(NamedTuple):
    """The variant of `TakeColumns`."""

    matrix: PackedMatrix
    indices: Access
    dst: Access

    @classmethod
    def of(cls, problem: TakeColumns, tensors: Tensors) -> "ColumnTaker":
        accesses = (Access.general(name, tensors[name]) for name in ("src", "dst"))
        return cls(PackedMatrix.of(problem.packing, tensors), *accesses)

    @staticmethod
    def values(problem: TakeColumns, tensors: Tensors) -> dict[str, int]:
        depth, n = problem.shape
        extents = {"n": n, "depth": depth, "blocks": problem.packing.blocks(depth)}
        return stride_values(tensors) | extents

    def copy_block(self, k: ir.Builder, row: ir.Expr, block: ir.Expr) -> None:
        matrix, packing, n = self.matrix, self.matrix.packing, k.argument("n")
        indices, (step,) = self.indices.bind(k)
        dst, strides = self.dst.bind(k)
        index = k.let("index", ir.cast(ir.load(indices, row * step), ir.Scalar.S64))
        first = k.let("first", block * packing.block)
        end = k.let("end", ir.minimum(first + packing.block, k.argument("depth")))
        with k.when((index >= -n) & (index < n)):
            column = k.let("column", ir.select(index < 0, index + n, index))
            panel, lane = column // PANEL, column % PANEL
            at = k.let("at", matrix.block_at(k, panel, block) + lane)
            scale, zero = matrix.scale(k, at), matrix.zero(k, at)
            with k.loop("word", packing.block_words) as word:
                word_at = matrix.word_at(k, panel, block * packing.block_words + word) + lane
                for i, code in enumerate(matrix.codes(matrix.words(k, word_at))):
                    place = k.let("place", first + word * packing.per_word + i)
                    value = ir.cast((code - zero) * scale, dst.scalar)
                    k.store(dst, ir.dot([row, place], strides), value, mask=place < end)
        with k.otherwise():
            k.store(k.buffer("fault", _S32), 0, ir.Const(1, ir.Type(_S32)))
            with k.loop("place", end, start=first) as place:
                k.store(dst, ir.dot([row, place], strides), ir.Const(0, ir.Type(dst.scalar)))
