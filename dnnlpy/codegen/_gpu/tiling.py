"""How a product is cut into tiles, and which instruction multiplies them."""

from typing import NamedTuple

from ..._problems.errors import DeviceError
from ..._problems.types import F64, DType
from ...ir import _dsl as ir
from .._bilinear import TILE_NAMES
from .._instructions import Instruction, general
from .._plan import Tensors, ceil_div, round_up
from .._schedule import Schedule, Space
from .._target import Target
from .._types import SCALARS

RUN = 4  # the fewest neighbours in a sum that are loaded together
FRAGMENT_COLUMNS = 8  # a sub-group's instruction takes 8 columns of 32 bytes each
FRAGMENT_BYTES = 32
# Longer sums of floats are taken in blocks. That doubles their registers, so shorter ones are not.
LONGEST_PLAIN_SUM = 8192
USUAL_SUMS = 64  # in a work-item; more leave room for only half as many threads
_SHORTEST_FOR_LARGE_TILES = 1024  # in shorter sums, so few threads cannot hide the loads and stores
_MANY_STEPS = 12  # with a longer epilogue, only the smallest tile builds quickly


def _sub_group(sums: DType, target: Target) -> int:
    return 0 if sums == F64 else target.sub_group  # a block read has no doubles


class Arithmetic(NamedTuple):
    """The instruction of a product, and its sub-group size (0 for the local-memory tile)."""

    instruction: Instruction
    sub_group: int

    @classmethod
    def of(cls, src: DType, weights: DType, sums: DType, target: Target) -> "Arithmetic":
        instruction = target.special_instruction(src, weights)
        if instruction is None or instruction.sums is not SCALARS[sums]:  # a boolean is a byte too
            instruction = general("gpu", SCALARS[sums])
        return cls(instruction, _sub_group(sums, target))

    @classmethod
    def of_product(cls, tensors: Tensors, sums: DType, target: Target) -> "Arithmetic":
        if "weight_zero_point" in tensors:
            return cls.of(sums, sums, sums, target)  # less its zero point, a weight outgrows a byte
        return cls.of(tensors["src"].dtype, tensors["weights"].dtype, sums, target)

    @property
    def src(self) -> ir.Scalar:
        return self.instruction.src

    @property
    def weights(self) -> ir.Scalar:
        return self.instruction.weights

    @property
    def sums(self) -> ir.Scalar:
        return self.instruction.sums

    @property
    def fragment_depth(self) -> int:
        return FRAGMENT_BYTES // self.weights.size


class Tiling(NamedTuple):
    """A work-group's and a work-item's share of the result, and the depth of one step.

    The depth is 0 for a sub-group tile, whose steps take one fragment.
    """

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    depth: int

    @classmethod
    def of(cls, schedule: Schedule) -> "Tiling":
        return cls(*map(schedule.get, cls._fields))

    @property
    def schedule(self) -> Schedule:
        return Schedule.of("direct", **self._asdict())

    @property
    def items(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns)

    @property
    def item_sums(self) -> int:
        return self.item_rows * self.item_columns

    def fits(self, sums: DType, target: Target) -> bool:
        if self.rows < self.item_rows or self.columns < self.item_columns:
            return False
        if self.items > target.max_work_group:
            return False
        if sub_group := _sub_group(sums, target):
            whole = self.columns == self.item_columns and self.columns % FRAGMENT_COLUMNS == 0
            few = self.item_sums <= USUAL_SUMS * (1 + target.dpas)
            return whole and few and not self.depth and self.items % sub_group == 0
        staged = 2 * (self.depth * (self.rows + self.columns) + 32) * sums.itemsize
        registers = self.item_sums * sums.itemsize // 4
        shared_out = self.item_rows >= RUN and self.items * RUN >= self.depth > 0
        return shared_out and registers <= 128 and staged <= target.local_memory


VALUES = (
    (16, 32, 64, 128, 256),
    (8, 16, 32, 64, 128, 256),
    (1, 2, 4, 8, 16),
    (4, 8, 16, 32),
    (0, 8, 16, 32),
)
_TILINGS = dict(zip(Tiling._fields, VALUES, strict=True))
SPACE: Space = {
    "direct": _TILINGS,
    "winograd": {**_TILINGS, **dict.fromkeys(TILE_NAMES, range(1, 7))},
}

# Each tiling's speed on a large product, relative to the best. The first table was measured on an
# NVIDIA H100 and H200; the second is estimated from the share of loads.
_LOCAL_SPEEDS = {
    Tiling(128, 128, 16, 8, 16): 1.05,
    Tiling(128, 128, 8, 8, 16): 1.0,
    Tiling(64, 128, 8, 8, 16): 0.96,
    Tiling(128, 64, 8, 8, 16): 0.88,
    Tiling(64, 64, 8, 4, 16): 0.85,
    Tiling(32, 16, 4, 4, 8): 0.4,
}
_SUB_GROUP_SPEEDS = {
    Tiling(128, 32, 2, 32, 0): 1.0,
    Tiling(64, 32, 1, 32, 0): 0.75,
    Tiling(64, 16, 1, 16, 0): 0.6,
    Tiling(16, 8, 1, 8, 0): 0.35,
}


def ranked(
    sums: DType,
    target: Target,
    matrices: int,
    m: int,
    n: int,
    steps: int = 0,
    scattered: bool = False,
    length: int = 0,
) -> list[Tiling]:
    """The usual tilings that fit the device, the quickest for such products first.

    `target` has dpas only if the operands can use it. `steps` are the epilogue's, whose code is
    repeated for each of a work-item's results. `scattered` rows take so much index arithmetic that
    a sub-group's work-item has room for fewer. `length` is the number of products in a sum.
    """
    sub_group = _sub_group(sums, target)
    is_long = SCALARS[sums].is_float and length > LONGEST_PLAIN_SUM
    if sub_group and target.dpas and steps <= _MANY_STEPS:
        usual = [_for_dpas(m, n, scattered or is_long)]
    else:
        speeds = _SUB_GROUP_SPEEDS if sub_group else _LOCAL_SPEEDS
        usual = [t for t in speeds if not (sub_group and scattered and t.item_rows > 1)]
        if is_long or length < _SHORTEST_FOR_LARGE_TILES:
            usual = [tiling for tiling in usual if tiling.item_sums <= USUAL_SUMS]
        usual = usual[-1:] if steps > _MANY_STEPS else usual
        usual.sort(key=lambda tiling: duration(tiling, target, matrices, m, n))
    if fitting := [tiling for tiling in usual if tiling.fits(sums, target)]:
        return fitting
    raise DeviceError(
        f"no tile fits work-groups of {target.max_work_group} items with {target.local_memory} "
        "bytes of local memory"
    )


def duration(tiling: Tiling, target: Target, matrices: int, m: int, n: int) -> float:
    """The time of a usual tiling without dpas, in units of one result at the device's full rate."""
    groups = matrices * ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
    # Intel counts vector engines, which run one sub-group each; others count whole cores.
    parts = 1 if tiling.depth else tiling.items // target.sub_group
    together = 2 if tiling.item_sums > USUAL_SUMS else 1  # a core needs two such groups to be busy
    slots = round_up(groups * parts, together * target.compute_units)
    speed = (_LOCAL_SPEEDS | _SUB_GROUP_SPEEDS)[tiling]
    return slots * tiling.rows * tiling.columns / parts / speed


def has_much_tail(dtype: DType, inner: int) -> bool:
    """Whether dpas's interior loop would leave much of a term this long to the general one.

    `dtype` is that of the operands or of the sums, and tells halves from bytes.
    """
    depth = FRAGMENT_BYTES // (2 if SCALARS[dtype].is_float else 1)
    return inner < (8 if inner % depth else 2) * depth


def _for_dpas(m: int, n: int, is_crowded: bool) -> Tiling:
    """Loads bound the matrix engine, so a work-item takes all that the matrices can fill."""
    columns = next((count for count in (8, 16) if n <= count), 32)
    item_rows = 4 if m > 128 else 2 if m > 32 else 1
    item_rows = max(item_rows // (1 + is_crowded), 1)
    return Tiling(32 * item_rows, columns, item_rows, columns, 0)
