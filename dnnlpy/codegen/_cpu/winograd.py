"""Plans a Winograd convolution: the weights' transform, once, and then one launch a call."""

import math

from ..._problems.problem import Conv
from ...ir import _dsl as ir
from .._epilogue import parameter_values
from .._plan import Plan, Tensors, ceil_div, numbered, round_up, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from . import jobs, planes
from .bilinear import Stages, flat, minimal_filter
from .microkernel import Tile
from .pack import PACKED
from .patch import staggered
from .source import Source, lanes_below
from .winograd_kernel import Form, Variant, kernel, windows

MAX_BLOCK = 96
TILE_NAMES = ("tile_d", "tile_h", "tile_w")
_STAGGER = 16  # words between the points' planes, which would else share their cache sets


def forms_of(problem: Conv, schedule: Schedule) -> tuple[Form, ...]:
    names = TILE_NAMES[-len(problem.axes) :]
    return tuple(
        (schedule.get(n), a.kernel, a.stride) for n, a in zip(names, problem.axes, strict=True)
    )


def plan(problem: Conv, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    tile = Tile.of(schedule.get("rows"), schedule.get("vectors"), problem.sum_type, target)
    forms, axes, channels = forms_of(problem, schedule), problem.axes, problem.in_channels
    filters = [minimal_filter(*form) for form in forms]
    points = math.prod(f.products for f in filters)
    panel_size = math.prod(len(f.weights) for f in filters) * (channels + 1) * tile.width
    tiles = [
        problem.batch,
        *(ceil_div(a.dst, form[0]) for a, form in zip(axes, forms, strict=True)),
    ]
    block, panels = (
        jobs.even_part(math.prod(tiles), schedule.get("block")),
        tile.panels(problem.out_channels),
    )
    pitch = round_up(channels, tile.lanes)
    per_point = {
        "transformed": (block + tile.rows) * pitch + _STAGGER,
        "products": (block + tile.rows) * tile.width + _STAGGER,
    }
    rate = tile.prefetch_rate(ceil_div(block, tile.rows))
    values = stride_values(tensors) | numbered("tiles", tiles)
    values |= {f"{name}_plane": size for name, size in per_point.items()}
    for field in ("src", "dst", "before"):
        values |= numbered(f"axis_{field}", (getattr(axis, field) for axis in axes))
    values |= {"in_channels": channels, "out_channels": problem.out_channels, "pitch": pitch}
    values |= {"groups": problem.groups, "panels": panels, "panel_size": panel_size, "rate": rate}
    values |= {"block": block, "all_tiles": math.prod(tiles)}
    weights, ragged_panels = (
        Source.of("weights", tensors, 1),
        problem.out_channels % tile.width != 0,
    )
    variant = Variant(
        forms,
        tile,
        Source.of("src", tensors, 1),
        weights,
        planes.fusion_for(problem.epilogue, tensors),
        ragged_channels=channels % tile.lanes != 0,
        ragged_panels=ragged_panels,
    )
    sizes = {name: points * size for name, size in per_point.items()}
    longest_run = min(block, tiles[-1])
    if not variant.src.is_dense:
        values["pixel"] = staggered(pitch)
        values["patch_size"] = math.prod(windows(forms, longest_run)) * values["pixel"]
        sizes["patch"] = values["patch_size"]
    if variant.fusion.along_rows:
        values["sums_pitch"] = (
            round_up(longest_run * forms[-1][0], tile.lanes) * tile.width + _STAGGER
        )
        sizes["sums"] = math.prod(form[0] for form in forms[:-1]) * values["sums_pitch"]
    count = ceil_div(math.prod(tiles), block) * problem.groups * panels
    run = jobs.launch(kernel(variant), values | parameter_values(problem.epilogue), count, target)
    packer = _weights_kernel(forms, tile._replace(rows=0), weights, ragged_panels)
    return Plan(
        f"{target.path}:winograd_{'x'.join(str(form[0]) for form in forms)}",
        (run,),
        {name: run.groups[0] * size * 4 for name, size in sizes.items()},
        (jobs.launch(packer, values, problem.groups * panels, target),),
        {PACKED: problem.groups * panels * panel_size * 4},
    )


@kernel_writer
def _weights_kernel(
    forms: tuple[Form, ...], tile: Tile, weights: Source, ragged: bool
) -> ir.Kernel:
    """Packs to [group][panel][point][channel][column]. A spare channel staggers the points."""
    k, matrices = ir.Builder("winograd_weights"), [minimal_filter(*form).weights for form in forms]
    packed, channels = k.buffer(PACKED, tile.scalar), k.argument("in_channels")
    with jobs.each_job(k, jobs.worker(k)) as job, k.loop("channel", channels) as channel:
        group, panel = jobs.unflatten(k, job, (0, k.argument("panels")))

        def read(tap: list[ir.Expr], lane: ir.Expr) -> ir.Expr:
            column = panel * tile.width + lane
            mask = lanes_below(column, tile.lanes, k.argument("out_channels"), ragged)
            at = ir.dot([group, column, channel, *tap], weights.strides(k))
            return weights.read(k, at, tile.type, lanes_mask=mask)

        def write(point: list[ir.Expr], lane: ir.Expr, value: ir.Expr) -> None:
            row = flat(point, [len(matrix) for matrix in matrices]) * (channels + 1) + channel
            at = k.let("at", job * k.argument("panel_size") + row * tile.width + lane)
            k.store(packed, at, value)
            k.run("dn_prefetch_far", ir.address(packed, at + tile.width))

        Stages(k, matrices, tile.type, tile.width).run(read, write, tile.width)
    return jobs.finish(k, tile.lanes)
