"""Plans a weight gradient by Winograd's method, and says where that pays.

A forward tile is `output @ ((weights @ w) * (inputs @ x))`, which is linear in w. So the gradient
of w is `weights.T @ ((output.T @ grad) * (inputs @ x))`, summed over the tiles. That sum is one
product for each point of the transform, and only its total is transformed back.
"""

import itertools
import math

from .... import _sizes as sizes
from ...._problems.problem import WeightGradient
from ...._problems.window import Axis
from ..._bilinear import Form, is_stable
from ..._epilogue import Access
from ..._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from ..._target import Target
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.patch import SLACK, staggered
from ..shared.source import Source
from ..shared.walk import Lattice
from .gradient_slices import Slices
from .weight_sink import order_values
from .winograd_gradient_kernel import WinogradGradientVariant, gradient_filter, kernel

_MIN_AUTO_CHANNELS = 16
_MAX_POINTS = 144
_MAX_ERROR_GROWTH = 30
# These fix the order of the sums, so they must not depend on the device.
_BOX_TILES = 32
_SLICE_TILES = 192  # a shorter slice spends too much of its time transforming back
_BLOCK = 64  # input channels in a job, and about as many output channels
# Against one multiply-add of a direct sum:
_PRODUCT_COST = 1.4  # a multiply-add at a point
_TRANSFORM_COST = 6  # transforming a point of one operand, which a block of the other shares
_BACK_COST = 8  # transforming a point back


def chosen_forms(problem: WeightGradient) -> tuple[Form, ...] | None:
    """The tile to use, or None for the direct sum. No size but the kernel's changes the tile."""
    if problem.algorithm == "direct" or not problem.admits_winograd:
        return None
    forms = min(filter(_is_usable, _all_forms(problem.axes)), key=_points_per_result, default=None)
    if problem.algorithm == "winograd":
        if forms is None:
            raise ValueError(f"algorithm='winograd' has no gradient for over {_MAX_POINTS} taps")
        return forms
    if forms is None or min(problem.in_channels, problem.out_channels) < _MIN_AUTO_CHANNELS:
        return None
    problem = sizes.typical(problem)
    tiles = problem.batch * math.prod(axis.dst for axis in _tile_axes(problem, forms))
    direct = problem.batch * math.prod(axis.dst * axis.kernel for axis in problem.axes)
    sharing = (min(count, _BLOCK) for count in (problem.in_channels, problem.out_channels))
    point = _PRODUCT_COST + sum(_TRANSFORM_COST / count for count in sharing)
    return forms if _points(forms) * (tiles * point + _BACK_COST) < direct else None


def plan(
    problem: WeightGradient, tensors: Tensors, target: Target, forms: tuple[Form, ...]
) -> Plan:
    tile = Tile.fitting(problem.out_channels, problem.sum_type, target)
    lattice = Lattice.of(problem.batch, _tile_axes(problem, forms), False)
    box = lattice.box(_BOX_TILES)
    slices = Slices.of(
        boxes=math.prod(lattice.counts(box)),
        fewest=ceil_div(_SLICE_TILES, math.prod(box)),
        jobs=problem.groups
        * ceil_div(problem.in_channels, _BLOCK)
        * ceil_div(problem.out_channels, _BLOCK),
        result=tensors["dst"],
        summed=problem.sum_type,
    )
    variant = WinogradGradientVariant(
        forms=forms,
        tile=tile,
        channels=_BLOCK if _points(forms) <= 48 and problem.in_channels > 32 else 32,
        src=Source.of("src", tensors, 1),
        grad=Source.of("grad", tensors, 1),
        dst=Access.general("dst", slices.dst),
        ragged_channels=problem.in_channels % tile.lanes != 0,
        ragged_panels=problem.out_channels % tile.width != 0,
    )
    channels = jobs.even_part(problem.in_channels, variant.channels, tile.lanes)
    parts = ceil_div(problem.in_channels, channels)
    counts = [slices.count, problem.groups, parts, tile.panels(problem.out_channels)]
    words = _scratch_sizes(variant, box)
    values = stride_values({**tensors, "dst": slices.dst}) | order_values(slices.dst)
    values |= lattice.values(box) | slices.values | numbered("count", counts)
    values |= numbered("results", (axis.dst for axis in problem.axes))
    values |= {f"{name}_size": size for name, size in words.items()}
    values |= {"in_channels": problem.in_channels, "out_channels": problem.out_channels}
    values |= {"channels": channels, "box_tiles": math.prod(box)}
    run = jobs.launch(kernel(variant), values, math.prod(counts), target)
    scratch = {name: run.groups[0] * size * tile.scalar.size for name, size in words.items()}
    path = f"{target.path}:winograd_weight_gradient_{'x'.join(str(f.results) for f in forms)}"
    return slices.added(Plan(path, (run,), scratch), target)


def _all_forms(axes: tuple[Axis, ...]) -> list[tuple[Form, ...]]:
    def options(axis: Axis) -> list[Form]:
        results = (1, 2, 4) if axis.kernel > axis.stride else (1,)
        return [Form(size, axis.kernel, min(axis.stride, axis.kernel)) for size in results]

    return list(itertools.product(*map(options, axes)))


def _is_usable(forms: tuple[Form, ...]) -> bool:
    return (
        all(is_stable(*form) for form in forms)
        and _points(forms) <= _MAX_POINTS
        and math.prod(gradient_filter(form).error_growth for form in forms) <= _MAX_ERROR_GROWTH
    )


def _points(forms: tuple[Form, ...]) -> int:
    return math.prod(gradient_filter(form).products for form in forms)


def _points_per_result(forms: tuple[Form, ...]) -> float:
    return _points(forms) / math.prod(form.results for form in forms)


def _tile_axes(problem: WeightGradient, forms: tuple[Form, ...]) -> list[Axis]:
    """Axes whose results are tiles, and whose taps are the source elements that a tile reads."""
    return [
        axis._replace(
            # The last tile may overhang. What no real result reads is left out of it.
            src=sizes.minimum(axis.src, (axis.dst - 1) * axis.stride + axis.kernel - axis.before),
            dst=ceil_div(axis.dst, form.results),
            kernel=form.span,
            stride=form.results * axis.stride,
            dilation=1,
        )
        for axis, form in zip(problem.axes, forms, strict=True)
    ]


def _scratch_sizes(variant: WinogradGradientVariant, box: tuple[int, ...]) -> dict[str, int]:
    """The elements of each buffer that one worker needs."""
    tile = variant.tile
    points = _points(variant.forms)
    tiles = math.prod(box)
    words = {
        "sources": points * variant.plane(tiles, variant.channels),
        "gradients": points * variant.plane(tiles, tile.width),
        "products": points * variant.plane(variant.channels + tile.rows, tile.width),
        "sums": variant.rows * tile.width,
    }
    if not (variant.src.is_dense and variant.grad.is_dense):
        pairs = zip(box[1:], variant.forms, strict=True)
        pixels = box[0] * math.prod((n - 1) * 2 * form.results + form.span for n, form in pairs)
        pixel = staggered(max(variant.channels, tile.width))
        words["patch"] = round_up(pixels * pixel + SLACK, 64)
    return words
