"""Operators that draw random numbers. Each gets a `key`, which already depends on its `seed`."""

import math
from collections.abc import Sequence

from ...._graph import ops
from ...._graph.evaluate import data_of
from ...._graph.graph import Value, apply, scalar
from ...._primitives.arrays import require_room
from ...._problems.random import Random
from ...._problems.reduce import Scan
from ...._problems.tensor import Spec
from ...._problems.types import BOOL, F32, F64, S32, S64, DType
from ..nodes import OnnxNode
from ..table import operator
from .common import as_scalar, unrounded


def _drawn(
    key: Value, shape: Sequence[int], dtype: DType, distribution: str, *parameters: float
) -> Value:
    require_room(Spec(shape, dtype))
    operation = Random(math.prod(shape), dtype, distribution, *parameters)
    return ops.reshape(apply(operation, src=key), shape)


def _chances(key: Value, shape: Sequence[int], like: Value) -> Value:
    """Uniform in [0, 1), to compare with probabilities of that type."""
    return _drawn(key, shape, F64 if like.dtype == F64 else F32, "uniform")


@operator("RandomNormal", draws=True)
def normal(
    *,
    shape: list[int],
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Value,
) -> Value:
    return _drawn(key, shape, dtype or F32, "normal", mean, scale)


@operator("RandomNormalLike", draws=True)
def normal_like(
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Value,
) -> Value:
    return _drawn(key, x.shape, dtype or x.dtype, "normal", mean, scale)


@operator("RandomUniform", draws=True)
def uniform(
    *,
    shape: list[int],
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Value,
) -> Value:
    return _drawn(key, shape, dtype or F32, "uniform", low, high)


@operator("RandomUniformLike", draws=True)
def uniform_like(
    x: Value,
    *,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Value,
) -> Value:
    return _drawn(key, x.shape, dtype or x.dtype, "uniform", low, high)


@operator("Bernoulli", draws=True)
def bernoulli(
    p: Value, *, dtype: DType | None = None, seed: float | None = None, key: Value
) -> Value:
    return ops.cast(ops.step("lt", _chances(key, p.shape, p), p), dtype or p.dtype)


@operator("Multinomial", draws=True)
def multinomial(
    logits: Value,
    *,
    dtype: DType | None = None,
    sample_size: int = 1,
    seed: float | None = None,
    key: Value,
) -> Value:
    """Each sample is found by a binary search in the running sums of its row's weights."""
    if logits.rank != 2 or not logits.shape[1] or sample_size < 0 or dtype not in (None, S32, S64):
        raise ValueError(
            f"{sample_size} samples of type {dtype or S32} cannot be drawn from {logits.shape}"
        )
    batch, classes = logits.shape
    sums = apply(Scan(1), src=ops.softmax(unrounded(logits), 1))
    total = ops.cut(sums, 1, slice(classes - 1, None))
    goal = ops.step("mul", _chances(key, (batch, sample_size), sums), total)
    # The classes before `found` have sums of at most `goal`. The last class never has.
    found, steps = ops.expand(scalar(0, S64), goal.shape), 1
    while 2**steps < classes:
        steps += 1
    for step in reversed(range(steps)):
        probe = ops.step("min", ops.step("add", found, 2**step - 1), classes - 1)
        is_passed = ops.step("le", ops.gather(sums, probe, 1, elements=True), goal)
        found = ops.where(is_passed, ops.step("add", probe, 1), found)
    return ops.cast(found, dtype or S32)


def _may_train(node: OnnxNode) -> bool:
    mode = node.inputs[2] if len(node.inputs) > 2 else None
    return mode is not None and not (mode.constant and not data_of(mode.constant).any())


@operator("Dropout", draws=_may_train)
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training_mode: bool | None = None,
    *,
    seed: int = 0,
    version: int,
    key: Value | None = None,
    chances: Value | None = None,
) -> list[Value]:
    """Outside training nothing is dropped, whatever the ratio and the seed."""
    if training_mode and key:
        chances = _chances(key, x.shape, x)
    if not (training_mode and chances):
        return [x, ops.expand(scalar(1, BOOL if version >= 10 else x.dtype), x.shape)]
    wide = unrounded(x)
    share = as_scalar(ratio, "ratio") if isinstance(ratio, Value) else scalar(0.5, F32)
    share = ops.cast(share, wide.dtype)
    is_kept = ops.step("ge", ops.cast(chances, wide.dtype), share)
    scaled = ops.step("div", wide, ops.step("sub", scalar(1, wide.dtype), share))
    return [ops.cast(ops.where(is_kept, scaled, scalar(0, wide.dtype)), x.dtype), is_kept]
