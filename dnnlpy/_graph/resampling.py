"""Writes a resize as `Resample`. Where sizes are free, each call makes its tables."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._primitives.arrays import require_room
from .._problems.resize import AxisRule as AxisRule
from .._problems.resize import AxisTables
from .._problems.tensor import Spec
from .._problems.types import F32, F64, S32, S64
from . import ops
from .graph import Value, from_sizes
from .tables import repeated_places

_TABLE_ARRAYS = 24  # about as many arrays of an axis's length are alive while its tables are made
_LONGEST_KEPT = 2**14
_EXACT_PLACES = 2**22  # float32 holds every place up to here, and the halves between them


def resample_by(x: Value, rules: Mapping[int, AxisRule], fill: Value | None = None) -> Value:
    """`Resample` has the meaning of the tables."""
    return ops.resample(x, *tables_by(x, rules), fill)


def tables_by(x: Value, rules: Mapping[int, AxisRule]) -> tuple[dict[int, Value], dict[int, Value]]:
    """The indices and the weights, by axis. An axis that its rule leaves as it is gets none."""
    indices, weights = {}, {}
    for axis, rule in rules.items():
        require_room(Spec((_TABLE_ARRAYS, rule.extent), F64))
        if rule.function is _repeating:
            indices[axis] = from_sizes((rule.extent, 1), S32, repeated_places, *rule.arguments)
            continue
        if rule.most_taps is None:
            taps, has_weights, is_identity = sizes.decided(rule_form, rule, x.shape[axis])
        else:
            taps, has_weights, is_identity = rule.most_taps, True, False
        if is_identity:
            continue
        shape = (rule.extent, taps)
        indices[axis] = from_sizes(shape, S32, rule_indices, rule)
        if has_weights:
            dtype = F64 if x.dtype in (F64, S32, S64) else F32
            weights[axis] = from_sizes(shape, dtype, rule_weights, rule)
    return indices, weights


def repeating_rule(src: int, dst: int, scale: float | None) -> AxisRule | None:
    """For nearest upsampling of a free axis by a power of two, whose table is quicker to make.

    With such a factor no coordinate is rounded, so the usual conventions all repeat each element.
    """
    if not sizes.is_free(src):
        return None
    for factor in (2, 4, 8, 16):
        if sizes.are_same(dst, factor * src) and scale in (None, factor) and dst <= _EXACT_PLACES:
            return AxisRule(dst, _repeating, (dst, factor))
    return None


def _repeating(dst: int, factor: int) -> AxisTables:
    return AxisTables(repeated_places(dst, factor)[:, None])


def _tables(rule: AxisRule) -> AxisTables:
    make = _kept if rule.extent <= _LONGEST_KEPT else _kept.__wrapped__
    return make(rule)


@functools.lru_cache(maxsize=64)
def _kept(rule: AxisRule) -> AxisTables:
    """A call asks for each rule's form, indices and weights in turn."""
    tables = rule.function(*rule.arguments)
    count = tables.indices.shape[1]
    if rule.most_taps is None or (count == rule.most_taps and tables.weights is not None):
        return tables
    taps = np.arange(rule.most_taps)
    count = min(count, rule.most_taps)  # any others have weights of 0
    weights = np.zeros((rule.extent, len(taps)))
    weights[:, :count] = 1 if tables.weights is None else tables.weights[:, :count]
    return AxisTables(tables.indices[:, np.minimum(taps, count - 1)], weights)


def rule_form(rule: AxisRule, src: int) -> tuple[int, bool, bool]:
    """The number of taps, whether they have weights, and whether the axis stays as it is."""
    tables = _tables(rule)
    return tables.indices.shape[1], tables.weights is not None, tables.is_identity(src)


def rule_indices(rule: AxisRule) -> NDArray[Any]:
    return _tables(rule).indices


def rule_weights(rule: AxisRule) -> NDArray[Any] | None:
    return _tables(rule).weights
