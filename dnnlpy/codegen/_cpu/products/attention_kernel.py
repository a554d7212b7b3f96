"""The kernel of attention: two products on the microkernel, around a running softmax.

A job is one panel of queries, which lie along the lanes. So the softmax needs no work across
lanes, and the keys and values are the microkernel's rows, which need no packing.

On bfloat16, a word holds two columns of a query or a key. In the second product it holds two keys'
weights or values. That rounds the weights to bfloat16, so only a result of that type gets it.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._attention import divisor, masked, reference_score
from ..._epilogue import Fusion
from ..._math import quick_exp
from ..._recipe import kernel_writer
from ..shared import amx, jobs
from ..shared import microkernel as micro
from ..shared.microkernel import Tile
from ..shared.pack import pair
from ..shared.source import Source, lanes_below
from ..shared.transpose import transpose


class AttentionVariant(NamedTuple):
    tile: Tile  # of the keys' product
    value_tile: Tile
    queries: Source
    keys: Source
    values: Source
    mask: Source | None
    is_causal: bool
    undefined_rows: str
    fusion: Fusion


@kernel_writer
def kernel(variant: AttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention")
    worker = jobs.worker(k)
    batch_shape = k.arguments("batch", variant.fusion.lane_axis - 1)
    keeps_all = ir.unequal(k.argument("keeps_all"), 0)
    staged_matrix = k.mutable("staged_matrix", -1)
    kept_keys = k.mutable("kept_keys", 0)
    with jobs.each_job(k, worker) as job:
        matrix, panel = jobs.unflatten(k, job, (0, k.argument("panels")))
        batch = jobs.unflatten(k, matrix, batch_shape) if batch_shape else []
        k.assign(kept_keys, ir.select(ir.equal(staged_matrix, matrix), kept_keys, 0))
        k.assign(staged_matrix, matrix)
        stage = QueryPanel(k, variant, worker, batch, k.let("first", panel * variant.tile.width))
        with k.loop("key", stage.key_end, step=k.argument("block")) as first_key:
            count = k.let(
                "count", ir.minimum(k.argument("block"), k.argument("key_count") - first_key)
            )
            slot = k.let("slot", ir.select(keeps_all, first_key, 0))
            with k.when(first_key >= kept_keys):
                stage.stage_keys_and_values(first_key, count, slot)
                k.assign(kept_keys, ir.select(keeps_all, first_key + count, 0))
            seen = k.let("seen", ir.minimum(count, stage.key_end - first_key))
            stage.add_block(first_key, seen, slot)
        stage.finish()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=min(variant.tile.rows, 8) + 3)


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
        self.words = ir.ceil_div(k.argument("depth"), tile.depth)  # of a query or a key
        self.scale = k.argument("scale", tile.scalar)
        self._stage_columns("staged_queries", self.words, self._query_words)
        sums, start = self._scratch("sums")
        with k.loop("i", k.argument("sums_size"), step=tile.lanes) as i:
            k.store(sums, start + i, ir.Const(0, tile.type))

    def stage_keys_and_values(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        """Converts their rows into scratch memory from row `slot` on, padded to whole vectors."""
        k = self.k
        lanes = self.tile.lanes
        keys, start = self._staged("key", slot)
        with k.loop("row", count) as row, k.loop("c", self.words, step=lanes) as c:
            line = self._read_words(self.variant.keys, first_key + row, c)
            k.store(keys, start + row * k.argument("key_pitch") + c, line)
        tile = self.variant.value_tile
        values, start = self._staged("value", slot)
        width = k.argument("width")
        pitch = k.argument("value_pitch")
        steps = k.let("steps", ir.ceil_div(count, tile.depth))
        with k.loop("step", steps) as step, k.loop("c", width, step=lanes) as c:
            key = step * tile.depth
            line = self._read(self.variant.values, first_key + key, c, width)
            if tile.takes_float_pairs:
                end = ir.select(key + 1 < count, width, 0)
                line = pair(line, self._read(self.variant.values, first_key + key + 1, c, end))
            k.store(values, start + step * pitch + c, line)
        if tile.matrix:  # AMX wants the steps of a row side by side
            with k.loop("step", steps, step=lanes) as step, k.loop("c", width, step=lanes) as c:
                square = values, k.let("at", start + step * pitch + c), pitch
                transpose(k, lanes, square, square)

    def add_block(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        self._multiply_keys(count, slot)
        earlier = [self.k.let("earlier", largest) for largest in self.largest]
        self._mask_and_find_largest(first_key, count)
        references = [self.k.let("reference", reference_score(each)) for each in self.largest]
        pairs = zip(earlier, references, strict=True)
        decays = [self.k.let("decay", quick_exp(old - new)) for old, new in pairs]
        self._exponentiate(count, references, decays)
        self._multiply_values(count, slot, decays)

    def finish(self) -> None:
        """Divides the sums by their totals, and transposes them into the rows of the result."""
        k, tile, fusion = self.k, self.tile, self.variant.fusion
        sums, start = self._scratch("sums")
        square = k.allocate("square", tile.scalar, tile.lanes * tile.lanes)
        factors = k.allocate("factors", tile.scalar, tile.width)
        for first, total in zip(self.lanes, self.totals, strict=True):
            k.store(factors, first, 1 / divisor(total, self.variant.undefined_rows))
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

    def _multiply_keys(self, count: ir.Expr, slot: ir.Expr) -> None:
        k = self.k
        tile = self.tile
        keys, key_start = self._staged("key", slot)
        scores, start = self._scratch("scores")

        def row(key: ir.Expr) -> ir.Expr:
            return key_start + ir.minimum(key, count - 1) * k.argument("key_pitch")

        def take(key: ir.Expr, sums: list[ir.Var]) -> None:
            for lane, total in zip(self.lanes, sums, strict=True):
                score = total * self.scale if tile.takes_float_pairs else total
                k.store(scores, start + key * tile.width + lane, score)

        queries, panel = self._scratch("staged_queries")
        operands = amx.AmxOperands(keys, row, queries, tile.width)
        _product(k, tile, operands, panel, self.words, count, take)

    def _mask_and_find_largest(self, first_key: ir.Expr, count: ir.Expr) -> None:
        """A NaN is passed over here, and spoils its row's total later."""
        k, tile, mask = self.k, self.tile, self.variant.mask
        scores, start = self._scratch("scores")
        if mask:
            end = first_key + count
            self._stage_columns(
                "staged_mask", count, lambda query, c: self._read(mask, query, first_key + c, end)
            )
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
        """Turns the scores into the panel of the second product, in place."""
        k = self.k
        tile = self.variant.value_tile
        scores, start = self._scratch("scores")
        with k.when(count % tile.depth > 0):  # a key of no weight fills the last pair
            for lane in self.lanes:
                k.store(scores, start + count * tile.width + lane, ir.Const(-math.inf, tile.type))
        parts = [k.mutable("part", ir.Const(0, tile.type)) for _ in self.lanes]
        with k.loop("step", ir.ceil_div(count, tile.depth)) as step:
            for lane, reference, part in zip(self.lanes, references, parts, strict=True):
                weights = []
                for i in range(tile.depth):
                    at = start + (step * tile.depth + i) * tile.width + lane
                    weight = k.let("weight", quick_exp(ir.load(scores, at, tile.lanes) - reference))
                    weights.append(_to_bfloat16(k, weight) if tile.takes_float_pairs else weight)
                word = pair(*weights) if tile.takes_float_pairs else weights[0]
                k.store(scores, start + step * tile.width + lane, word)
                k.assign(part, part + sum(weights[1:], start=weights[0]))
        for total, decay, part in zip(self.totals, decays, parts, strict=True):
            k.assign(total, ir.fma(total, decay, part))

    def _multiply_values(self, count: ir.Expr, slot: ir.Expr, decays: list[ir.Expr]) -> None:
        """A row of the microkernel is a column of the values, and a step is a key or two."""
        k = self.k
        tile = self.variant.value_tile
        values, value_start = self._staged("value", slot)
        carried, start = self._scratch("sums")
        pitch = k.argument("value_pitch")

        def row(column: ir.Expr) -> ir.Expr:
            within = column % tile.lanes  # for AMX, each square has been transposed
            return value_start + (column - within + within * pitch if tile.matrix else column)

        def take(column: ir.Expr, sums: list[ir.Var]) -> None:
            for lane, total, decay in zip(self.lanes, sums, decays, strict=True):
                at = start + column * tile.width + lane
                k.store(carried, at, ir.fma(ir.load(carried, at, tile.lanes), decay, total))

        weights, panel = self._scratch("scores")
        operands = amx.AmxOperands(values, row, weights, tile.width, lambda step: step * pitch)
        steps = k.let("steps", ir.ceil_div(count, tile.depth))
        _product(k, tile, operands, panel, steps, k.argument("width"), take)

    def _stage_columns(
        self, name: str, count: ir.Expr, read: Callable[[ir.Expr, ir.Expr], ir.Expr]
    ) -> None:
        """Stages `count` words for each query, as a panel's steps. `read` gives a vector."""
        k = self.k
        tile = self.tile
        staged, start = self._scratch(name)
        with (
            k.loop("lane", tile.width, step=tile.lanes) as lane,
            k.loop("c", count, step=tile.lanes) as c,
        ):
            at = k.let("at", start + c * tile.width + lane)
            with k.loop("r", tile.lanes) as r:
                query = self.first + ir.minimum(lane + r, self.queries - 1)
                k.store(staged, at + r * tile.width, read(query, c))
            transpose(k, tile.lanes, (staged, at, tile.width), (staged, at, tile.width))

    def _query_words(self, query: ir.Expr, first: ir.Expr) -> ir.Expr:
        """Halves would be rounded if they were scaled, so their scores are scaled instead."""
        words = self._read_words(self.variant.queries, query, first)
        return words if self.tile.takes_float_pairs else words * self.scale

    def _read_words(self, source: Source, row: ir.Expr, first: ir.Expr) -> ir.Expr:
        """A vector of the words of a query or a key."""
        tile = self.tile
        depth = self.k.argument("depth")
        if not tile.takes_float_pairs:
            return self._read(source, row, first, depth)
        columns = (first * tile.depth + i * tile.lanes for i in range(tile.depth))
        parts = (self._read(source, row, column, depth, tile.staged) for column in columns)
        words = ir.Type(tile.scalar, tile.lanes // tile.depth)
        return ir.vector(*(ir.bitcast(part, words) for part in parts))

    def _read(
        self,
        source: Source,
        row: ir.Expr,
        column: ir.Expr,
        end: ir.Expr,
        scalar: ir.Scalar | None = None,
    ) -> ir.Expr:
        at = ir.dot([*self.batch, row, column], source.strides(self.k))
        mask = lanes_below(column, self.tile.lanes, end)
        wanted = ir.Type(scalar or self.tile.scalar, self.tile.lanes)
        return source.read(self.k, at, wanted, lanes_mask=mask)

    def _staged(self, name: str, slot: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        """The staged keys or values, and where the block at row `slot` starts."""
        buffer, start = self._scratch(f"staged_{name}s")
        return buffer, self.k.let("start", start + slot * self.k.argument(f"{name}_pitch"))

    def _scratch(self, name: str) -> tuple[ir.Buffer, ir.Expr]:
        """A scratch buffer, and where this worker's part of it starts."""
        return self.k.buffer(name, self.tile.scalar), self.worker * self.k.argument(f"{name}_size")


def _product(
    k: ir.Builder,
    tile: Tile,
    operands: amx.AmxOperands,
    panel: ir.Expr,
    words: ir.Expr,
    rows: ir.Expr,
    take: Callable[[ir.Expr, list[ir.Var]], None],
) -> None:
    """Multiplies so many rows by one panel, and hands each row's number and sums to `take`."""
    a, row, b, _, column = operands
    with amx.registers(k, tile) as registers, k.loop("row", rows, step=tile.rows) as first:
        if registers:
            own = operands._replace(row=lambda r: row(first + r))
            run = amx.AmxRun(ir.index(0), panel, words)
            height = ir.minimum(tile.rows, rows - first)
            with registers.product(own, lambda: nullcontext(run), height) as (r, (totals,)):
                take(first + r, totals)
            return
        starts = [k.let("row", row(first + r)) for r in range(tile.rows)]
        sums = micro.new_sums(k, tile, tile.rows)
        micro.multiply_add(k, tile, sums, a, starts, b, panel, words, column=column)
        for i, totals in enumerate(sums):
            take(first + i, totals)


def _to_bfloat16(k: ir.Builder, weight: ir.Expr) -> ir.Expr:
    """Rounds to eight digits, as Veltkamp's splitting does. The result is still float32."""
    rounded = ir.fma(weight, -(2.0**16), weight * (2.0**16 + 1))
    # A subnormal or a NaN may still have low bits, which would land in the other half of its pair.
    bits = ir.bitcast(rounded, ir.Type(ir.Scalar.U32, weight.type.lanes)) & 0xFFFF0000
    return k.let("rounded", ir.bitcast(bits, weight.type))
