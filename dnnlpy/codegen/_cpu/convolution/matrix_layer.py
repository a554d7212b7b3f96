"""A direct convolution on AMX, with its strategy chosen."""

import dataclasses
from collections.abc import Iterator

from .... import _sizes as sizes
from ...._problems.problem import Conv
from ..._plan import Tensors, ceil_div, round_up
from ..._target import Target
from ..matrix import steps
from ..matrix.registers import ROW_BYTES, SIDE
from ..shared import cuts, jobs
from ..shared.microkernel import Tile
from ..shared.pack import pack
from ..shared.patch import Patch
from ..shared.walk import Lattice
from .direct_layer import DirectLayer, reads_in_place, variant_of
from .matrix_layout import Runs, box_of, flat_patch, last_band

_HALF_PANEL_SHARE = 0.7  # of the time of a whole one, since it loads as many rows
_COPY_CYCLES = 4  # for each cache line


@dataclasses.dataclass(frozen=True)
class MatrixLayer(DirectLayer):
    runs: Runs

    @staticmethod
    def of(
        problem: Conv, tensors: Tensors, target: Target, tile: Tile, runs: Runs
    ) -> "MatrixLayer":
        words = runs.steps.run_words
        # Floats are packed tap by tap, also where a run is a row of taps.
        segment = 0 if runs.merged and tile.scalar.is_float else words
        packing = pack(tensors, tile, runs.merged, problem.out_channels, target, segment)
        variant = variant_of(problem, tensors, target, tile, runs.merged)
        is_filled = _filled(problem, tile, runs) > problem.groups * problem.in_channels
        variant = variant._replace(ragged_channels=variant.ragged_channels or is_filled)
        lattice = Lattice.of(problem.batch, problem.axes, problem.transposed)
        return MatrixLayer(problem, tensors, lattice, variant, packing, words, runs)

    def slicings(self) -> Iterator[DirectLayer]:
        """For very many cores, each half is a panel of its own."""
        yield self
        tile = self.variant.tile._replace(vectors=1)
        ragged = self.problem.out_channels % tile.width != 0
        variant = self.variant._replace(tile=tile, ragged_panels=ragged)
        yield dataclasses.replace(self, variant=variant)

    def budgets(self, most: int) -> Iterator[int]:
        """A layer has few jobs, so a number that the cores share evenly must not be passed over."""
        return cuts.smaller(most, self.variant.tile.rows, eighths=7)

    def box(self, budget: int) -> tuple[int, ...]:
        return box_of(self.lattice, budget)

    def chunks(self, pixels: int) -> Iterator[int]:
        """Two panels of bytes share a cache line of the result, which two cores should not."""
        sharing = 2 if self.tensors["dst"].dtype.itemsize == 1 else 1
        most = round_up(ceil_div(jobs.JOB_CYCLES, int(self.panel_cycles(pixels))), sharing)
        for count in cuts.smaller(most):
            yield jobs.even_part(self.panels, count, min(sharing, count))

    def panel_cycles(self, pixels: int) -> float:
        tile = self.variant.tile
        share = 1 if tile.vectors == 2 else _HALF_PANEL_SHARE
        return share * steps.panel_cycles(pixels, self.runs.all_steps, tile.products)

    def staging_cycles(self, box: tuple[int, ...]) -> int:
        """A source that is read in place takes as long to arrive from other caches."""
        tile = self.variant.tile
        if tile.in_parts:
            return self.patch(box).size // tile.lanes * steps.SPLIT_CYCLES
        return self.patch(box).size * tile.staged.size // ROW_BYTES * _COPY_CYCLES

    def patch(self, box: tuple[int, ...]) -> Patch:
        tile = self.variant.tile
        pixel = _filled(self.problem, tile, self.runs)
        if not self.runs.merged:
            pixel = steps.row_pitch(pixel * tile.staged.size) // tile.staged.size
        return flat_patch(self.lattice.seen_by(box), box, pixel, self.runs.merged)

    @property
    def can_read_in_place(self) -> bool:
        """Whether it could, given a source whose pixels are evenly spaced."""
        problem, tile = self.problem, self.variant.tile
        return (
            reads_in_place(problem, self.variant.src, tile)
            and all(axis.stride == 1 for axis in problem.axes)
            and self.words * tile.depth == problem.in_channels
        )

    def arguments(self, box: tuple[int, ...]) -> dict[str, int | float]:
        problem, tile = self.problem, self.variant.tile
        src = self.tensors["src"]
        in_place, last = last_band(problem, src) if self.can_read_in_place else (0, 0)
        needs_alignment = (
            self.runs.steps.words == SIDE and problem.out_channels >= steps.ALIGNING_COLUMNS
        )
        if needs_alignment:
            in_place *= sizes.equal(src.strides[-1] * src.dtype.itemsize % ROW_BYTES, 0)
        return super().arguments(box) | {
            "in_place": in_place,
            "last_band": last,
            "needs_alignment": int(needs_alignment),
            "filled": _filled(problem, tile, self.runs),
            "step_words": self.runs.steps.words,
            "run_steps": self.runs.steps.number,
            "patch_part_size": self._patch_size(box) // tile.stored_parts,
            "packed_part_size": self.packing.part_size,
        }

    def _patch_size(self, box: tuple[int, ...]) -> int:
        return super()._patch_size(box) * self.variant.tile.stored_parts


def _filled(problem: Conv, tile: Tile, runs: Runs) -> int:
    """How many elements of a pixel are staged. Whatever follows bytes is multiplied by zeros."""
    if tile.scalar.is_float and problem.groups == 1 and not runs.merged:
        return runs.steps.run_words * tile.depth
    return tile.padded(problem.groups * problem.in_channels)
