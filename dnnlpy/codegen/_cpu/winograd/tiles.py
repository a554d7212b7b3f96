"""What the stages of a Winograd kernel share: its variant, and where a block's tiles lie.

A tile is a small box of results that one transform gives. Its transform has a number of points,
and each point is one product over the channels.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ....ir import _dsl as ir
from ..._bilinear import Bilinear, Form, minimal_filter
from ..._epilogue import Fusion
from ..._instructions import Instruction
from ..._plan import round_up
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.source import Source, lanes_below
from .weights import WeightTransform

STAGGER = 16  # words between rows that would otherwise share their cache sets

_Count = TypeVar("_Count", int, ir.Expr)


class WinogradVariant(NamedTuple):
    forms: tuple[Form, ...]
    tile: Tile  # the microkernel's, whose rows are Winograd's tiles
    slices: int  # the width of a packed panel, in tile widths
    src: Source
    weights: Source
    fusion: Fusion
    ragged_channels: bool  # the source's channels do not fill the last vector
    ragged_panels: bool  # the result's channels do not fill the last panel
    weights_run: str  # as `WeightTransform.run`
    fused: bool  # it transforms the weights itself, and needs no packed ones
    pairs: Instruction | None = None  # multiplies 16-bit integers, if the products are scaled
    dilated: bool = False  # a tile's results, and its source's elements, lie a dilation apart

    @property
    def needs_patch(self) -> bool:
        """Whether the source is in planes, and neighbouring tiles can share a copy of it."""
        return not (self.src.is_dense or self.dilated)

    @property
    def weight_transform(self) -> WeightTransform:
        tile = self.tile._replace(rows=0)
        return WeightTransform(self.forms, tile, self.weights, self.weights_run, self.ragged_panels)

    @property
    def product_tile(self) -> Tile:
        """`tile` has the float32 of the transforms, and this the products' own types."""
        return self.tile._replace(instruction=self.pairs) if self.pairs else self.tile

    @property
    def filters(self) -> list[Bilinear]:
        return [minimal_filter(*form) for form in self.forms]

    @property
    def results(self) -> list[int]:
        return [form.results for form in self.forms]

    @property
    def points(self) -> list[int]:
        return [each.products for each in self.filters]

    @property
    def stored_points(self) -> list[int]:
        """The points that have weights of their own. Later ones share the last of these."""
        return [len(each.weights) for each in self.filters]

    @property
    def products_pitch(self) -> int:
        """Between the products of two tiles."""
        return round_up(math.prod(self.points) * self.tile.width, 2 * STAGGER) + STAGGER

    def windows(self, tiles: _Count) -> list[int | _Count]:
        """The extents of the source that a run of so many tiles reads."""
        *outer, last = (form.span for form in self.forms)
        return [*outer, (tiles - 1) * self.forms[-1].advance + last]


class TileRun(NamedTuple):
    """Tiles that follow each other along a row. A dilated tile is a run of its own."""

    first: ir.Expr  # the first one's number in the block
    length: ir.Expr
    corner: list[ir.Expr]  # the first result's place in the batch and along each axis
    following: list[ir.Expr]  # the next run's corner, or after the block's last run its own


@dataclass(frozen=True)
class TileBlock:
    """`count` tiles from number `first` on, in row-major order, in one group of channels."""

    k: ir.Builder
    variant: WinogradVariant
    worker: ir.Expr
    group: ir.Expr
    first: ir.Expr
    count: ir.Expr

    def arguments(self, name: str) -> list[ir.Expr]:
        """One for each spatial axis."""
        return self.k.arguments(name, len(self.variant.forms))

    @property
    def dilations(self) -> list[ir.Expr]:
        if self.variant.dilated:
            return self.arguments("axis_dilation")
        return [ir.index(1)] * len(self.variant.forms)

    def stepped(self, start: list[ir.Expr], steps: list[ir.Expr]) -> list[ir.Expr]:
        """The spatial coordinates of a tile's result or element, from those of its first one."""
        return [x + i * d for x, i, d in zip(start, steps, self.dilations, strict=True)]

    @contextmanager
    def runs(self) -> Iterator[TileRun]:
        k = self.k
        tiles = k.arguments("tiles", len(self.variant.forms) + 1)
        done = k.mutable("done", 0)
        with k.repeat_while(done < self.count):
            places = jobs.unflatten(k, self.first + done, tiles)
            in_row = ir.minimum(self.count - done, tiles[-1] - places[-1])
            length = ir.index(1) if self.variant.dilated else k.let("length", in_row)
            after = self.first + ir.minimum(done + length, self.count - 1)
            corners = map(self._corner_at, (places, jobs.unflatten(k, after, tiles)))
            yield TileRun(k.let("first_tile", done), length, *corners)
            k.assign(done, done + length)

    def _corner_at(self, places: list[ir.Expr]) -> list[ir.Expr]:
        """From a tile's number along the batch and each axis."""
        parts = zip(places[1:], self.variant.results, self.dilations, strict=True)
        firsts = [(at - at % d) * size + at % d for at, size, d in parts]
        return [self.k.let("corner", at) for at in (places[0], *firsts)]

    def step_to_next(self, run: TileRun, t: ir.Expr) -> list[ir.Expr]:
        """How many results along each axis the next tile lies from the run's tile `t`."""
        within = [*(0 for _ in run.corner[1:]), self.variant.results[-1]]
        parts = zip(within, run.following, self.corner(run, t), strict=True)
        return [ir.select(t + 1 < run.length, step, to - at) for step, to, at in parts]

    def corner(self, run: TileRun, t: ir.Expr) -> list[ir.Expr]:
        """The first result of the run's tile `t`."""
        *outer, left = run.corner
        return [*outer, self.k.let("corner", left + t * self.variant.results[-1])]

    def origin(self, corner: list[ir.Expr]) -> list[ir.Expr]:
        """The spatial coordinates at which a tile's source starts. Padding lies below 0."""
        parts = zip(corner[1:], self.variant.forms, self.arguments("axis_before"), strict=True)
        return [first * form.stride - before for first, form, before in parts]

    def results_within(self, corner: list[ir.Expr], tiles: ir.Value = 1) -> list[ir.Expr]:
        """How many results a run of so many tiles has along each axis, within the array."""
        *outer, last = self.variant.results
        parts = zip(self.arguments("axis_dst"), corner[1:], self.dilations, strict=True)
        left = [(extent - first - 1) // d + 1 for extent, first, d in parts]
        return list(map(ir.minimum, [*outer, tiles * last], left))

    def read(self, corner: list[ir.Expr], element: list[ir.Expr], channel: ir.Expr) -> ir.Expr:
        """A vector of channels at one element of a tile's source, which may lie in the padding."""
        k = self.k
        src = self.variant.src
        spatial = self.stepped(self.origin(corner), element)
        spatial, is_real = src.locate(k, spatial, self.arguments("axis_src"))
        position = [corner[0], self.group * k.argument("in_channels") + channel, *spatial]
        at = ir.dot(position, src.strides(k))
        return src.read(k, at, self.variant.tile.type, 0, self.channel_mask(channel), is_real)

    def is_real_row(self, corner: list[ir.Expr], row: list[ir.Expr]) -> ir.Expr:
        """Whether a row of a tile's source, along the last axis, has no padding."""
        ends = (ir.index(0), ir.index(self.variant.forms[-1].span - 1))
        first, last = (self.stepped(self.origin(corner), [*row, end]) for end in ends)
        parts = zip(first, last, self.arguments("axis_src"), strict=True)
        return ir.all_of((low >= 0) & (high < extent) for low, high, extent in parts)

    def source_at(self, corner: list[ir.Expr], element: list[ir.Expr], channel: ir.Expr) -> ir.Expr:
        """The offset of an element of a tile's source that is not padding."""
        spatial = self.stepped(self.origin(corner), element)
        position = [corner[0], self.group * self.k.argument("in_channels") + channel, *spatial]
        return ir.dot(position, self.variant.src.strides(self.k))

    def channel_mask(self, channel: ir.Expr) -> ir.Expr:
        end = self.k.argument("in_channels")
        return lanes_below(channel, self.variant.tile.lanes, end, self.variant.ragged_channels)

    def column_mask(self, column: ir.Expr) -> ir.Expr:
        end = self.k.argument("out_channels")
        return lanes_below(column, self.variant.tile.lanes, end, self.variant.ragged_panels)

    def transformed(self, number: ir.Expr, point: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        """Where this worker keeps the channels of one tile's source at one point."""
        k = self.k
        buffer = k.buffer("transformed", self.variant.product_tile.staged)
        start = self.worker * k.argument("transformed_size")
        return buffer, start + point * k.argument("point_pitch") + number * k.argument("pitch")

    def products(self, number: ir.Expr, point: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        """Where it keeps their products with one panel.

        A tile's points lie together. The scattered stores then fall among the multiply-adds, which
        hide them, and the transform reads one run.
        """
        k = self.k
        tile = self.variant.product_tile
        start = self.worker * k.argument("products_size") + number * self.variant.products_pitch
        return k.buffer("products", tile.scalar), start + point * tile.width

    def number_of(self, point: list[ir.Expr]) -> ir.Expr:
        return jobs.flatten(point, self.variant.points)
