"""Writes a resize as `Resample`. Where sizes are free, each call makes its tables."""

import functools
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._problems.resize import AxisRule as AxisRule
from .._problems.resize import AxisTables
from .._problems.tensor import Spec
from .._problems.types import F32, F64, S32, S64
from . import ops
from .graph import Value, from_sizes

_TABLE_ARRAYS = 24  # about as many arrays of an axis's length are alive while its tables are made
_LONGEST_KEPT = 2**14


def resample_by(x: Value, rules: Mapping[int, AxisRule], fill: Value | None = None) -> Value:
    """`Resample` has the meaning of the tables."""
    return ops.resample(x, *tables_by(x, rules), fill)


def tables_by(x: Value, rules: Mapping[int, AxisRule]) -> tuple[dict[int, Value], dict[int, Value]]:
    """The indices and the weights, by axis. An axis that its rule leaves as it is gets none."""
    indices, weights = {}, {}
    for axis, rule in rules.items():
        require_room(Spec((_TABLE_ARRAYS, rule.extent), F64))
        taps, has_weights, is_identity = sizes.decided(_form, rule, x.shape[axis])
        if is_identity:
            continue
        shape = (rule.extent, taps)
        indices[axis] = from_sizes(shape, S32, _indices, rule)
        if has_weights:
            dtype = F64 if x.dtype in (F64, S32, S64) else F32
            weights[axis] = from_sizes(shape, dtype, _weights, rule)
    return indices, weights


def _tables(rule: AxisRule) -> AxisTables:
    make = _kept if rule.extent <= _LONGEST_KEPT else _kept.__wrapped__
    return make(rule)


@functools.lru_cache(maxsize=64)
def _kept(rule: AxisRule) -> AxisTables:
    """A call asks for each rule's form, indices and weights in turn."""
    return rule.function(*rule.arguments)


def _form(rule: AxisRule, src: int) -> tuple[int, bool, bool]:
    tables = _tables(rule)
    return tables.indices.shape[1], tables.weights is not None, tables.is_identity(src)


def _indices(rule: AxisRule) -> NDArray[Any]:
    return _tables(rule).indices


def _weights(rule: AxisRule) -> NDArray[Any] | None:
    return _tables(rule).weights
