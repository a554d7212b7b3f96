"""The arrays of a traced graph that follow from its sizes, by their functions' names in a file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._graph import graph as graphs
from .._graph import ops, resampling, tables
from .._graph.graph import Value
from .._primitives.arrays import require_room
from .._problems import resize
from .._problems.resize import AxisRule
from .._problems.tensor import Spec
from .._problems.types import F64
from .fields import item
from .options import (
    Check,
    Record,
    choice,
    dtype,
    extent,
    flag,
    number,
    offset,
    optional,
    plain,
    row,
    several,
    shape,
    whole,
)  # fmt: skip

_WORKING_ARRAYS = 24  # about as many arrays of a table's length are alive while it is made


class Function(NamedTuple):
    function: Callable[..., Any]
    arguments: Check


def _length(value: Any) -> Any:
    require_room(Spec((_WORKING_ARRAYS, extent(value)), F64))
    return value


_MODE = choice("nearest", "nearest-exact", "linear", "cubic", "area")
_PADDING = choice("constant", "reflect", "symmetric", "edge", "wrap")
RULES = {
    "area": Function(resize.area_tables, row(_length, _length)),
    "interpolate": Function(
        resize.interpolate_tables,
        row(_length, _length, _MODE, flag, optional(number), optional(row(shape, dtype, flag))),
    ),
    "antialias": Function(
        resize.antialiased_tables, row(_length, _length, _MODE, optional(number))
    ),
}


def _rule(extent: int, function: Any, arguments: Any, most_taps: int | None) -> AxisRule:
    found = item(RULES, function)
    return AxisRule(extent, found.function, found.arguments(arguments), most_taps)


rule = Record(
    AxisRule, _rule, extent=_length, function=plain, arguments=plain, most_taps=optional(_length)
)
TABLES = {
    "list": Function(tables.listed, several(number)),
    "progression": Function(tables.progression, row(_length, number, number)),
    "repeat": Function(tables.repeated_places, row(_length, whole(1))),
    "roll": Function(tables.rolled_places, row(_length, offset)),
    "interleave": Function(tables.interleaved_places, row(_length, offset, _length, offset)),
    "pad": Function(ops.padded_places, row(_length, _length, _length, _PADDING)),
    "resize_indices": Function(resampling.rule_indices, row(rule)),
    "resize_weights": Function(resampling.rule_weights, row(rule)),
}
NAMES = {each.function: name for table in (RULES, TABLES) for name, each in table.items()}


def table_of(field: Any) -> Value:
    found = item(TABLES, field["function"])
    spec = Spec(shape(field["shape"]), dtype(field["dtype"]))
    require_room(spec)
    arguments = found.arguments(field["arguments"])
    return graphs.from_sizes(spec.shape, spec.dtype, found.function, *arguments)
