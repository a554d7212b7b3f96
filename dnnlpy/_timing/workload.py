"""A problem as something to time: weights packed, arrays on the device, result allocated."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn

from .._benchdnn.case import Case
from ..verify._call import FilledCall, build_call
from ..verify._check import require_runnable
from ..verify._fill import Filler

# A wait costs as much as a small kernel, so calls are queued for about this long between waits.
_ROUND_SECONDS = 0.005
_LEAST_ROUNDS = 3


class Workload(NamedTuple):
    """`run` queues the problem once. Only a forward problem has a `primitive` object."""

    run: Callable[[], object]
    primitive: Any = None


def prepare(case: Case, device: Any = None) -> Workload:
    """Raises Unsupported, or the library's own error, for a problem that cannot run."""
    require_runnable(case)
    call = build_call(case, Filler(case, dense=True))

    def place(value: Any) -> Any:
        if isinstance(value, list):
            value = np.stack(value)
        if device == "reference" or not isinstance(value, np.ndarray):
            return value
        return dn.asarray(value, device=device)

    src, *rest = map(place, call.arguments)
    outs = tuple(map(place, call.results))
    out = outs if len(outs) > 1 else outs[0]
    keywords = call.options | call.epilogue.keywords(place) | {"device": device}
    if not case.is_forward:
        return Workload(partial(getattr(dn, call.function), src, *rest, **keywords, out=out))
    primitive = _constructor(call)(src, *rest, **keywords, dtype=call.results[0].dtype)
    return Workload(partial(primitive, src, out=out), primitive)


def _constructor(call: FilledCall) -> Callable[..., Any]:
    if call.function.endswith("_pool"):
        kind = call.function.removesuffix("_pool")
        return lambda src, kernel, **keywords: dn.Pooling(src, kind, kernel, **keywords)
    classes: dict[str, Callable[..., Any]] = {
        "conv": dn.Convolution,
        "conv_transpose": dn.ConvolutionTranspose,
        "matmul": dn.Matmul,
        "brgemm": dn.Brgemm,
    }
    return classes[call.function]


def seconds_per_run(run: Callable[[], object], budget: float) -> float:
    """The median time of a run over about `budget` seconds. The first run may build, untimed."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        dn.synchronize()
        return (time.perf_counter() - start) / count

    timed(1)
    deadline = time.perf_counter() + budget
    count = max(int(_ROUND_SECONDS / timed(1)), 1)
    times: list[float] = []
    while len(times) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        times.append(timed(count))
    return statistics.median(times)
