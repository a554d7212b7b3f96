"""A whole model on a device, against the reference."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._model.source import Port
from .._problems import types
from ._fill import Array

FLOAT32_ERROR = 2e-4  # of the largest value
HALF_ERROR = 1e-2  # in root mean square
_NOISE_MARGIN = 2


class Deviation(NamedTuple):
    """How far one output is from the reference's, by the measure that its type calls for."""

    error: float
    allowed: float
    measure: str

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def random_inputs(
    ports: Mapping[str, Port], shapes: Mapping[str, tuple[int, ...]], seed: int
) -> dict[str, Array]:
    """An array for each input. A free size that `shapes` does not give is 1."""
    if unknown := [name for name in shapes if name not in ports]:
        listed = ", ".join(map(repr, ports))
        raise ValueError(f"the model has no input {unknown[0]!r}; its inputs are {listed}")
    rng = np.random.default_rng(seed)
    arrays: dict[str, Array] = {}
    for name, port in ports.items():
        if port.shape is None and name not in shapes:
            raise ValueError(f"the file does not give the rank of {name!r}; give it with --shape")
        stated = tuple(size if isinstance(size, int) else 1 for size in port.shape or ())
        shape = shapes.get(name, stated)
        dtype = port.dtype or types.F32
        if dtype in types.FLOATS:
            arrays[name] = rng.standard_normal(shape, np.float32).astype(dtype)
        elif dtype in types.BYTES:
            arrays[name] = rng.integers(0, 256, shape, np.uint8).view(dtype)
        else:  # tokens, masks or indices, for all of which 0 and 1 are valid
            arrays[name] = rng.integers(0, 2, shape).astype(dtype)
    return arrays


def compare(actual: Array, expected: Array, tolerance: float | None = None) -> Deviation:
    """Integers must be equal, unless there is a `tolerance`, which replaces the type's own."""
    if expected.dtype in (types.F16, types.BF16):
        return Deviation(_error(actual, expected, _rms), tolerance or HALF_ERROR, "RMS error")
    allowed = tolerance or (FLOAT32_ERROR if expected.dtype in types.FLOATS else 0)
    return Deviation(_error(actual, expected, np.max), allowed, "largest error")


def compare_rounded(
    actual: Array, rounded: Array, exact: Array, tolerance: float | None = None
) -> Deviation:
    """For a lower precision. `rounded` is the reference's result in it, and `exact` in float32.

    A deep model magnifies each rounding, so the device may err about as much as the reference does.
    """
    allowed = tolerance or max(HALF_ERROR, _NOISE_MARGIN * _error(rounded, exact, _rms))
    return Deviation(_error(actual, exact, _rms), allowed, "RMS error against float32")


def _rms(values: Array) -> Any:
    return np.sqrt(np.mean(np.square(values)))


def _error(actual: Array, expected: Array, norm: Callable[[Array], Any]) -> float:
    """Relative to the norm of `expected`. Where that is not finite, `actual` must be the same."""
    if actual.shape != expected.shape:
        return np.inf
    if np.array_equal(actual, expected):
        return 0.0
    ours = actual.astype(np.float64)
    right = expected.astype(np.float64)
    finite = np.isfinite(right)
    if not np.array_equal(ours[~finite], right[~finite], equal_nan=True):
        return np.inf
    if not finite.any():
        return 0.0
    difference = norm(np.abs(ours[finite] - right[finite]))
    return float(difference / (norm(np.abs(right[finite])) or 1))
