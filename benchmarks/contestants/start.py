"""From starting Python to a model's first result. Every run is a new process."""

import compileall
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.contestants import Runner
from benchmarks.models import ROOT, Model


class _Starts:
    """Counts the time up to each result, without the time that the process takes to exit."""

    def __init__(self, library: str, model: Model) -> None:
        files = str(model.path()), str(model.path("x.npy"))
        self._command = [sys.executable, "-m", "benchmarks.first_result", library, *files]
        self._seconds = 0.0
        self._peak_bytes = 0

    def run(self, *arguments: str, **variables: str) -> Any:
        # The race's settings of malloc would raise the peak memory.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
        start = time.monotonic()
        output = subprocess.check_output([*self._command, *arguments], env=environment | variables)
        end, self._peak_bytes, result = pickle.loads(output)
        self._seconds += end - start
        return result

    def runner(self, run: Callable[[], Any]) -> Runner:
        return Runner(
            run, lambda result: result, clock=lambda: self._seconds, memory=lambda: self._peak_bytes
        )


def _dnnlpy_starts(model: Model) -> _Starts:
    # pip compiles what it installs, as it did the peer, but not a clone's own files.
    compileall.compile_dir(ROOT / "dnnlpy", quiet=1)
    return _Starts("dnnlpy", model)


def dnnlpy_warm(model: Model) -> Runner:
    """The race's first, untimed run fills the cache."""
    starts = _dnnlpy_starts(model)
    return starts.runner(starts.run)


def dnnlpy_cold(model: Model) -> Runner:
    starts = _dnnlpy_starts(model)

    def run() -> Any:
        with TemporaryDirectory() as empty_cache:
            return starts.run(DNNLPY_CACHE_DIR=empty_cache)

    return starts.runner(run)


def empty_kernel(model: Model) -> Runner:
    starts = _Starts("empty-kernel", model)
    return starts.runner(starts.run)


def onnxruntime(model: Model) -> Runner:
    starts = _Starts("onnxruntime", model)
    return starts.runner(starts.run)


def openvino_cached(model: Model) -> Runner:
    """With OpenVINO's cache of compiled models, which is off unless a program asks for it."""
    starts = _Starts("openvino", model)
    return starts.runner(lambda: starts.run(str(model.path("openvino-cache"))))
