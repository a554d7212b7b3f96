"""A recurrence: a work-group takes one sequence through all steps. Its items share the units."""

from ..._problems.recurrence import RecurrenceProblem
from ...ir import _dsl as ir
from .._epilogue import Access
from .._plan import Plan, Tensors
from .._recipe import kernel_writer
from .._recurrence import STATE, CellVariant, Units, arguments, factor_of, length_of, state_elements
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, element_group, index_type, launch, unravel, work_item


def plan(problem: RecurrenceProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    variant = CellVariant.of(problem, tensors)
    elements = state_elements(problem, 1)
    weights = Access.general("weights", tensors["weights"])
    recipe = _kernel(variant, weights, index_type(tensors, (), elements), element_group(target))
    run = launch(recipe, arguments(problem, tensors, 1), problem.directions * problem.batch)
    path = f"{target.hardware}:portable:{problem.cell.kind}"
    return Plan(path, (run,), {STATE: elements * variant.sums.size})


@kernel_writer
def _kernel(variant: CellVariant, weights: Access, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder(variant.cell.kind, index)
    hidden = k.argument("hidden")
    state = k.buffer(STATE, variant.sums)
    matrices, strides = weights.bind(k)
    item = work_item(k, "local_id")
    direction, row = unravel(k, work_item(k, "group_id"), [k.argument("batch")])
    length = length_of(k, variant, row)
    sequence = direction, row, length
    with k.loop("unit", hidden, item, items) as unit:
        Units(k, variant, sequence, unit).start()
    with k.loop("step", length) as step:
        for stage, gates in enumerate(variant.stages):
            k.run("dn_global_barrier")
            factor = k.let("factor", factor_of(k, direction, row, step, stage))
            with k.loop("unit", hidden, item, items) as unit:
                sums = [k.mutable("sum", ir.Const(0, ir.Type(variant.sums))) for _ in gates]
                with k.loop("k", hidden) as word:
                    element = k.let("element", ir.load(state, factor + word))
                    for gate, total in zip(gates, sums, strict=True):
                        at = ir.dot([direction * variant.cell.gates + gate, word, unit], strides)
                        weight = ir.cast(ir.load(matrices, at), variant.sums)
                        k.assign(total, ir.fma(element, weight, total))
                units = Units(k, variant, sequence, unit)
                if opened := units.open_gates(step, stage, sums):
                    units.finish(step, [k.let("opened", each) for each in opened])
    with (
        k.loop("step", k.argument("steps"), length) as step,
        k.loop("unit", hidden, item, items) as unit,
    ):
        Units(k, variant, sequence, unit).rest(step)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY, "gpu_fence.cl"))
