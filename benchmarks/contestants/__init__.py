"""The contestants. Their modules are imported only in their own processes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Runner:
    """A workload that is ready to run.

    `result` turns what `run` returned into real values with axes N, C, ..., or into None where
    nothing is computed. `clock` reads the seconds that the contestant has been charged so far.
    """

    run: Callable[[], Any]
    result: Callable[[Any], NDArray[Any] | None]
    wait: Callable[[], object] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    path: str = ""


@dataclass(frozen=True)
class Contestant:
    """`prepare` names a function from workload to `Runner`; `tolerance` is relative to max|y|."""

    prepare: str
    tolerance: float = 2e-4
    environment: Mapping[str, str] = field(default_factory=dict)


def _module(name: str) -> str:
    return f"{__name__}.{name}"


_PINNED = {"OMP_PROC_BIND": "true"}
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

CONTESTANTS = {
    "dnnlpy": Contestant(_module("ours:float32")),
    "dnnlpy-direct": Contestant(_module("ours:float32_direct")),
    "dnnlpy-f16": Contestant(_module("ours:float16"), 2e-3),
    "dnnlpy-bf16": Contestant(_module("ours:bfloat16"), 1e-2),
    "dnnlpy-int8": Contestant(_module("ours:int8"), 1e-2),
    "dnnlpy-call": Contestant(_module("ours:one_call")),
    "dnnlpy-1-thread": Contestant(_module("ours:float32"), environment={"DPCPP_CPU_NUM_CUS": "1"}),
    "dnnlpy-2-threads": Contestant(_module("ours:float32"), environment={"DPCPP_CPU_NUM_CUS": "2"}),
    "dnnlpy-compile": Contestant(_module("pytorch:dnnlpy_backend")),
    "torch": Contestant(_module("pytorch:channels_last"), environment=_PINNED),
    "torch-plain": Contestant(_module("pytorch:plain"), environment=_PINNED),
    "addbmm": Contestant(_module("pytorch:addbmm"), environment=_PINNED),
    "onednn": Contestant(_module("pytorch:onednn"), environment=_PINNED),
    "inductor": Contestant(
        _module("pytorch:inductor"), environment={**_PINNED, "TORCHINDUCTOR_FREEZING": "1"}
    ),
    "onnxruntime": Contestant(_module("ort:float32"), environment=_NO_TELEMETRY),
    "onnxruntime-int8": Contestant(_module("ort:int8"), 1e-2, _NO_TELEMETRY),
    "openvino": Contestant(_module("ov:float32")),
    "numpy": Contestant(_module("baselines:blas")),
    "dpctl": Contestant(_module("baselines:empty_kernel")),
}
