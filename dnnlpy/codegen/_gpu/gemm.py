"""Matrix products: a batch of them, or the sum of several."""

import math
from dataclasses import dataclass
from functools import partial

from ... import _sizes as sizes
from ..._problems.problem import Gemm
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._batches import merge_batch
from .._epilogue import Access, parameter_values
from .._plan import Plan, Tensors, is_ragged, numbered, stride_values
from .._schedule import Schedule
from .._target import Target
from . import compensation
from .doubles import Ending, fusion_of
from .index import Divisor, index_type, unravel
from .operands import PACKED, LeftMatrix, Loader, ProductLayout, ProductOperands, Runs, Storer
from .pack import Matrices, pack
from .product import multiply, path
from .relayout import with_dense_terms
from .tiling import Arithmetic, Tiling, has_much_tail, ranked

_MANY_ROWS = 2**20
_LARGEST_SURFACE = 2**24  # in rows, and in bytes of a row


def plan(problem: Gemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    problem, tensors = merge_batch(problem, tensors)
    tiled = partial(plan_tiled, problem, target=target, tiling=_tiling(problem, tensors, target))
    return with_dense_terms(tiled, tensors, -1, problem.k, target)


def plan_tiled(problem: Gemm, tensors: Tensors, target: Target, tiling: Tiling) -> Plan:
    arithmetic = Arithmetic.of_product(tensors, problem.sum_type, target)
    inner = problem.k
    n = problem.n
    products = math.prod(problem.batch)
    layout = ProductLayout.of(arithmetic, tiling, problem.terms or 1, inner, n)

    weights, steps = _distinct_matrices(tensors["weights"])
    values = layout.values(math.prod(weights.shape[:-2]), layout.padded(inner), inner, n)
    zero_point = tensors.get("weight_zero_point")
    rank = len(weights.shape) - 2
    source = Matrices("weights", weights, rank, zero_point and zero_point.insert_axes(0))
    packing, size = pack(source, arithmetic.weights, target, values)

    values |= {"m": problem.m, "terms": problem.terms or 0} | stride_values(tensors)
    values |= numbered("batch", problem.batch) | numbered("matrix_step", steps)
    src = Access.of("src", tensors["src"], len(tensors["src"].shape) - 1)
    product = _MatrixProduct(
        LeftMatrix(src, "src_zero_point" in tensors, arithmetic.src),
        fusion_of(problem.epilogue, tensors, len(problem.batch) + 1, target),
        problem.terms is not None,
        tuple(name for name in ("src", "weights") if f"{name}_offsets" in tensors),
        _suits_2d_reads(tensors["src"], arithmetic),
    )
    index = index_type(tensors, (), size, (problem.terms or 0) * values["padded"])
    name = "matmul" if problem.terms is None else "brgemm"
    arguments = values | parameter_values(problem.epilogue)
    run = multiply(name, product, layout, index, target, arguments, products)
    made = Plan(path(name, layout, target), (run,), prepare=(packing,), packed={PACKED: size})
    if product.source.keeps_zero_point:
        return compensation.with_compensation(made, arithmetic, target, terms=1, matrix_channels=0)
    return made


def _tiling(problem: Gemm, tensors: Tensors, target: Target) -> Tiling:
    """The best tiling of those that pack B alike, since packing must not depend on the source."""
    target = target.for_operands(tensors["src"].dtype, tensors["weights"].dtype)
    problem = sizes.typical(problem)
    best_first = partial(
        ranked,
        problem.sum_type,
        target,
        steps=len(problem.epilogue.steps),
        scattered=target.dpas and has_much_tail(problem.sum_type, problem.k),
        length=(problem.terms or 1) * problem.k,
    )
    packed_for = best_first(1, _MANY_ROWS, problem.n)[0]
    return next(
        tiling
        for tiling in best_first(math.prod(problem.batch), problem.m, problem.n)
        if (tiling.columns, tiling.depth) == (packed_for.columns, packed_for.depth)
    )


def _suits_2d_reads(src: Tensor, arithmetic: Arithmetic) -> bool:
    """The hardware's rules for a surface. The kernel tests the alignment of its first byte."""
    if not (arithmetic.instruction.is_collective and arithmetic.sub_group == 16):
        return False
    *batch, pitch, _ = (stride * src.dtype.itemsize for stride in src.strides)
    height, width = src.shape[-2:]
    if is_ragged(pitch, 16) or any(is_ragged(stride, 64) for stride in batch):
        return False
    return width * src.dtype.itemsize <= pitch <= _LARGEST_SURFACE and height <= _LARGEST_SURFACE


def _distinct_matrices(weights: Tensor) -> tuple[Tensor, list[int]]:
    """The weights without their broadcast axes, and each axis's step among those matrices."""
    *batch, _, _ = range(len(weights.shape))
    kept = [axis for axis in batch if weights.strides[axis] or not weights.shape[axis]]
    steps = [
        math.prod(weights.shape[later] for later in kept if later > axis) if axis in kept else 0
        for axis in batch
    ]
    return weights.permute(*kept, -2, -1), steps


@dataclass(frozen=True)
class _MatrixProduct:
    source: LeftMatrix
    fusion: Ending
    reduces: bool
    picked: tuple[str, ...]  # the arrays whose matrices are named by offsets
    suits_2d_reads: bool

    def operands(self, k: ir.Builder, matrix: ir.Expr) -> ProductOperands:
        _, (*batch_strides, row_stride, inner_stride) = self.source.access.bind(k)
        rank = 0 if self.reduces else len(batch_strides)
        batch = unravel(k, matrix, Divisor.arguments(k, "batch", rank)[1:]) if rank else []

        def locate(name: str, term: ir.Expr, strides: list[ir.Expr]) -> ir.Expr:
            if name in self.picked:
                at = term * k.argument(f"{name}_offsets_stride0")
                picks = k.buffer(f"{name}_offsets", ir.Scalar.S64)
                term = ir.cast(ir.load(picks, at), k.index_type.scalar)
            places = zip([term] if self.reduces else batch, strides, strict=True)
            return sum((place * stride for place, stride in places), ir.Const(0, k.index_type))

        def packed_row(term: ir.Expr) -> ir.Expr:
            steps = k.arguments("matrix_step", len(batch_strides))
            return locate("weights", term, steps) * k.argument("pitch")

        def runs(row: ir.Expr) -> Runs:
            return lambda term: (locate("src", term, batch_strides) + row * row_stride, ir.TRUE)

        def loader(row: ir.Expr) -> Loader:
            def load(term: ir.Expr, inner: ir.Expr, lanes: int, mask: ir.Expr) -> ir.Expr:
                at = runs(row)(term)[0] + inner * inner_stride
                return self.source.load(k, at, inner_stride, inner, lanes, mask)

            return load

        def storer(row: ir.Expr) -> Storer:
            return lambda column, sums, mask: self.fusion.store(
                k, sums, self.fusion.offsets(k, [*batch, row, column]), mask
            )

        terms = k.argument("terms") if self.reduces else ir.Const(1, k.index_type)
        is_real = (lambda row, term: ir.TRUE) if self.source.keeps_zero_point else None
        pitch = row_stride if self.suits_2d_reads else None
        dense = self.source.dense_rows(k, inner_stride, runs, pitch)
        return ProductOperands(terms, packed_row, loader, storer, is_real=is_real, dense=dense)
