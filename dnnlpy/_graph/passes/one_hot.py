"""Turns a product of one-hot rows and a matrix into a gather of the matrix's rows."""

import numpy as np

from ..._problems.elementwise import Elementwise
from ..._problems.gemm import Matmul
from ..._problems.types import BOOL, FLOATS, S64
from .. import ops
from ..evaluate import data_of
from ..graph import Graph, Value, scalar
from ..match import arguments, is_bare, number
from ..rewrite import IsPrivate, rewrite


def gather_one_hots(graph: Graph) -> Graph:
    """This is how TensorFlow and JAX often write an embedding."""
    return rewrite(graph, _gathered)


def _gathered(value: Value, _: IsPrivate) -> Value | None:
    if not is_bare(value, Matmul) or value.dtype not in FLOATS:
        return None
    assert value.node is not None
    table = value["weights"]
    if len(value.node.inputs) > 2 or not (table.is_constant and table.rank == 2):
        return None
    count, width = table.shape
    indices = _hot_places(value["src"], count)
    # The product spreads an infinity or a NaN over its whole column.
    if indices is None or table.dtype != value.dtype or not np.isfinite(data_of(table)).all():
        return None
    # An index that equals no class has a row of zeros.
    table = ops.concat([table, ops.expand(scalar(0, table.dtype), (1, width))], 0)
    indices = ops.cast(indices, S64)
    rows = ops.where(
        ops.step("lt", indices, 0), scalar(count, S64), ops.step("min", indices, count)
    )
    return ops.expand(ops.gather(table, rows, 0), value.shape)


def _hot_places(rows: Value, count: int) -> Value | None:
    """The integers `i` such that the rows are `i[..., None] == arange(count)`, as numbers."""
    if isinstance(rows.operation, Elementwise) and not rows.operation.post_ops:
        test = rows["src"]
    elif (found := arguments(rows, "select")) and [*map(number, found[:2])] == [1, 0]:
        test = found[2]
    else:
        return None
    if test.dtype != BOOL or not isinstance(test.operation, Elementwise):
        return None
    steps = test.operation.post_ops
    if [step.op for step in steps] != ["eq"]:
        return None
    sides = [ops.unexpanded(test[name]) for name in ("src", *steps[0].operands)]
    for indices, classes in (sides, sides[::-1]):
        are_integers = indices.dtype == classes.dtype and indices.dtype.kind in "iu"
        if are_integers and indices.shape[-1:] == (1,) and _counts_to(classes, count):
            return ops.reshape(indices, indices.shape[:-1])
    return None


def _counts_to(classes: Value, count: int) -> bool:
    is_row = classes.is_constant and classes.shape[-1:] == (count,)
    return is_row and np.array_equal(data_of(classes).ravel(), np.arange(count))
