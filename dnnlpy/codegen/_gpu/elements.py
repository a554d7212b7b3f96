"""Kernels in which a work-item makes one result at a time, in the order of the result's memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..._problems.concat import ConcatProblem
from ..._problems.elementwise import MapProblem
from ..._problems.epilogue import Epilogue
from ..._problems.errors import NoFloat64Error
from ..._problems.gather import GatherProblem
from ..._problems.resample import ResampleProblem
from ..._problems.types import F64
from ...ir import _dsl as ir
from .. import _gather, _maps
from .._epilogue import Access, Fusion, parameter_values
from .._plan import Launch, Plan, Tensors, Values, numbered, stride_values
from .._recipe import KernelRecipe, kernel_writer
from .._resample import Footprint, Sampling, axes_of, sampling_of
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel


def plan_map(
    problem: MapProblem | ConcatProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    launches = []
    for epilogue, views, places in _maps.pieces(problem, tensors):
        _require_math(epilogue, target)
        src, fusion = Access.general("src", views["src"]), Fusion.general(epilogue, views)
        recipe = _map(src, fusion, index_type(views), element_group(target))
        values = stride_values(views) | parameter_values(epilogue)
        launches.append(_launch(recipe, values, views["dst"].shape, places))
    return Plan(f"{target.hardware}:portable:map", tuple(launches))


@kernel_writer
def _map(src: Access, fusion: Fusion, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("map", index)
    buffer, strides = src.bind(k)
    with _each_position(k, _maps.RANK) as position:
        fusion.store(k, ir.load(buffer, ir.dot(position, strides)), fusion.offsets(k, position))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_gather(
    problem: GatherProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    launches = []
    for variant, shape, values, places in _gather.pieces(problem, tensors):
        recipe = _gather_kernel(variant, index_type(tensors), element_group(target))
        launches.append(_launch(recipe, values, shape, places))
    return Plan(f"{target.hardware}:portable:gather", tuple(launches))


@kernel_writer
def _gather_kernel(variant: _gather.GatherVariant, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("gather", index)
    with _each_position(k, _maps.RANK) as position:
        variant.copy_one(k, position)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_resample(
    problem: ResampleProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    _require_math(problem.epilogue, target)
    _require_math(problem.epilogue._replace(math_type=problem.sum_type), target)
    sampling, shape, values = sampling_of(problem, tensors, axes_of(problem, tensors))
    recipe = _resample(sampling, index_type(tensors), element_group(target))
    return Plan(f"{target.hardware}:portable:resample", (_launch(recipe, values, shape, {}),))


@kernel_writer
def _resample(sampling: Sampling, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("resample", index)
    src = sampling.src.bind(k)[0]
    with _each_position(k, sampling.rank) as position:
        footprint = Footprint(k, sampling, sampling.tables, position)
        total = footprint.sum(1, lambda at: ir.load(src, at))
        result = sampling.filled(k, footprint.inside, total)
        sampling.fusion.store(k, result, sampling.fusion.offsets(k, position))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


@contextmanager
def _each_position(k: ir.Builder, rank: int) -> Iterator[list[ir.Expr]]:
    with each_element(k) as element:
        yield unravel(k, element, Divisor.arguments(k, "extent", rank)[1:])


def _launch(
    recipe: KernelRecipe, values: Values, shape: Sequence[int], places: _maps.Places
) -> Launch:
    made = launch_each(recipe, {**values, **numbered("extent", shape)}, math.prod(shape))
    return replace(made, places=places)


def _require_math(epilogue: Epilogue, target: Target) -> None:
    if epilogue.math_type == F64 and not target.fp64:
        raise NoFloat64Error(
            "arithmetic on int32 or int64 data takes float64 to be exact, and this device lacks "
            "it; use float32, or device='cpu'"
        )
