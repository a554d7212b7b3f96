"""Checks that the contestants compute the same thing."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import FLOAT32_TOLERANCE, Contestant

Sample = NDArray[np.float64]

_SAMPLE_SIZE = 1 << 18
# In a narrow type, a model of ours may be this far from float32, or this much worse than a peer.
_NARROW_ERROR = 0.01
_NARROW_MARGIN = 1.5


class DisagreementError(Exception):
    """A contestant's result is not the others'."""


def sample(result: NDArray[Any]) -> Sample:
    """A small result as a flat array, and a fixed sample of a large one."""
    if result.size <= _SAMPLE_SIZE:
        return result.astype(np.float64).ravel()
    picks = np.random.default_rng(0).integers(result.size, size=_SAMPLE_SIZE)
    return np.asarray(result[np.unravel_index(picks, result.shape)], np.float64)


def check_among(results: Mapping[str, Sample], contestants: Mapping[str, Contestant]) -> None:
    """Compares everyone with the most exact contestant. In a tie, that is a peer."""
    if not results:
        return
    judge = min(reversed(results), key=lambda name: contestants[name].tolerance)
    for name in results:
        if name != judge:
            _check(
                f"{name} and {judge}", results[name], results[judge], contestants[name].tolerance
            )


def check_model(
    results: Mapping[str, Sample], expected: Sample, contestants: Mapping[str, Contestant]
) -> dict[str, float]:
    """Compares everyone with PyTorch's float32 result, and gives their relative RMS errors."""
    narrow = {name for name in results if contestants[name].tolerance > FLOAT32_TOLERANCE}
    errors = {}
    for name, result in results.items():
        tolerance = np.inf if name in narrow else FLOAT32_TOLERANCE
        _check(f"{name} and PyTorch", result, expected, tolerance)
        errors[name] = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
    ours = {name for name in narrow if name.startswith("dnnlpy")}
    if peers := narrow - ours:
        allowed = max(_NARROW_ERROR, *(_NARROW_MARGIN * errors[name] for name in peers))
        for name in ours:
            if errors[name] > allowed:
                raise DisagreementError(f"{name} errs by {errors[name]:.2%}, over {allowed:.2%}")
    return errors


def _check(pair: str, result: Sample, expected: Sample, allowed: float) -> None:
    if result.shape != expected.shape:
        raise DisagreementError(f"{pair} disagree: {result.size} values against {expected.size}")
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if not error <= allowed:  # NaN fails too.
        raise DisagreementError(
            f"{pair} disagree by {error:.1e} of the largest value, over {allowed:g}"
        )
