"""Requests from as many Python threads as cores. A request's time is 1 / requests a second."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contestants import Runner, in_spells
from benchmarks.contestants.ov_core import compile_model, openvino
from benchmarks.models import Model

Serve = Callable[[], Any]  # gives the result of one request


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _side_by_side(servers: list[Serve]) -> Runner:
    pool = ThreadPoolExecutor(len(servers))

    def rate_of(serve: Serve, seconds: float) -> float:
        start, requests = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            serve()
            requests += 1
        return requests / elapsed

    def spell(seconds: float) -> float:
        return 1 / sum(pool.map(partial(rate_of, seconds=seconds), servers))

    return in_spells(spell, servers[0]())


def _dnnlpy(threads: int | None, work: Model) -> Runner:
    import dnnlpy as dn

    model = dn.load(work.path(), threads=threads)
    return _side_by_side([partial(model, work.input()) for _ in range(_cores())])


dnnlpy = partial(_dnnlpy, 1)
dnnlpy_default = partial(_dnnlpy, None)


def onnxruntime(work: Model) -> Runner:
    """One session, so that the threads share its weights."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(work.path(), options, ["CPUExecutionProvider"])

    def serve(feed: dict[str, Any]) -> Any:
        return session.run(None, feed)[0]

    name = session.get_inputs()[0].name
    return _side_by_side([partial(serve, {name: work.input()}) for _ in range(_cores())])


def _for_throughput(work: Model) -> Any:
    """With a stream for each core. Its hint alone may choose fewer, of several threads each."""
    return compile_model(work.path(), "f32", PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=_cores())


def openvino_threads(work: Model) -> Runner:
    compiled = _for_throughput(work)

    def server() -> Serve:
        request = compiled.create_infer_request()
        request.get_input_tensor().data[...] = work.input()
        return lambda: request.infer(share_outputs=True)[0]

    return _side_by_side([server() for _ in range(_cores())])


def openvino_queue(work: Model) -> Runner:
    """OpenVINO's own choice of streams, which one thread keeps supplied with requests."""
    compiled = compile_model(work.path(), "f32", PERFORMANCE_HINT="THROUGHPUT")
    streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
    queue = openvino().AsyncInferQueue(compiled, 2 * streams)
    for i in range(len(queue)):
        queue[i].get_input_tensor().data[...] = work.input()

    def spell(seconds: float) -> float:
        start, requests = time.perf_counter(), 0
        while time.perf_counter() - start < seconds or requests % streams:
            queue.start_async()
            requests += 1
        queue.wait_all()
        return (time.perf_counter() - start) / requests

    return in_spells(spell, np.array(compiled(work.input())[0]))
