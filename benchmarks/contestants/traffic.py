"""Whole streams of requests. Each is served by a new process, which meets each size afresh."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import Runner
from benchmarks.first_result import peak_bytes
from benchmarks.traffic import Request, Stream, kept_part

Serve = Callable[[Request], Any]  # gives the first result
Served = tuple[float, int, NDArray[Any]]  # the seconds, the peak memory, and parts of the results


def _dnnlpy(stream: Stream) -> Serve:
    import dnnlpy as dn

    model = dn.load(stream.path())
    return lambda request: model(**request)


def _openvino(stream: Stream) -> Serve:
    from benchmarks.contestants.ov_core import compile_model

    request = compile_model(stream.path(), "f32").create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _onnxruntime(stream: Stream) -> Serve:
    import onnxruntime as ort

    session = ort.InferenceSession(stream.path(), providers=["CPUExecutionProvider"])
    return lambda request: session.run(None, request)[0]


def _pytorch(backend: str | None, _: Stream) -> Serve:
    import torch

    from benchmarks.models.architectures import build

    torch.set_grad_enabled(False)
    module = build("minilm")[0].model
    forward = torch.compile(module, backend=backend, dynamic=True) if backend else module
    return lambda request: forward(**{n: torch.from_numpy(x) for n, x in request.items()})[
        0
    ].numpy()


def _served(start: Callable[[Stream], Serve], stream: Stream) -> Served:
    """The first request is not timed."""
    serve = start(stream)
    warming, *requests = stream.requests()
    serve(warming)
    seconds, kept = 0.0, []
    for request in requests:
        began = time.perf_counter()
        result = serve(request)
        seconds += time.perf_counter() - began
        kept.append(kept_part(result))
    return seconds, peak_bytes(), np.stack(kept)


def _runner(start: Callable[[Stream], Serve], stream: Stream) -> Runner:
    return in_new_processes(partial(_served, start, stream))


def in_new_processes(serve: Callable[[], Served]) -> Runner:
    """The race's first, untimed run leaves the kernels on disk."""
    runs: list[Served] = []

    def run() -> NDArray[Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            runs.append(process.submit(serve).result())
        return runs[-1][2]

    return Runner(
        run, np.asarray, clock=lambda: sum(each[0] for each in runs), memory=lambda: runs[-1][1]
    )


dnnlpy = partial(_runner, _dnnlpy)
openvino = partial(_runner, _openvino)
onnxruntime = partial(_runner, _onnxruntime)
dnnlpy_compiled = partial(_runner, partial(_pytorch, "dnnlpy"))
inductor = partial(_runner, partial(_pytorch, "inductor"))
eager = partial(_runner, partial(_pytorch, None))
