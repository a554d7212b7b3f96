"""The contestants. Their modules are imported only in their own processes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

FLOAT32_TOLERANCE = 2e-4
_SPELL_SECONDS = 0.6


@dataclass(frozen=True)
class Runner:
    """A workload that is ready to run.

    `result` turns what `run` returned into real values with axes N, C, ..., or into None where
    nothing is computed. `clock` reads the seconds that the contestant has been charged so far.
    `memory` reads the peak bytes of its last run, if it measures them.
    """

    run: Callable[[], Any]
    result: Callable[[Any], NDArray[Any] | None]
    wait: Callable[[], object] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    memory: Callable[[], int | None] = lambda: None
    path: str = ""


def in_spells(spell: Callable[[float], float], result: Any) -> Runner:
    """Each run is `spell(seconds)`, which makes calls for so long and gives the time of one."""
    times: list[float] = []
    return Runner(
        lambda: times.append(spell(_SPELL_SECONDS)), lambda _: result, clock=lambda: sum(times)
    )


@dataclass(frozen=True)
class Contestant:
    """`prepare` names a function from a workload to a `Runner`, or to None if this CPU cannot
    run it. `tolerance` is relative to the largest result.
    """

    prepare: str
    tolerance: float = FLOAT32_TOLERANCE
    environment: Mapping[str, str] = field(default_factory=dict)


def _in(place: str, tolerance: float = FLOAT32_TOLERANCE, **environment: str) -> Contestant:
    return Contestant(f"{__name__}.{place}", tolerance, environment)


_F16 = 2e-3
_BF16 = 1e-2
_BF16_FAST = 3e-2  # "fast" promises 1% in root mean square, and single elements are further off
_INT8 = 1e-2
_FIXED_POINT = 1.5e-2  # OpenCV blurs bytes with weights of 8 bits, and can be two levels off
_GRADIENTS = 2e-2  # a rounding that flips one ReLU or maximum changes a gradient by a whole term
_LONG_SUMS = 2e-3  # the peers add up millions of terms in float32
_SPEECH = 5e-3  # a vocoder magnifies the roundings of the layers before it
_PINNED = {"OMP_PROC_BIND": "true"}
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}

CONTESTANTS = {
    "dnnlpy": _in("ours:float32"),
    "dnnlpy-f16": _in("ours:float16", _F16),
    "dnnlpy-bf16": _in("ours:bfloat16", _BF16_FAST),
    "dnnlpy-int8": _in("ours:int8", _INT8),
    "dnnlpy-call": _in("ours:one_call"),
    "dnnlpy-1-thread": _in("ours:float32", DNNLPY_NUM_THREADS="1"),
    "dnnlpy-2-threads": _in("ours:float32", DNNLPY_NUM_THREADS="2"),
    "dnnlpy-compile": _in("torch_models:dnnlpy_inference"),
    "dnnlpy-train": _in("torch_models:dnnlpy_training", _GRADIENTS),
    "dnnlpy-start": _in("start:dnnlpy_warm"),
    "dnnlpy-cold-start": _in("start:dnnlpy_cold"),
    "dnnlpy-ndimage": _in("filters:dnnlpy"),
    "torch": _in("pytorch:channels_last", **_PINNED),
    "torch-plain": _in("pytorch:plain", **_PINNED),
    "torch-train": _in("torch_models:eager_training", _GRADIENTS, **_PINNED),
    "addbmm": _in("pytorch:addbmm", **_PINNED),
    "inductor": _in("torch_models:inductor_inference", TORCHINDUCTOR_FREEZING="1", **_PINNED),
    "inductor-train": _in("torch_models:inductor_training", _GRADIENTS, **_PINNED),
    "onednn": _in("onednn:float32", **_PINNED),
    "onednn-f16": _in("onednn:float16", _F16, **_PINNED),
    "onednn-bf16": _in("onednn:bfloat16", _BF16, **_PINNED),
    "onednn-int8": _in("onednn:int8", _INT8, **_PINNED),
    # oneDNN and OpenVINO have no exact mode for bytes without VNNI, and then take floats.
    "onednn-exact-int8": _in("onednn:float32", _INT8, **_PINNED),
    "onednn-call": _in("onednn:one_call", **_PINNED),
    "onnxruntime": _in("ort:float32", **_NO_TELEMETRY),
    "onnxruntime-int8": _in("ort:int8", _INT8, **_NO_TELEMETRY),
    "onnxruntime-exact-int8": _in("ort:exact_int8", _INT8, **_NO_TELEMETRY),
    "openvino": _in("ov:float32"),
    "openvino-f16": _in("ov:float16", _F16),
    "openvino-bf16": _in("ov:bfloat16", _BF16),
    "openvino-int8": _in("ov:int8", _INT8),
    "openvino-exact-int8": _in("ov:float32", _INT8),
    "onnxruntime-start": _in("start:onnxruntime", **_NO_TELEMETRY),
    "empty-kernel-start": _in("start:empty_kernel"),
    "openvino-cached-start": _in("start:openvino_cached"),
    "dnnlpy-traffic": _in("traffic:dnnlpy"),
    "dnnlpy-compile-traffic": _in("traffic:dnnlpy_compiled"),
    "openvino-traffic": _in("traffic:openvino"),
    "onnxruntime-traffic": _in("traffic:onnxruntime", **_NO_TELEMETRY),
    "dnnlpy-int8-traffic": _in("traffic:dnnlpy", _INT8),
    "onnxruntime-int8-traffic": _in("traffic:onnxruntime", _INT8, **_NO_TELEMETRY),
    "inductor-traffic": _in("traffic:inductor", TORCHINDUCTOR_FREEZING="1", **_PINNED),
    "torch-traffic": _in("traffic:eager", **_PINNED),
    "dnnlpy-throughput": _in("throughput:dnnlpy"),
    "dnnlpy-default-throughput": _in("throughput:dnnlpy_default"),
    "openvino-throughput": _in("throughput:openvino_threads"),
    "openvino-queue": _in("throughput:openvino_queue"),
    "onnxruntime-throughput": _in("throughput:onnxruntime", **_NO_TELEMETRY),
    "dnnlpy-unequal": _in("unequal:dnnlpy"),
    "openvino-unequal": _in("unequal:openvino"),
    "onnxruntime-unequal": _in("unequal:onnxruntime", **_NO_TELEMETRY),
    "ideal-unequal": _in("unequal:ideal"),
    "dnnlpy-sessions": _in("libraries:dnnlpy", _SPEECH),
    "onnxruntime-sessions": _in("libraries:onnxruntime", _SPEECH, **_NO_TELEMETRY),
    "dnnlpy-generate": _in("language:dnnlpy"),
    "onnxruntime-genai": _in("language:genai", **_NO_TELEMETRY),
    "llama.cpp": _in("language:llama_cpp"),
    "memory": _in("language:memory"),
    "opencv": _in("filters:opencv", _FIXED_POINT),
    "scipy": _in("filters:scipy"),
    "numpy": _in("baselines:blas"),
    "dnnlpy-function": _in("calls:dnnlpy", _LONG_SUMS),
    "numpy-function": _in("calls:numpy", _LONG_SUMS),
    "torch-function": _in("calls:pytorch", _LONG_SUMS, **_PINNED),
    "dnnlpy-object": _in("calls:dnnlpy_object"),
    "torch-layer": _in("calls:pytorch_layer", **_PINNED),
}
