"""Attention: two products on the microkernel, around a running softmax.

A job is one panel of queries, which lie along the lanes. So the softmax needs no work across
lanes, and the keys and values are the microkernel's rows, which need no packing.
"""

import math
from typing import NamedTuple

from ..._problems.attention import AttentionProblem
from ...ir import _dsl as ir
from .._attention import attention_values, divisor, masked, reference_score
from .._epilogue import Fusion
from .._math import quick_exp
from .._plan import Plan, Tensors, ceil_div, round_up
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from . import jobs
from . import microkernel as micro
from .microkernel import Tile
from .source import Source, lanes_below
from .transpose import transpose

_MAX_KEYS = 256  # in a block
_BLOCK_ELEMENTS = 2**16  # of a block's keys and values, which so stay in the second-level cache


class AttentionVariant(NamedTuple):
    tile: Tile
    queries: Source
    keys: Source
    values: Source
    mask: Source | None
    is_causal: bool
    undefined_rows: str
    fusion: Fusion


def plan(problem: AttentionProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(8 if target.vector_bytes >= 64 else 4, 2, problem.sum_type, target)
    # A spare vector keeps rows of a power of two from crowding a few of the cache's sets.
    key_pitch = round_up(problem.depth, tile.lanes) + tile.lanes
    value_pitch = round_up(problem.width, tile.lanes) + tile.lanes
    most = min(_BLOCK_ELEMENTS // (key_pitch + value_pitch), _MAX_KEYS)
    block = jobs.even_part(problem.keys, most, tile.lanes)
    sizes = {
        "staged_queries": key_pitch * tile.width,
        "staged_keys": block * key_pitch,
        "staged_values": block * value_pitch,
        "staged_mask": block * tile.width,
        "scores": block * tile.width,
        "sums": value_pitch * tile.width,
    }
    panels = ceil_div(problem.queries, tile.width)
    values = attention_values(problem, tensors) | {f"{name}_size": n for name, n in sizes.items()}
    values |= {"key_pitch": key_pitch, "value_pitch": value_pitch, "block": block, "panels": panels}
    last = len(problem.batch) + 1
    variant = AttentionVariant(
        tile,
        Source.of("src", tensors, last),
        Source.of("keys", tensors, last),
        Source.of("values", tensors, last),
        Source.of("mask", tensors, last) if "mask" in tensors else None,
        problem.is_causal,
        problem.undefined_rows,
        Fusion.of(problem.epilogue, tensors, last),
    )
    run = jobs.launch(_kernel(variant), values, math.prod(problem.batch) * panels, target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in sizes.items()}
    return Plan(f"{target.path}:attention", (run,), scratch)


@kernel_writer
def _kernel(variant: AttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention")
    worker = jobs.worker(k)
    batch_shape = k.arguments("batch", variant.fusion.lane_axis - 1)
    staged_matrix = k.mutable("staged_matrix", -1)
    with jobs.each_job(k, worker) as job:
        matrix, panel = jobs.unflatten(k, job, (0, k.argument("panels")))
        batch = jobs.unflatten(k, matrix, batch_shape) if batch_shape else []
        stage = QueryPanel(k, variant, worker, batch, k.let("first", panel * variant.tile.width))
        with k.loop("key", stage.key_end, step=k.argument("block")) as first_key:
            count = k.let(
                "count", ir.minimum(k.argument("block"), k.argument("key_count") - first_key)
            )
            # Where one block holds all keys, the next panel of the same matrix finds them staged.
            with k.when(ir.unequal(staged_matrix, matrix) | (count < k.argument("key_count"))):
                stage.stage_keys_and_values(first_key, count)
                k.assign(staged_matrix, matrix)
            stage.add_block(first_key, k.let("count", ir.minimum(count, stage.key_end - first_key)))
        stage.finish()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=variant.tile.rows + 3)


class QueryPanel:
    """The work on the queries from `first` on. Making one stages them, and clears their sums."""

    def __init__(
        self,
        k: ir.Builder,
        variant: AttentionVariant,
        worker: ir.Expr,
        batch: list[ir.Expr],
        first: ir.Expr,
    ) -> None:
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.worker = worker
        self.batch = batch
        self.first = first
        self.queries = k.let("queries", ir.minimum(tile.width, k.argument("query_count") - first))
        self.key_end: ir.Expr = k.argument("key_count")
        if variant.is_causal:
            self.key_end = k.let("key_end", ir.minimum(self.key_end, first + self.queries))
        self.lanes = range(0, tile.width, tile.lanes)
        self.largest = [k.mutable("largest", ir.Const(-math.inf, tile.type)) for _ in self.lanes]
        self.totals = [k.mutable("total", ir.Const(0, tile.type)) for _ in self.lanes]
        scale = k.argument("scale", tile.scalar)
        self._stage_columns(variant.queries, "staged_queries", 0, k.argument("depth"), scale)
        sums, start = self._scratch("sums")
        with k.loop("i", k.argument("sums_size"), step=tile.lanes) as i:
            k.store(sums, start + i, ir.Const(0, tile.type))

    def stage_keys_and_values(self, first_key: ir.Expr, count: ir.Expr) -> None:
        """Converts their rows into scratch memory, padded with zeros to whole vectors."""
        k = self.k
        for source, name, length, pitch in (
            (self.variant.keys, "staged_keys", "depth", "key_pitch"),
            (self.variant.values, "staged_values", "width", "value_pitch"),
        ):
            staged, start = self._scratch(name)
            with k.loop("row", count) as row:
                with k.loop("c", k.argument(length), step=self.tile.lanes) as c:
                    line = self._read(source, first_key + row, c, k.argument(length))
                    k.store(staged, start + row * k.argument(pitch) + c, line)

    def add_block(self, first_key: ir.Expr, count: ir.Expr) -> None:
        self._multiply_keys(count)
        earlier = [self.k.let("earlier", largest) for largest in self.largest]
        self._mask_and_find_largest(first_key, count)
        references = [self.k.let("reference", reference_score(each)) for each in self.largest]
        pairs = zip(earlier, references, strict=True)
        decays = [self.k.let("decay", quick_exp(old - new)) for old, new in pairs]
        self._exponentiate(count, references, decays)
        self._multiply_values(count, decays)

    def finish(self) -> None:
        """Divides the sums by their totals, and transposes them into the rows of the result."""
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        sums, start = self._scratch("sums")
        square = k.allocate("square", tile.scalar, tile.lanes * tile.lanes)
        factors = k.allocate("factors", tile.scalar, tile.width)
        for lane, total in zip(self.lanes, self.totals, strict=True):
            k.store(factors, lane, 1 / divisor(total, self.variant.undefined_rows))
        with (
            k.loop("lane", self.queries, step=tile.lanes) as lane,
            k.loop("c", k.argument("width"), step=tile.lanes) as c,
        ):
            columns = (sums, start + c * tile.width + lane, tile.width)
            transpose(k, tile.lanes, columns, (square, 0, tile.lanes))
            with k.loop("r", ir.minimum(tile.lanes, self.queries - lane)) as r:
                factor = k.let("factor", ir.load(factors, lane + r))
                row = k.mutable("row", ir.load(square, r * tile.lanes, tile.lanes) * factor)
                if self.variant.undefined_rows == "zero":
                    with k.when(ir.unequal(factor, factor)):
                        self._weigh_by_zero(row, c)
                offsets = fusion.offsets(k, [*self.batch, self.first + lane + r, c])
                fusion.store(k, row, offsets, lanes_below(c, tile.lanes, k.argument("width")))

    def _weigh_by_zero(self, row: ir.Var, column: ir.Expr) -> None:
        """The sum is 0, unless a value is not finite."""
        k = self.k
        k.assign(row, 0)
        with k.loop("key", k.argument("key_count")) as key:
            k.assign(
                row, row + 0 * self._read(self.variant.values, key, column, k.argument("width"))
            )

    def _multiply_keys(self, count: ir.Expr) -> None:
        k, tile = self.k, self.tile
        keys, key_start = self._scratch("staged_keys")
        scores, start = self._scratch("scores")
        with k.loop("row", count, step=tile.rows) as first:
            rows = [
                k.let("row", key_start + ir.minimum(first + r, count - 1) * k.argument("key_pitch"))
                for r in range(tile.rows)
            ]
            sums = micro.new_sums(k, tile, tile.rows)
            queries = self._scratch("staged_queries")
            micro.multiply_add(k, tile, sums, keys, rows, *queries, k.argument("depth"))
            micro.store_sums(k, tile, sums, scores, k.let("at", start + first * tile.width))

    def _mask_and_find_largest(self, first_key: ir.Expr, count: ir.Expr) -> None:
        """A NaN is passed over here, and spoils its row's total later."""
        k, tile, mask = self.k, self.tile, self.variant.mask
        scores, start = self._scratch("scores")
        if mask:
            self._stage_columns(mask, "staged_mask", first_key, count)
        with k.loop("key", count) as key:
            for lane, largest in zip(self.lanes, self.largest, strict=True):
                at = key * tile.width + lane
                score = ir.load(scores, start + at, tile.lanes)
                if mask:
                    staged, mask_start = self._scratch("staged_mask")
                    entry = ir.load(staged, mask_start + at, tile.lanes)
                    score = masked(k, score, entry, mask.access.scalar)
                if self.variant.is_causal:
                    is_early = lanes_below(self.first + lane, tile.lanes, first_key + key)
                    score = ir.select(is_early, -math.inf, score)
                score = k.let("score", score)
                if mask or self.variant.is_causal:
                    k.store(scores, start + at, score)
                k.assign(largest, ir.select(score > largest, score, largest))

    def _exponentiate(
        self, count: ir.Expr, references: list[ir.Expr], decays: list[ir.Expr]
    ) -> None:
        k, tile = self.k, self.tile
        scores, start = self._scratch("scores")
        parts = [k.mutable("part", ir.Const(0, tile.type)) for _ in self.lanes]
        with k.loop("key", count) as key:
            for lane, reference, part in zip(self.lanes, references, parts, strict=True):
                at = start + key * tile.width + lane
                weight = k.let("weight", quick_exp(ir.load(scores, at, tile.lanes) - reference))
                k.store(scores, at, weight)
                k.assign(part, part + weight)
        for total, decay, part in zip(self.totals, decays, parts, strict=True):
            k.assign(total, ir.fma(total, decay, part))

    def _multiply_values(self, count: ir.Expr, decays: list[ir.Expr]) -> None:
        """A row of the microkernel is a column of the values, and a step is one key."""
        k, tile = self.k, self.tile
        values, value_start = self._scratch("staged_values")
        carried, start = self._scratch("sums")
        with k.loop("column", k.argument("width"), step=tile.rows) as first:
            sums = micro.new_sums(k, tile, tile.rows)
            rows = [value_start + first + r for r in range(tile.rows)]
            micro.multiply_add(
                k, tile, sums, values, rows, *self._scratch("scores"), count,
                column=lambda key: key * k.argument("value_pitch"),
            )  # fmt: skip
            for r, row in enumerate(sums):
                for lane, total, decay in zip(self.lanes, row, decays, strict=True):
                    at = start + (first + r) * tile.width + lane
                    k.store(carried, at, ir.fma(ir.load(carried, at, tile.lanes), decay, total))

    def _stage_columns(
        self,
        source: Source,
        name: str,
        first: ir.Value,
        count: ir.Expr,
        factor: ir.Expr | None = None,
    ) -> None:
        """Stages `count` columns of the queries' rows of `source`, as the steps of a panel."""
        k, tile = self.k, self.tile
        staged, start = self._scratch(name)
        with (
            k.loop("lane", tile.width, step=tile.lanes) as lane,
            k.loop("c", count, step=tile.lanes) as c,
        ):
            at = k.let("at", start + c * tile.width + lane)
            with k.loop("r", tile.lanes) as r:
                query = self.first + ir.minimum(lane + r, self.queries - 1)
                line = self._read(source, query, first + c, first + count)
                k.store(staged, at + r * tile.width, line if factor is None else line * factor)
            transpose(k, tile.lanes, (staged, at, tile.width), (staged, at, tile.width))

    def _read(self, source: Source, row: ir.Expr, column: ir.Expr, end: ir.Expr) -> ir.Expr:
        at = ir.dot([*self.batch, row, column], source.strides(self.k))
        mask = lanes_below(column, self.tile.lanes, end)
        return source.read(self.k, at, self.tile.type, lanes_mask=mask)

    def _scratch(self, name: str) -> tuple[ir.Buffer, ir.Expr]:
        """A scratch buffer, and where this worker's part of it starts."""
        return self.k.buffer(name, self.tile.scalar), self.worker * self.k.argument(f"{name}_size")
