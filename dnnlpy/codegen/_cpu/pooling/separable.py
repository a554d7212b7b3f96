"""Plans pooling in two passes. `separable_kernel.py` says how it runs."""

import math

from .... import _sizes as sizes
from ...._problems.problem import Pool
from ...._problems.tensor import Spec, Tensor, dense
from ...._problems.window import Axis
from ....ir import _dsl as ir
from ..._epilogue import Fusion, parameter_values
from ..._plan import Plan, Tensors, ceil_div, round_up, stride_values
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.source import Source
from ..shared.walk import Lattice
from .separable_kernel import MAX_TAPS, SeparableVariant, kernel
from .windows import Reducer

_BUFFER_ELEMENTS = 4096  # they stay in the first-level cache
_MAX_SPAN = 2**14
_LEAST_WIDTH = 6  # of a box, in spans of the window, so that few columns are reduced twice
_ROW_CYCLES = 25  # to find a row, and to store its tail
_RESULT_CYCLES = 70  # to find a window, in the kernel of one pass


def gains(problem: Pool, tensors: Tensors, target: Target) -> bool:
    """Whether it applies, and is quicker than reading each window by itself."""
    *outer, last = problem.axes
    if problem.backward or "indices" in tensors or not last.stride <= 2 * last.span <= _MAX_SPAN:
        return False
    column = math.prod(axis.kernel for axis in outer)
    if column * last.kernel > MAX_TAPS:
        return False
    lanes = _lanes(problem, target)
    column, last, channels = sizes.typical((column, last, problem.channels))
    if _has_dense_channels(problem, tensors):
        shares_columns = column > 1 and last.kernel >= 2 * last.stride
        return last.dst > 1 and (shares_columns or channels % lanes != 0)
    across = last.kernel * (1 if last.stride <= 2 else lanes)
    by_rows = _ROW_CYCLES + ceil_div(last.src, lanes) * column + ceil_div(last.dst, lanes) * across
    lane_by_lane = 2 * (column * last.kernel + 1) + _RESULT_CYCLES / min(channels, lanes)
    return tensors["src"].strides[-1] == 1 and by_rows < last.dst * lane_by_lane


def plan(problem: Pool, tensors: Tensors, target: Target, path: str, long: bool) -> Plan:
    last = problem.axes[-1]
    lanes = _lanes(problem, target)
    along_rows = not _has_dense_channels(problem, tensors)
    lane_axis = len(problem.axes) + 1 if along_rows else 1
    src = Source.of("src", tensors, lane_axis)._replace(padding_mode=problem.padding_mode)
    vector = ir.Type(SCALARS[problem.sum_type], lanes)
    variant = SeparableVariant(
        reducer=Reducer.of(problem.kind, vector, src.access.scalar, long),
        count_padding=problem.count_padding,
        rank=len(problem.axes),
        dilated=any(axis.dilation > 1 for axis in problem.axes),
        padded=not all(map(_stays_inside, problem.axes)),
        stride=int(last.stride) if along_rows and last.stride <= 2 else None,
        src=src,
        fusion=Fusion.of(problem.epilogue, tensors, lane_axis),
    )
    shape = tensors["dst"].shape
    box = (_box_of_planes if along_rows else _box_of_pixels)(problem, shape, lanes)
    pitch = _columns(problem, box[-1])
    held = math.prod(box[:-1]) if along_rows else box[1]
    # Lanes past a row's last result read on beyond the buffer's last column.
    counts_start = round_up(held * pitch + lanes * last.stride, lanes) + lanes
    size = counts_start + round_up(box[-1], lanes)
    lattice = Lattice.of(problem.batch, problem.axes, transposed=False)
    values = lattice.values((1,) * len(lattice.axes)) | stride_values(tensors)
    values |= {"pitch": pitch, "columns_size": size, "counts_start": counts_start}
    values |= {"src_end": _end_of(tensors["src"]), "may_spill": _may_spill(tensors, variant, box)}
    run = rows.launch(
        kernel(variant), values | parameter_values(problem.epilogue), shape, box, target, {}
    )
    return Plan(path, (run,), {"columns": run.groups[0] * size * vector.scalar.size})


def _stays_inside(axis: Axis) -> bool:
    """Whether no window meets padding, in any call."""
    reach = (axis.dst - 1) * axis.stride + axis.span - axis.before
    real_end = axis.src + sizes.minimum(axis.after, 0)
    return sizes.surely(sizes.less(axis.before, 1)) and sizes.surely(
        sizes.less(reach, real_end + 1)
    )


def _end_of(src: Tensor) -> int:
    """The offset after its last element, or 0 if it runs backwards along some axis."""
    forwards = 1 - sizes.less(sizes.minimum(*src.strides), 0)
    return forwards * (
        1 + sum((n - 1) * step for n, step in zip(src.shape, src.strides, strict=True))
    )


def _may_spill(tensors: Tensors, variant: SeparableVariant, box: tuple[int, ...]) -> int:
    """1 if a box is one run of the result, and no operand is read beside it lane by lane."""
    dst, fusion = tensors["dst"], variant.fusion
    if any(operand.strides[fusion.lane_axis] != 0 for operand in fusion.tensors[1:]):
        return 0
    is_dense = dst.strides == dense(Spec(dst.shape, dst.dtype)).strides
    return is_dense * sizes.equal(box[-1], dst.shape[-1])


def _lanes(problem: Pool, target: Target) -> int:
    return target.vector_bytes // problem.sum_type.itemsize


def _has_dense_channels(problem: Pool, tensors: Tensors) -> bool:
    return problem.channels > 1 and tensors["src"].strides[1] == 1


def _columns(problem: Pool, results: int) -> int:
    last = problem.axes[-1]
    return (results - 1) * last.stride + last.span


def _width(problem: Pool, columns: int, multiple: int = 1) -> int:
    """Of a box that reads about so many columns, or more if its window is long."""
    last = problem.axes[-1]
    most = sizes.maximum(columns, 2 * last.span) // last.stride
    return sizes.minimum(jobs.even_part(last.dst, most, multiple), last.dst)


def _box_of_planes(problem: Pool, shape: tuple[int, ...], lanes: int) -> tuple[int, ...]:
    """The buffer holds all its rows."""
    width = _width(problem, _BUFFER_ELEMENTS, lanes)
    taps = math.prod(axis.kernel for axis in problem.axes[:-1])
    elements = sizes.minimum(_BUFFER_ELEMENTS, 2 * jobs.JOB_CYCLES * lanes // taps)
    return (*jobs.box_of(shape[:-1], elements // _columns(problem, width)), width)


def _box_of_pixels(problem: Pool, shape: tuple[int, ...], lanes: int) -> tuple[int, ...]:
    """The buffer holds one of its rows at a time."""
    batch, channels, *outer, _ = shape
    most = _BUFFER_ELEMENTS // (_LEAST_WIDTH * problem.axes[-1].span)
    chunk = sizes.minimum(jobs.even_part(channels, most, lanes), channels)
    width = _width(problem, _BUFFER_ELEMENTS // chunk)
    taps = sum(axis.kernel for axis in problem.axes)
    height = jobs.JOB_CYCLES * lanes // 2 // (taps * chunk * _columns(problem, width))
    images, *others = jobs.box_of((batch, *outer), height)
    return (images, chunk, *others, width)
