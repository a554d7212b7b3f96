"""The stage of a direct convolution, and what its forms on vectors and on AMX share.

The stage reads a box, multiplies it by panels, and hands the sums to a sink. The box's pixels are
the rows of the product. Sums run over the taps in row-major order, and within a tap over the
channels.
"""

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..shared import jobs, weight_sums
from ..shared import microkernel as micro
from ..shared.microkernel import Tile
from ..shared.pack import PACKED
from ..shared.patch import Stager
from ..shared.source import Source
from ..shared.walk import Walk
from .image_stager import ImageStager
from .sinks import ChannelSink, PlaneSink

MAX_BLOCK = 512  # pixels in a box
MAX_LISTED = 1024  # words in a panel whose places are listed


class DirectVariant(NamedTuple):
    rank: int
    transposed: bool
    tile: Tile
    slices: int  # the weights are packed in panels of so many times the tile's width
    src: Source
    fusion: Fusion
    staged: bool  # the source is copied to a patch first
    merged: bool  # a row of taps is one run of the microkernel, so that few channels fill its loop
    listed: bool  # all the runs are joined into one, through a list of where each word lies
    patch_planes: bool  # the patch keeps a plane for each channel, as the source does
    byte_planes: int  # the source has so many planes of bytes, which are interleaved; or 0
    rgb: bool  # the source has three channels of floats, which are padded to two pairs
    long: bool  # it sums in blocks
    spaced: bool  # a box takes every few results of a row
    ragged_run: bool  # a run is no multiple of the microkernel's unrolling
    ragged_channels: bool  # the source's channels do not fill the last vector
    ragged_panels: bool  # the result's channels do not fill the last panel


class DirectStage(abc.ABC):
    """`read` takes in a box of up to `capacity` pixels, and `compute` then gives its results.

    Between two stages, "src" or "dst" is a buffer that holds only a part of the tensor. The stage
    still works in the whole tensor's coordinates, and adds a `shift` to its offsets in that buffer.
    """

    def __init__(
        self, k: ir.Builder, variant: DirectVariant, worker: ir.Expr, capacity: int
    ) -> None:
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.worker = worker
        self.a = k.buffer("patch" if variant.staged else "src", tile.staged)
        self.b = k.buffer(PACKED, tile.scalar)
        self.pitch = ir.index(tile.packed.width * variant.slices)  # between the words of a panel
        self.words = k.argument("words")
        self.sink: ChannelSink | PlaneSink
        if variant.fusion.along_rows:
            self.sink = PlaneSink(k, variant.fusion, tile, worker, variant.spaced)
        else:
            self.sink = ChannelSink(k, variant.fusion, tile, capacity, variant.ragged_panels)
        self._make_room_for_rows(capacity)
        # A transposed box has its own taps: for each axis their count, and the first one's weight.
        self.taps = k.allocate("taps", ir.Scalar.S64, 2 * variant.rank)
        self.zero = (
            variant.src.staged_zero(k) if variant.src.is_compensated(tile.instruction) else None
        )

    def read(self, box: list[Walk], shift: ir.Value = 0) -> None:
        self._read_rows(box, shift)
        for i, walk in enumerate(box[1:] if self.variant.transposed else ()):
            self.k.store(self.taps, 2 * i, walk.taps)
            self.k.store(self.taps, 2 * i + 1, walk.weight)

    @abc.abstractmethod
    def compute(self, box: list[Walk], panel: ir.Expr, shift: ir.Value = 0) -> None:
        """The results of the box that was read last, in one panel of channels."""

    def compute_panels(self, box: list[Walk], begin: ir.Value, end: ir.Expr) -> None:
        with self.k.loop("panel", end, start=begin) as panel:
            self.compute(box, panel)

    @abc.abstractmethod
    def _make_room_for_rows(self, capacity: int) -> None: ...

    @abc.abstractmethod
    def _read_rows(self, box: list[Walk], shift: ir.Value) -> None:
        """Notes where each pixel lies in A, and has the sink locate it."""

    def _stager(self, shift: ir.Value) -> Stager:
        """For this worker's patch."""
        k = self.k
        start = k.let("start", self.worker * k.argument("patch_size"))
        src = self.variant.src
        channels = k.argument("channels")
        ragged = self.variant.ragged_channels
        return Stager(k, src, ir.index(shift), channels, self.a, start, self.tile.lanes, ragged)

    def _stage(self, box: list[Walk], shift: ir.Value) -> ir.Expr:
        """Copies the box's source to this worker's patch, and returns where that starts."""
        stager = self._stager(shift)
        if self.variant.byte_planes:
            ImageStager(*stager).stage_interleaved(box, self.variant.byte_planes)
        elif self.variant.rgb:
            ImageStager(*stager).stage_rgb(box)
        elif self.variant.patch_planes:
            stager.stage_planes(box)
        else:
            stager.stage(box)
        return stager.start

    def _in_place(self, box: list[Walk]) -> ir.Expr:
        batch, *spatial = (walk.src for walk in box)
        return ir.dot([batch, 0, *spatial], self.variant.src.strides(self.k))

    def _group_of(self, panel: ir.Expr) -> list[ir.Expr]:
        """The panel's group, and its number within that."""
        if self.variant.merged:
            return [ir.index(0), panel]
        return jobs.unflatten(self.k, panel, (0, self.k.argument("group_panels")))

    def _compensation(self, weights: ir.Expr, column: ir.Expr) -> micro.Sums:
        """What the source's zero point adds to the sums of a packed panel, or of its slice."""
        assert self.zero is not None
        k = self.k
        tile = self.tile.packed
        if not self.variant.transposed:
            return weight_sums.compensation(k, tile, self.zero, column)
        sums = micro.new_sums(k, tile, 1)
        with self._runs() as (_, word):  # each box takes its own share of the taps
            at = weights + word * self.pitch
            micro.add_compensation(k, tile, sums, self.zero, self.b, at, self.words, self.pitch)
        return sums

    def _tap_axes(self) -> range:
        """Those along which a sum takes one run for each tap."""
        variant = self.variant
        return range(1, variant.rank + 1 - variant.merged) if variant.staged else range(0)

    def _tap_counts(self) -> list[ir.Expr]:
        if self.variant.transposed:
            return [ir.load(self.taps, 2 * i - 2) for i in self._tap_axes()]
        return [self.k.argument(f"axis_kernel{i}", low=1) for i in self._tap_axes()]

    @contextmanager
    def _runs(self) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Loops over the taps, or rows of taps. Gives their distance in A and first word in B."""
        k = self.k
        variant = self.variant
        axes = self._tap_axes()
        kernels: list[ir.Expr] = [k.argument(f"axis_kernel{i}", low=1) for i in axes]
        with k.loops("tap", self._tap_counts()) as tap:
            distance = k.let("distance", ir.dot(tap, [k.argument(f"tap_pitch{i}") for i in axes]))
            if variant.transposed:
                tap = [
                    ir.load(self.taps, 2 * i - 1) - t * k.argument(f"period{i}")
                    for i, t in zip(axes, tap, strict=True)
                ]
            yield distance, k.let("first_word", jobs.flatten(tap, kernels) * self.words)
