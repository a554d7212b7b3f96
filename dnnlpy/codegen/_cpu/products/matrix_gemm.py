"""Plans matmul and brgemm on AMX. `matrix_gemm_kernel.py` writes the kernel.

A sum is a list of *pieces*: a stretch of the inner axis in one of the terms. A *round* adds as many
pieces in the tile registers as make a long enough sum. Most products take one round of one piece.
"""

import math
from typing import NamedTuple

from .... import _sizes as sizes
from ...._problems.problem import Gemm
from ...._problems.types import F32
from ..._epilogue import parameter_values
from ..._long_sums import BLOCKS_PER_CARRY
from ..._plan import Plan, Tensors, ceil_div, is_ragged, numbered, round_up, stride_values
from ..._target import Target
from ..matrix import steps
from ..matrix.registers import ROW_BYTES, SIDE
from ..shared import jobs, weight_sums
from ..shared.microkernel import Tile
from ..shared.pack import pack_matrices
from .gemm_blocks import GemmVariant
from .matrix_gemm_kernel import MAX_ROWS, kernel

_ROUND_STEPS = 64  # so many round a sum no more often than the vector kernel's blocks do
_PARTS_WORDS = 512  # in a round; a job's three parts of them fill most of the second-level cache
_MIN_ROWS = 256  # of a job, if there are as many; fewer would wait for their weights
_MAX_PANELS = 16  # of a job of several rounds, whose partial sums so stay cached
_MIN_JOB_CYCLES = 2**13


class _Rounds(NamedTuple):
    """These are kernel arguments. They follow from the inner length and the terms alone."""

    depth: int  # words in a piece, but for a term's last
    steps_per_term: int  # as in the vector kernel, whose steps are the pieces
    steps: int
    round_pieces: int
    rounds: int

    @classmethod
    def of(cls, problem: Gemm, tile: Tile) -> "_Rounds":
        words = ceil_div(problem.k, tile.depth)
        most = SIDE * _ROUND_STEPS
        if tile.in_parts:  # beside partial sums, the cache has room for fewer
            most = sizes.choose(
                sizes.less(_PARTS_WORDS, words), _PARTS_WORDS * 3 // 4, _PARTS_WORDS
            )
        depth = jobs.even_part(words, most, SIDE)
        per_term = sizes.maximum(ceil_div(words, depth), 1)
        pieces = ceil_div(words, depth) * (1 if problem.terms is None else problem.terms)
        together = jobs.even_part(pieces, most // depth)
        return cls(depth, per_term, pieces, together, sizes.maximum(ceil_div(pieces, together), 1))

    @property
    def words(self) -> int:
        """In one round."""
        return self.round_pieces * self.depth


def plan(problem: Gemm, tensors: Tensors, target: Target, tile: Tile, reused: bool) -> Plan | None:
    """None where the vectors' `tile` is the faster way."""
    chosen = _tile_of(problem, tensors, target, tile)
    if chosen is None:
        return None
    tile = chosen
    words = ceil_div(problem.k, tile.depth)
    padded = round_up(words, SIDE)
    packing, values = pack_matrices(tensors, tile, target, padded) if reused else (None, {})
    if tile.in_parts and packing is None:  # splitting B in every call would undo the gain
        return None
    variant = _variant(problem, tensors, tile, target, packed=packing is not None)
    rounds = _Rounds.of(problem, tile)
    rows, panels = _cut(problem, tile, target, rounds, packed=packing is not None)
    chunks, bands = ceil_div(tile.panels(problem.n), panels), ceil_div(problem.m, rows)
    counts = (*problem.batch, chunks, bands) if variant.b else (*problem.batch, bands, chunks)

    pitch = (rounds.words + SIDE * sizes.equal(rounds.words % (4 * SIDE), 0)) * tile.depth
    patch_part = (rows + SIDE) * pitch
    partial = rows * panels * tile.width * sizes.less(1, rounds.rounds)
    elements = {
        "patch": patch_part * tile.stored_parts,
        "block": (rounds.words + 1) * panels * tile.width if variant.b else 0,
        "partial": partial,
        "totals": partial * sizes.less(BLOCKS_PER_CARRY, rounds.rounds) * tile.scalar.is_float,
    }
    values |= stride_values(tensors) | numbered("count", counts) | rounds._asdict()
    values |= {"m": problem.m, "n": problem.n, "inner": problem.k, "rows": rows, "panels": panels}
    values |= {"words": words, "padded_words": padded, "pitch": pitch}
    values |= {
        "patch_part_size": patch_part,
        "packed_part_size": packing.part_size if packing else 0,
    }
    values |= _placement(problem, tensors, tile)
    values |= {f"{name}_size": size for name, size in elements.items()}
    arguments = values | parameter_values(problem.epilogue)
    run = jobs.launch(kernel(variant), arguments, math.prod(counts), target)
    scratch = {
        name: run.groups[0] * size * (tile.staged if name == "patch" else tile.scalar).size
        for name, size in elements.items()
    }
    made = Plan(f"{target.path}:brgemm{tile.suffix}", (run,), scratch)
    if packing is None:
        return made
    if not variant.a.is_compensated(tile.instruction):
        return packing.before(made)
    return weight_sums.after_packing(packing.before(made), packing, tile.packed, target)


def _tile_of(problem: Gemm, tensors: Tensors, target: Target, tile: Tile) -> Tile | None:
    """Only a model may choose by its rows. An object keeps its packed weights for any number."""
    m, n, k = sizes.typical((problem.m, problem.n, problem.k))
    in_floats = tensors["src"].dtype == tensors["weights"].dtype == F32
    if in_floats and "amx_parts" in target.features and problem.admits_parts:
        tile = Tile.in_bfloat16_parts(target, is_coarse=problem.algorithm == "fast")
        layer = steps.LayerSizes(m, n, k, ceil_div(k, tile.matrix_depth), split=m * k, slots=m)
        return tile if layer.gains_by_parts(tile.products) else None
    tile = tile.on_matrix_unit(target)
    words = ceil_div(k, tile.depth)
    is_faster = n >= steps.MIN_COLUMNS and steps.beats_vectors(words, ceil_div(words, SIDE))
    return tile if tile.matrix and is_faster else None


def _variant(
    problem: Gemm, tensors: Tensors, tile: Tile, target: Target, packed: bool
) -> GemmVariant:
    variant = GemmVariant.of(problem, tensors, tile, target, packed)
    by_columns = tensors["src"].strides[-2] == 1 and not variant.a.is_dense
    return variant._replace(
        staged=True,
        ragged_k=is_ragged(problem.k, tile.matrix_depth),
        a_by_columns=by_columns and tile.takes_float_pairs and not tile.in_parts,
    )


def _placement(problem: Gemm, tensors: Tensors, tile: Tile) -> dict[str, int]:
    """The arguments that say whether the kernel may read A where it lies."""
    src = tensors["src"]
    spacing = src.strides[-2]
    has_whole_steps = sizes.equal(problem.k % tile.matrix_depth, 0)
    in_place = has_whole_steps * sizes.less(SIDE - 1, problem.m) * sizes.less(0, spacing)
    needs_alignment = sizes.less(steps.ALIGNING_COLUMNS - 1, problem.n)
    is_aligned = sizes.equal(spacing * src.dtype.itemsize % ROW_BYTES, 0)
    in_place *= sizes.maximum(is_aligned, 1 - needs_alignment)
    last_band = (problem.m - SIDE) * spacing
    return {"in_place": in_place, "needs_alignment": needs_alignment, "last_band": last_band}


def _cut(
    problem: Gemm, tile: Tile, target: Target, rounds: _Rounds, packed: bool
) -> tuple[int, int]:
    """A job's rows and panels. Cores share the panels first, so each weight is read once."""
    fitting = target.cache_bytes // 4 // (4 * rounds.words * tile.stored_parts)  # rows, or columns
    most_rows = sizes.minimum(sizes.maximum(fitting, _MIN_ROWS), MAX_ROWS)
    rows = jobs.even_part(problem.m, most_rows, SIDE)
    usual_rows, usual_words = sizes.typical((rows, rounds.words))
    panel_cycles = math.ceil(steps.panel_cycles(usual_rows, usual_words // SIDE, tile.products))
    # A job stages A once for each round, and packs B once for all the jobs that follow on it.
    most_panels = max(ceil_div(jobs.JOB_CYCLES, panel_cycles), 2)
    most_panels = sizes.choose(sizes.less(1, rounds.rounds), _MAX_PANELS, most_panels)
    if not packed:
        most_panels = sizes.maximum(fitting // tile.width, 1)
    panels = sizes.maximum(tile.panels(problem.n), 1)
    cycles = panel_cycles * panels * ceil_div(problem.m, rows) * rounds.rounds
    cores = ceil_div(target.compute_units, sizes.maximum(math.prod(problem.batch), 1))
    cores = sizes.maximum(sizes.minimum(cores, cycles // _MIN_JOB_CYCLES), 1)
    chunk = ceil_div(panels, round_up(ceil_div(panels, most_panels), cores))
    bands = ceil_div(cores, ceil_div(panels, chunk))
    return sizes.minimum(
        rows, jobs.even_part(problem.m, ceil_div(problem.m, bands) + SIDE - 1, SIDE)
    ), chunk
