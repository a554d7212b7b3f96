"""matmul and brgemm.

A job is a block of the result. It goes through the inner dimension in blocks, carrying the sums
on: B's block is packed into the second-level cache, unless a primitive object has packed it
already, and a few rows of A at a time are staged in the first.
"""

import functools
import math
from typing import NamedTuple

from ..._problems.problem import Gemm
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._schedule import REUSED, Schedule
from .._target import Target
from . import jobs
from . import microkernel as micro
from .microkernel import UNROLL, Tile
from .pack import PACKED, pack, word
from .source import Source, lanes_below

_DEPTH = 256  # words in a block of the inner dimension
_PITCH = 2 * _DEPTH + 16  # elements between staged rows; no power of two, which would share sets
_MAX_ROWS = 1024


class _Variant(NamedTuple):
    batch_rank: int
    summing: bool
    picked: tuple[str, ...]  # which of "src" and "weights" have offsets
    tile: Tile
    a: Source
    b: Source | None  # None where it is packed already
    fusion: Fusion
    ragged_k: bool
    ragged_n: bool


def plan(problem: Gemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile, rank = Tile.fitting(problem.n, problem.sum_type, target), len(tensors["src"].shape)
    words, terms = ceil_div(problem.k, tile.depth), 1 if problem.terms is None else problem.terms
    depth = jobs.even_part(words, _DEPTH, multiple=16)
    rows, panels = _block(problem, tile, depth, target)
    counts = (*problem.batch, ceil_div(tile.panels(problem.n), panels), ceil_div(problem.m, rows))
    blocks = ceil_div(words, depth)
    values = stride_values(tensors) | numbered("count", counts)
    values |= {"m": problem.m, "n": problem.n, "inner": problem.k, "words": words, "depth": depth}
    values |= {"blocks": max(blocks, 1), "steps": terms * blocks, "rows": rows, "panels": panels}
    sizes = {"carried": (rows + tile.rows) * panels * tile.width if terms * blocks > 1 else 0}
    prepare, packed = (), {}
    if schedule == REUSED:
        matrices, strides = _distinct(tensors["weights"])
        packing = pack({**tensors, "weights": matrices}, tile, False, 0, target)
        prepare, packed = (packing.launch,), {PACKED: packing.size}
        matrix_size = tile.panels(problem.n) * words * tile.width
        values |= numbered("packed_stride", (stride * matrix_size for stride in strides))
    else:
        sizes["block"] = panels * depth * tile.width
    values |= {f"{name}_size": size for name, size in sizes.items()}
    variant = _Variant(
        len(problem.batch),
        problem.terms is not None,
        tuple(name for name in ("src", "weights") if f"{name}_offsets" in tensors),
        tile,
        Source.of("src", tensors, rank - 1),
        None if packed else Source.of("weights", tensors, rank - 1),
        Fusion.of(problem.epilogue, tensors, len(problem.batch) + 1),
        ragged_k=problem.k % round_up(tile.lanes, UNROLL * tile.depth) != 0,
        ragged_n=problem.n % tile.width != 0,
    )
    count = math.prod(counts)
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in sizes.items()}
    return Plan(f"{target.path}:brgemm", (run,), scratch, prepare, packed)


def _block(problem: Gemm, tile: Tile, depth: int, target: Target) -> tuple[int, int]:
    """The rows and panels of a job: as large as the cache allows, yet enough jobs for all cores."""
    most_panels = max(target.cache_bytes // 2 // (depth * tile.width * tile.scalar.size), 1)
    panels, cores = tile.panels(problem.n), target.compute_units
    row_parts, panel_parts = ceil_div(problem.m, _MAX_ROWS), ceil_div(panels, most_panels)
    work = problem.m * panels * problem.k * (problem.terms or 1)
    while True:
        rows, chunk = ceil_div(problem.m, row_parts), ceil_div(panels, panel_parts)
        count = math.prod(problem.batch) * ceil_div(problem.m, rows) * ceil_div(panels, chunk)
        balanced = count % cores == 0 or count >= 8 * cores
        tiny = work // (row_parts * panel_parts) < jobs.JOB_CYCLES // 2
        if balanced or tiny or (rows <= tile.rows and chunk == 1):
            return rows, chunk
        if chunk == 1 or (rows > chunk * tile.width and rows > tile.rows):
            row_parts += 1
        else:
            panel_parts += 1


def _distinct(weights: Tensor) -> tuple[Tensor, list[int]]:
    """A dense B's own matrices as (count, n, k), and each batch axis's step among them."""
    *batch, k, n = weights.shape
    strides, count = [], 1
    for extent, stride in zip(reversed(batch), reversed(weights.strides[:-2]), strict=True):
        strides.insert(0, count if stride else 0)
        count *= extent if stride else 1
    row, column = weights.strides[-2:]
    return Tensor((count, n, k), (k * n, column, row), weights.dtype), strides


@functools.lru_cache(maxsize=256)
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("brgemm")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=5)


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.worker = jobs.worker(k)
        self.a = k.allocate("a", self.tile.staged, self.tile.rows * _PITCH)
        self.b = k.buffer("block" if variant.b else PACKED, self.tile.scalar)
        self.carried = k.buffer("carried", self.tile.scalar)
        self.sums = k.allocate("sums", self.tile.scalar, self.tile.rows * self.tile.width)

    def write(self) -> None:
        k, tile, variant = self.k, self.tile, self.variant
        rows, panels, steps = (k.argument(name) for name in ("rows", "panels", "steps"))
        with jobs.each_job(k, self.worker) as job:
            *self.batch, chunk, block = jobs.unflatten(
                k, job, k.arguments("count", variant.batch_rank + 2)
            )
            self.top, self.left = (
                k.let("top", block * rows),
                k.let("left", chunk * panels * tile.width),
            )
            self.rows = k.let("rows", ir.minimum(rows, k.argument("m") - self.top))
            remaining = ir.ceil_div(k.argument("n") - self.left, tile.width)
            self.panels = k.let("panels", ir.minimum(panels, remaining))
            # An empty sum still takes one step, of no words, to store its result.
            with k.loop("step", ir.maximum(steps, 1)) as step:
                self.step(step, k.let("last", step + 1 >= steps), steps > 0)

    def matrix(self, name: str, term: ir.Expr, real: ir.Expr) -> list[ir.Expr]:
        """The batch coordinates of the matrix of A or B that a term takes."""
        if not self.variant.summing:
            return self.batch
        if name not in self.variant.picked:
            return [term]
        offsets = self.k.buffer(f"{name}_offsets", ir.Scalar.S64)
        return [self.k.let("picked", ir.load(offsets, term, mask=real))]

    def step(self, step: ir.Expr, last: ir.Expr, real: ir.Expr) -> None:
        k, tile, depth = self.k, self.tile, self.k.argument("depth")
        term, block = jobs.unflatten(k, step, (0, k.argument("blocks")))
        first_word = k.let("first_word", block * depth)
        words = k.let(
            "words", ir.select(real, ir.minimum(depth, k.argument("words") - first_word), 0)
        )
        a_matrix, b_matrix = self.matrix("src", term, real), self.matrix("weights", term, real)
        if self.variant.b:
            pitch, start = (
                depth * tile.width,
                k.let("start", self.worker * k.argument("block_size")),
            )
            self.pack(self.variant.b, b_matrix, first_word, words, start, pitch)
        else:
            pitch = k.argument("words") * tile.width
            start = ir.dot(b_matrix, k.arguments("packed_stride", len(b_matrix)))
            start = k.let(
                "start", start + self.left * k.argument("words") + first_word * tile.width
            )
        with micro.row_tiles(k, tile, self.rows) as (first, height):
            count = k.let("count", ir.minimum(height, self.rows - first))
            self.stage(a_matrix, first, height, first_word * tile.depth, words * tile.depth)
            carried = self.worker * k.argument("carried_size") + first * self.panels * tile.width
            with k.loop("panel", self.panels) as panel:
                at = k.let("carried_at", carried + panel * height * tile.width)

                def product(rows: int) -> None:
                    sums = micro.new_sums(k, tile, rows)
                    with k.when(step > 0):
                        micro.load_sums(k, tile, sums, self.carried, at)
                    starts = [ir.index(r * _PITCH) for r in range(rows)]
                    micro.multiply_add(
                        k, tile, sums, self.a, starts, self.b, start + panel * pitch, words,
                        ragged=self.variant.ragged_k,
                    )  # fmt: skip
                    with k.when(last):
                        micro.store_sums(k, tile, sums, self.sums, 0)
                    with k.otherwise():
                        micro.store_sums(k, tile, sums, self.carried, at)

                micro.for_height(k, tile, height, product)
                with k.when(last):
                    self.finish(self.top + first, count, self.left + panel * tile.width)

    def pack(
        self,
        b: Source,
        matrix: list[ir.Expr],
        first: ir.Expr,
        words: ir.Expr,
        start: ir.Expr,
        pitch: ir.Expr,
    ) -> None:
        k, tile = self.k, self.tile
        # Go along whichever way B lies in memory.
        with k.loops("pack", (words, self.panels) if b.is_dense else (self.panels, words)) as pair:
            w, panel = pair if b.is_dense else reversed(pair)
            for lane in range(0, tile.width, tile.lanes):
                column = k.let("column", self.left + panel * tile.width + lane)
                mask = lanes_below(column, tile.lanes, k.argument("n"), self.variant.ragged_n)

                def element(i: int, column: ir.Expr = column, mask: ir.Expr = mask) -> ir.Expr:
                    row = (first + w) * tile.depth + i
                    inside = row < k.argument("inner") if i and self.variant.ragged_k else ir.TRUE
                    at = ir.dot([*matrix, row, column], b.strides(k))
                    return b.read(k, at, tile.type, column, mask, inside)

                k.store(self.b, start + panel * pitch + w * tile.width + lane, word(tile, element))

    def stage(
        self,
        matrix: list[ir.Expr],
        first: ir.Expr,
        height: ir.Expr,
        column: ir.Expr,
        count: ir.Expr,
    ) -> None:
        k, tile, a = self.k, self.tile, self.variant.a
        strides = a.strides(k)
        with k.loop("r", height) as r:
            row = self.top + ir.minimum(first + r, self.rows - 1)
            start = k.let("start", ir.dot([*matrix, row, 0], strides))
            with k.loop("c", count, step=tile.lanes) as c:
                mask = lanes_below(
                    column + c, tile.lanes, k.argument("inner"), self.variant.ragged_k
                )
                at, wanted = start + (column + c) * strides[-1], ir.Type(tile.staged, tile.lanes)
                k.store(self.a, r * _PITCH + c, a.read(k, at, wanted, column + c, mask))
                k.run("dn_prefetch_far", ir.address(a.access.bind(k)[0], at + height * strides[-2]))

    def finish(self, top: ir.Expr, count: ir.Expr, left: ir.Expr) -> None:
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        with k.group(ir.MASK_GROUP), k.loop("r", count) as r:
            for lane in range(0, tile.width, tile.lanes):
                offsets = fusion.offsets(k, [*self.batch, top + r, left + lane])
                mask = lanes_below(left + lane, tile.lanes, k.argument("n"), self.variant.ragged_n)
                fusion.store(
                    k, ir.load(self.sums, r * tile.width + lane, tile.lanes), offsets, mask
                )
