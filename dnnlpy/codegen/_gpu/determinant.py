"""Determinants. A work-item takes a whole matrix."""

from ..._problems.determinant import Determinant
from ...ir import _dsl as ir
from .._determinant import write_determinant
from .._plan import Plan, Tensors, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from .index import LIBRARY, each_element, element_group, index_type, launch_each


def plan(problem: Determinant, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    src = tensors["src"]
    batch, order, _ = src.shape
    real = ir.Scalar.F64 if target.fp64 else ir.Scalar.F32
    recipe = _kernel(SCALARS[src.dtype], real, index_type(tensors), element_group(target))
    launch = launch_each(recipe, stride_values(tensors) | {"order": order, "pitch": order}, batch)
    scratch = {"work": (src.size + 1) * real.size}
    return Plan(f"{target.hardware}:portable:determinant", (launch,), scratch)


@kernel_writer
def _kernel(stored: ir.Scalar, real: ir.Scalar, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("determinant", index)
    with each_element(k) as matrix:
        write_determinant(k, stored, ir.Type(real), matrix, matrix)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
