"""Kernels in which a work-item makes several results, one after another."""

from dataclasses import replace

from ..._problems.append import Append
from ..._problems.linear_attention import LinearAttentionProblem
from ..._problems.random import RUN, RandomProblem
from ..._problems.scatter import ScatterProblem
from ..._problems.top_k import TopKProblem
from ...ir import _dsl as ir
from .. import _append, _linear_attention, _random, _scatter, _top_k
from .._epilogue import Access
from .._maps import RANK
from .._plan import Plan, Tensors, ceil_div, numbered
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .elements import plan_map
from .index import LIBRARY, each_element, element_group, launch_each, unravel


def plan_scatter(
    problem: ScatterProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    launches = list(plan_map(*_scatter.copy_of(tensors), target, schedule).launches)
    for variant, lines, values, places in _scatter.pieces(problem, tensors):
        recipe, dst = _scatter_kernel(variant, element_group(target)), lines["dst"]
        launch = launch_each(recipe, values | numbered("extent", dst.shape), dst.size)
        launches.append(replace(launch, places=places))
    return Plan(f"{target.hardware}:portable:scatter", tuple(launches))


@kernel_writer
def _scatter_kernel(variant: _scatter.ScatterVariant, items: int) -> ir.Kernel:
    k = ir.Builder("scatter")
    with each_element(k) as element:
        line = unravel(k, element, k.arguments("extent", RANK, low=1)[1:])
        with k.loop("update", variant.line_length(k)) as update:
            variant.store_one(k, line, update)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_top_k(problem: TopKProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    outer, _, inner = tensors["src"].shape
    recipe = _top_k_kernel(_top_k.TopKVariant.of(problem, tensors, 1), element_group(target))
    launch = launch_each(recipe, _top_k.values_of(tensors), outer * inner)
    return Plan(f"{target.hardware}:portable:top_k", (launch,))


@kernel_writer
def _top_k_kernel(variant: _top_k.TopKVariant, items: int) -> ir.Kernel:
    k = ir.Builder("top_k")
    with each_element(k) as row:
        outer, inner = unravel(k, row, [k.argument("inner", low=1)])
        _top_k.RowHeap(k, variant, outer, inner).select(lanes=1)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_random(
    problem: RandomProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    recipe = _random_kernel(_random.RandomVariant.of(problem, tensors), element_group(target))
    blocks = ceil_div(tensors["dst"].size, 4 * RUN) * RUN
    launch = launch_each(recipe, _random.values_of(problem, tensors), blocks)
    return Plan(f"{target.hardware}:portable:random", (launch,))


@kernel_writer
def _random_kernel(variant: _random.RandomVariant, items: int) -> ir.Kernel:
    k = ir.Builder("random")
    with each_element(k) as block:
        variant.store(k, block, lanes=1)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY, _random.LIBRARY))


def plan_linear_attention(
    problem: LinearAttentionProblem, tensors: Tensors, target: Target, schedule: Schedule
) -> Plan:
    batch, heads, _, width = tensors["state"].shape
    recipe = _linear_attention_kernel(_linear_attention.accesses_of(tensors), element_group(target))
    values = _linear_attention.values_of(problem, tensors)
    launch = launch_each(recipe, values, batch * heads * width)
    return Plan(f"{target.hardware}:portable:linear_attention", (launch,))


@kernel_writer
def _linear_attention_kernel(accesses: tuple[Access, ...], items: int) -> ir.Kernel:
    k = ir.Builder("linear_attention")
    with each_element(k) as element:
        *head, column = unravel(k, element, [k.argument(n, low=1) for n in ("heads", "width")])
        _linear_attention.Columns(k, accesses, head, column).run()
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


def plan_append(problem: Append, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    batch, heads, _, width = tensors["rows"].shape
    recipe = _append_kernel(_append.accesses_of(tensors), element_group(target))
    launch = launch_each(recipe, _append.values_of(problem, tensors), batch * heads * width)
    return Plan(f"{target.hardware}:portable:append", (launch,))


@kernel_writer
def _append_kernel(accesses: _append.Accesses, items: int) -> ir.Kernel:
    k = ir.Builder("append")
    with each_element(k) as element:
        *head, column = unravel(k, element, [k.argument(n, low=1) for n in ("heads", "width")])
        with _append.each_row(k, head[0]) as numbers:
            _append.copy(k, accesses, head, numbers, column)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
