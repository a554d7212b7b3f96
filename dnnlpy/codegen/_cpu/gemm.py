"""matmul and brgemm.

A job is a block of the result. It goes through the inner dimension in steps, carrying the sums on.
A step's block of B is packed into the second-level cache, unless a primitive object has packed it
already, and a few rows of A at a time stay in the first while all its panels stream by.
"""

import math
from typing import NamedTuple

from ..._problems.problem import Gemm
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._epilogue import Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, stride_values
from .._recipe import kernel_writer
from .._schedule import REUSED, Schedule
from .._target import Target
from . import jobs
from . import microkernel as micro
from .microkernel import LINE_BYTES, Tile
from .pack import PACKED, pack, word
from .source import Source, lanes_below
from .transpose import transposed

_DEPTH = 256  # words in a step
_PITCH = _DEPTH + 16  # words between staged rows; no power of two, which would share sets
_MAX_ROWS = 2048
_CACHE_WAY = 4096  # rows this far apart fall into one set of the first-level cache


class _Variant(NamedTuple):
    batch_rank: int
    summing: bool
    picked: tuple[str, ...]  # which of "src" and "weights" have offsets
    tile: Tile
    a: Source
    b: Source | None  # None where it is packed already
    b_by_columns: bool  # as the weights of a linear layer lie
    fusion: Fusion
    staged: bool
    ragged_k: bool
    ragged_n: bool


def plan(problem: Gemm, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.fitting(problem.n, problem.sum_type, target).for_operands(tensors, target)
    rank = len(tensors["src"].shape)
    words, terms = ceil_div(problem.k, tile.depth), 1 if problem.terms is None else problem.terms
    depth = jobs.even_part(words, _DEPTH, multiple=16)
    rows, panels = _block(problem, tile, depth, target)
    counts = (*problem.batch, ceil_div(tile.panels(problem.n), panels), ceil_div(problem.m, rows))
    blocks = ceil_div(words, depth)
    values = stride_values(tensors) | numbered("count", counts)
    values |= {"m": problem.m, "n": problem.n, "inner": problem.k, "words": words, "depth": depth}
    values |= {"blocks": max(blocks, 1), "steps": terms * blocks, "rows": rows, "panels": panels}
    sizes = {"carried": (rows + tile.rows) * panels * tile.width if terms * blocks > 1 else 0}
    sizes["compensation"] = panels * tile.width * tile.instruction.needs_compensation
    packing = None
    if schedule == REUSED:
        matrices, strides = _distinct(tensors["weights"])
        packing = pack({**tensors, "weights": matrices}, tile, False, 0, target)
        matrix_size = tile.panels(problem.n) * words * tile.width
        values |= numbered("packed_stride", (stride * matrix_size for stride in strides))
    else:
        sizes["block"] = panels * (depth + 1) * tile.width
    values |= {f"{name}_size": size for name, size in sizes.items()}
    a = Source.of_rows(tensors, rank - 1, tile.instruction)
    row_bytes = tensors["src"].strides[-2] * tile.staged.size
    crowded = row_bytes != 0 and row_bytes % _CACHE_WAY == 0
    b = None if packing else Source.of("weights", tensors, rank - 1)
    variant = _Variant(
        len(problem.batch),
        problem.terms is not None,
        tuple(name for name in ("src", "weights") if f"{name}_offsets" in tensors),
        tile,
        a,
        b,
        bool(b and not b.is_dense and tile.depth == 1 and tensors["weights"].strides[-2] == 1),
        Fusion.of(problem.epilogue, tensors, len(problem.batch) + 1),
        staged=crowded or not a.is_ready(tile.staged) or problem.k % tile.depth != 0,
        ragged_k=problem.k % tile.lanes != 0,
        ragged_n=problem.n % tile.width != 0,
    )
    count = math.prod(counts)
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in sizes.items()}
    made = Plan(f"{target.path}:brgemm", (run,), scratch)
    return packing.before(made) if packing else made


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
        if chunk == 1 or (rows > 2 * chunk * tile.width and rows > tile.rows):
            row_parts += 1
        else:
            panel_parts += 1


def _distinct(weights: Tensor) -> tuple[Tensor, list[int]]:
    """A dense B's own matrices as (count, n, k), and each batch axis's step among them."""
    *batch, k, n = weights.shape
    strides: list[int] = []
    count = 1
    for extent, stride in zip(reversed(batch), reversed(weights.strides[:-2]), strict=True):
        strides.insert(0, count if stride else 0)
        count *= extent if stride else 1
    row, column = weights.strides[-2:]
    return Tensor((count, n, k), (k * n, column, row), weights.dtype), strides


@kernel_writer
def _kernel(variant: _Variant) -> ir.Kernel:
    k = ir.Builder("brgemm")
    _Writer(k, variant).write()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 3)


class _Step(NamedTuple):
    """The batch coordinates of a step's two matrices, and its words of the inner dimension."""

    a: list[ir.Expr]
    b: list[ir.Expr]
    first: ir.Expr
    words: ir.Expr


class _Writer:
    def __init__(self, k: ir.Builder, variant: _Variant) -> None:
        self.k, self.variant, self.tile = k, variant, variant.tile
        self.worker = jobs.worker(k)
        self.src, self.src_strides = variant.a.access.bind(k)
        self.pitch = _PITCH * self.tile.depth
        staging = self.tile.staged, self.tile.rows * self.pitch
        self.a = k.allocate("a", *staging) if variant.staged else self.src
        self.b = k.buffer("block" if variant.b else PACKED, self.tile.scalar)
        self.carried = k.buffer("carried", self.tile.scalar)
        self.sums = k.allocate("sums", self.tile.scalar, self.tile.rows * self.tile.width)
        self.zero = variant.a.staged_zero(k) if self.tile.instruction.needs_compensation else None

    def write(self) -> None:
        k, tile, counts = self.k, self.tile, self.k.arguments("count", self.variant.batch_rank + 2)
        rows, panels, steps = (k.argument(name) for name in ("rows", "panels", "steps"))
        with jobs.each_job(k, self.worker) as job:
            *self.batch, chunk, block = jobs.unflatten(k, job, counts)
            self.top = k.let("top", block * rows)
            self.left = k.let("left", chunk * panels * tile.width)
            self.rows = k.let("rows", ir.minimum(rows, k.argument("m") - self.top))
            remaining = ir.ceil_div(k.argument("n") - self.left, tile.width)
            self.panels = k.let("panels", ir.minimum(panels, remaining))
            # An empty sum still takes one step, of no words, to store its result.
            with k.loop("step", ir.maximum(steps, 1)) as number:
                self.run(number, k.let("last", number + 1 >= steps))

    def step(self, number: ir.Expr) -> _Step:
        k, depth, real = self.k, self.k.argument("depth"), number < self.k.argument("steps")
        term, block = jobs.unflatten(k, number, (0, k.argument("blocks")))

        def matrix(name: str) -> list[ir.Expr]:
            if name not in self.variant.picked:
                return [term] if self.variant.summing else self.batch
            offsets = k.buffer(f"{name}_offsets", ir.Scalar.S64)
            return [k.let("picked", ir.load(offsets, term, mask=real))]

        first = k.let("first_word", block * depth)
        words = k.let("words", ir.select(real, ir.minimum(depth, k.argument("words") - first), 0))
        return _Step(matrix("src"), matrix("weights"), first, words)

    def run(self, number: ir.Expr, last: ir.Expr) -> None:
        k, tile, b = self.k, self.tile, self.variant.b
        step, following = self.step(number), self.step(number + 1)
        if b:
            pitch = (k.argument("depth") + 1) * tile.width  # staggered over the cache's sets
            start = k.let("start", self.worker * k.argument("block_size"))
            (self.pack_columns if self.variant.b_by_columns else self.pack)(b, step, start, pitch)
        else:
            pitch = k.argument("words") * tile.width
            matrix = ir.dot(step.b, k.arguments("packed_stride", len(step.b)))
            start = matrix + self.left * k.argument("words") + step.first * tile.width
        if self.zero is not None:
            with k.loop("panel", self.panels) as panel:
                compensation = micro.new_sums(k, tile, 1)
                micro.add_compensation(
                    k, tile, compensation, self.zero, self.b, start + panel * pitch, step.words
                )
                micro.store_sums(k, tile, compensation, *self.compensation(panel))
        share, fetched = (
            k.let("share", following.words * tile.rows // self.rows + 1),
            k.mutable("fetched", 0),
        )
        with micro.row_tiles(k, tile, self.rows) as (first, height):
            if self.variant.staged:
                self.stage(step, first, height)
            if b and b.is_dense:
                self.prefetch_b(b, following, fetched, share)
            carried = self.worker * k.argument("carried_size") + first * self.panels * tile.width
            with k.loop("panel", self.panels) as panel:
                self.prefetch_a(step, following, first + height, panel)
                at = k.let("carried_at", carried + panel * height * tile.width)

                def product(rows: int) -> None:
                    sums = micro.new_sums(k, tile, rows)
                    with k.when(number > 0):
                        micro.load_sums(k, tile, sums, self.carried, at)
                    if self.zero is not None:
                        micro.compensate(k, tile, sums, *self.compensation(panel))
                    starts = [
                        ir.index(r * self.pitch)
                        if self.variant.staged
                        else self.row(step, first + r)
                        for r in range(rows)
                    ]
                    micro.multiply_add(
                        k, tile, sums, self.a, starts, self.b, start + panel * pitch, step.words,
                        ragged=self.variant.ragged_k,
                    )  # fmt: skip
                    with k.when(last):
                        micro.store_sums(k, tile, sums, self.sums, 0)
                    with k.otherwise():
                        micro.store_sums(k, tile, sums, self.carried, at)

                micro.for_height(k, tile, height, product)
                with k.when(last):
                    self.finish(first, height, self.left + panel * tile.width)

    def compensation(self, panel: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        at = self.worker * self.k.argument("compensation_size") + panel * self.tile.width
        return self.k.buffer("compensation", self.tile.scalar), at

    def row(self, step: _Step, row: ir.Expr) -> ir.Expr:
        """Where a row of the block starts in A. Past the last, it is the last again."""
        place = [*step.a, self.top + ir.minimum(row, self.rows - 1), step.first * self.tile.depth]
        return self.k.let("row", ir.dot(place, self.src_strides))

    def prefetch_a(self, step: _Step, following: _Step, first: ir.Expr, panel: ir.Expr) -> None:
        """The next tile's rows, shared out among this tile's panels."""
        k, tile = self.k, self.tile
        if not self.variant.a.is_dense:
            return
        with k.loop("r", tile.rows, start=panel, step=self.panels) as r:
            row = ir.select(first < self.rows, self.row(step, first + r), self.row(following, r))
            with k.loop("c", step.words * tile.depth, step=LINE_BYTES // self.src.scalar.size) as c:
                k.run("dn_prefetch_far", ir.address(self.src, row + c))

    def prefetch_b(self, b: Source, step: _Step, fetched: ir.Var, share: ir.Expr) -> None:
        """A tile's share of the rows that the next step will pack."""
        k, tile, (buffer, strides) = self.k, self.tile, b.access.bind(self.k)
        end = k.let("end", ir.minimum(fetched + share, step.words))
        with k.loop("r", end * tile.depth, start=fetched * tile.depth) as r:
            with k.loop("c", self.panels * tile.width, step=LINE_BYTES // buffer.scalar.size) as c:
                place = [*step.b, step.first * tile.depth + r, self.left + c]
                k.run("dn_prefetch_far", ir.address(buffer, ir.dot(place, strides)))
        k.assign(fetched, end)

    def pack(self, b: Source, step: _Step, start: ir.Expr, pitch: ir.Expr) -> None:
        k, tile, variant = self.k, self.tile, self.variant
        extents = step.words, self.panels  # go along whichever way B lies in memory
        with k.loops("pack", extents if b.is_dense else extents[::-1]) as pair:
            w, panel = pair if b.is_dense else reversed(pair)
            with k.loop("lane", tile.width, step=tile.lanes, unroll=tile.vectors) as lane:
                column = k.let("column", self.left + panel * tile.width + lane)
                mask = lanes_below(column, tile.lanes, k.argument("n"), variant.ragged_n)

                def element(i: int) -> ir.Expr:
                    row = (step.first + w) * tile.depth + i
                    inside = row < k.argument("inner") if i and variant.ragged_k else ir.TRUE
                    at = ir.dot([*step.b, row, column], b.strides(k))
                    return b.read(k, at, tile.type, column, mask, inside)

                k.store(self.b, start + panel * pitch + w * tile.width + lane, word(tile, element))

    def pack_columns(self, b: Source, step: _Step, start: ir.Expr, pitch: ir.Expr) -> None:
        """Reads vectors down the columns, and turns them over. A step holds whole vectors."""
        k, tile, (buffer, strides) = self.k, self.tile, b.access.bind(self.k)
        with (
            k.loop("panel", self.panels) as panel,
            k.loop("lane", tile.width, step=tile.lanes) as lane,
            k.loop("word", step.words, step=tile.lanes) as w,
        ):
            column = k.let("column", self.left + panel * tile.width + lane)
            at = k.let("at", ir.dot([*step.b, 0, column], strides) + step.first + w)
            mask, lines = lanes_below(w, tile.lanes, step.words, self.variant.ragged_k), []
            for i in range(tile.lanes):
                real = column + i < k.argument("n") if self.variant.ragged_n else ir.TRUE
                line = ir.load(buffer, at + i * strides[-1], tile.lanes, mask=real & mask)
                lines.append(ir.cast(line, tile.scalar))
            for i, line in enumerate(transposed(k, lines)):
                k.store(self.b, start + panel * pitch + (w + i) * tile.width + lane, line)

    def stage(self, step: _Step, first: ir.Expr, height: ir.Expr) -> None:
        k, tile, inner = self.k, self.tile, self.k.argument("inner")
        with k.loop("r", height) as r:
            start = self.row(step, first + r)
            with k.loop("c", step.words * tile.depth, step=tile.lanes) as c:
                column = step.first * tile.depth + c
                mask = lanes_below(column, tile.lanes, inner, self.variant.ragged_k)
                at, wanted = start + c * self.src_strides[-1], ir.Type(tile.staged, tile.lanes)
                k.store(
                    self.a, r * self.pitch + c, self.variant.a.read(k, at, wanted, column, mask)
                )

    def finish(self, first: ir.Expr, height: ir.Expr, left: ir.Expr) -> None:
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        with k.group(ir.MASK_GROUP), k.loop("r", ir.minimum(height, self.rows - first)) as r:
            for lane in range(0, tile.width, tile.lanes):
                total = ir.load(self.sums, r * tile.width + lane, tile.lanes)
                offsets = fusion.offsets(k, [*self.batch, self.top + first + r, left + lane])
                mask = lanes_below(left + lane, tile.lanes, k.argument("n"), self.variant.ragged_n)
                fusion.store(k, total, offsets, mask)
