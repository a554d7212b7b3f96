"""One problem on a device, against the reference."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._benchdnn.case import Case
from .._benchdnn.errors import Unsupported
from .._problems.errors import NoFloat64Error
from .._runtime.machine import memory_bytes
from ._bounds import explained
from ._call import FilledCall, build_call
from ._fill import GAP, Array, Filler, with_row_pitch, with_strides

SHOWN_ELEMENTS = 5
WEAK_SHARE = 0.9

_HALVINGS = (0, 2, 5)
_FEW_ELEMENTS = 16  # fewer elements than this may all be equal by chance
_COPIES = 4  # how many copies of a problem's arrays exist while it is checked


class CheckOutcome(NamedTuple):
    """`details` give a skip's reason or a failure's faults. A `weak` pass proves little."""

    status: Literal["passed", "failed", "skipped"]
    details: tuple[str, ...] = ()
    weak: bool = False


def check(case: Case, device: Any = None) -> CheckOutcome:
    try:
        require_runnable(case)
        call, expected, weak = _varied_call(case)
    except (Unsupported, ValueError, TypeError, MemoryError) as refusal:
        return CheckOutcome("skipped", (str(refusal),))
    outs = _prefilled(call, expected, case)
    try:
        call.run(device, outs)
    except NoFloat64Error:
        return CheckOutcome("skipped", ("the device lacks float64",))
    except Exception as error:
        if case.algorithm == "winograd" and isinstance(error, ValueError):
            return CheckOutcome("skipped", ("Winograd does not apply",))
        return CheckOutcome("failed", (f"{type(error).__name__}: {error}",))
    faults = tuple(_faults(case, call, outs, expected))
    return CheckOutcome("failed", faults) if faults else CheckOutcome("passed", weak=weak)


def require_runnable(case: Case) -> None:
    """Raises Unsupported for a problem outside dnnlpy's scope or this machine's memory."""
    if case.unsupported:
        raise Unsupported(case.unsupported)
    if _COPIES * (case.bytes + case.gap_bytes) > memory_bytes():
        raise Unsupported("too large for this machine's memory")


def _varied_call(case: Case) -> tuple[FilledCall, tuple[Array, ...], bool]:
    """The call, the reference's results, and whether those are nearly constant.

    It takes the first fill whose result varies enough, or else the one whose result varies most.
    """
    tried = []
    for halvings in _HALVINGS:
        call = build_call(case, Filler(case, halvings=halvings))
        expected = call.expected()
        # A gradient's zeros do not count: they are right where no window or maximum lies.
        result = expected[0]
        share = _constant_share(result if case.is_forward else result[result != 0])
        if share <= WEAK_SHARE:
            return call, expected, False
        tried.append((share, call, expected))
    _, call, expected = min(tried, key=lambda each: each[0])
    return call, expected, True


def _constant_share(result: Array) -> float:
    """The share of a result that is zero, saturated or not finite, or that is one same value."""
    if not result.size:
        return 1.0
    flat = result.ravel("K")
    if flat.size > 1 << 16:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=1 << 16)]
    values = flat.astype(np.float64)
    dull = (values == 0) | ~np.isfinite(values)
    if result.dtype.kind in "iu":
        dull |= (values == np.iinfo(result.dtype).min) | (values == np.iinfo(result.dtype).max)
    commonest = np.unique_counts(values).counts.max() if values.size >= _FEW_ELEMENTS else 0
    return float(max(dull.sum(), commonest) / values.size)


def _prefilled(call: FilledCall, expected: tuple[Array, ...], case: Case) -> tuple[Array, ...]:
    """Results in which every element is wrong, unless the call is to read what they hold."""
    outs = []
    for right in expected:
        out = np.empty_like(right)
        out[...] = right ^ GAP if right.dtype.kind in "iu" else np.where(np.isnan(right), 1, np.nan)
        outs.append(out)
    if call.epilogue.reads_result:
        outs[0][...] = call.results[0]
    return with_strides(
        with_row_pitch(outs[0], case.leading_dimensions[2]), case.strides[2]
    ), *outs[1:]


def _faults(
    case: Case, call: FilledCall, outs: tuple[Array, ...], expected: tuple[Array, ...]
) -> Iterator[str]:
    names = "result", "indices" if case.driver == "pool" else "bias gradient"
    for name, actual, right in zip(names, outs, expected, strict=False):
        wrong = (actual != right) & ~(np.isnan(actual) & np.isnan(right))
        if name == "result" and wrong.any() and (case.is_forward or case.driver == "pool"):
            wrong[wrong.copy()] = ~explained(case, call, actual, wrong)
        if wrong.any():
            yield f"{name}: {np.count_nonzero(wrong)} of {wrong.size} elements are wrong"
            for flat in np.flatnonzero(wrong)[:SHOWN_ELEMENTS]:
                at = tuple(map(int, np.unravel_index(flat, wrong.shape)))
                yield f"{list(at)} is {actual[at].item()}, expected {right[at].item()}"
    if case.leading_dimensions[2]:
        rows = np.asarray(outs[0].base)
        if (rows[:, outs[0].shape[1] :] != GAP).any():
            yield "the memory between the result's rows was written"
    if case.strides[2] and outs[0].size:
        spoiled = np.count_nonzero(np.asarray(outs[0].base) != GAP)
        if spoiled != np.count_nonzero(outs[0] != GAP):
            yield "the memory between the result's elements was written"
