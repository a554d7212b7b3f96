"""Greedy generation. Ours and onnxruntime-genai's include the choice of each token."""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.first_result import peak_bytes
from benchmarks.language import GGUF, PROMPT, Generation, llama_program

_CORES = len(os.sched_getaffinity(0))
_LONG_RUN = 5  # seconds


def _runner(timed: Callable[[], float], memory: Callable[[], int | None] = lambda: None) -> Runner:
    """`timed` gives the seconds to charge. Roundings of 4 bits soon lead to other tokens, so
    `benchmarks.language_accuracy` compares the results instead."""
    times: list[float] = []
    return Runner(
        lambda: times.append(timed()), lambda _: None, clock=lambda: sum(times), memory=memory
    )


def _in_process(work: Generation, generate: Callable[[], Iterator[int]]) -> Runner:
    def timed() -> float:
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in generate())
        return times[work.written + 1] - times[bool(work.written)]

    return _runner(timed, peak_bytes)


@functools.cache  # a second load would count towards the peak memory
def _loaded(load: Callable[[str], Any], path: Path) -> Any:
    return load(str(path))


@functools.cache
def _build_kernels(folder: Path) -> None:
    """In another process, since the compiler would count towards the peak memory."""
    command = [sys.executable, "-m", "dnnlpy", "generate", str(folder), "word " * PROMPT.prompt]
    subprocess.run([*command, "--max-new-tokens=3"], check=True, capture_output=True)


def dnnlpy(work: Generation) -> Runner:
    import dnnlpy as dn

    _build_kernels(work.path())
    model, ids = _loaded(dn.load, work.path() / "model.onnx"), work.ids()
    return _in_process(work, lambda: dn.generate(model, ids, max_new_tokens=work.written + 1))


def _genai_model(folder: str) -> Any:
    import onnxruntime_genai as og

    config = og.Config(folder)  # by default it takes half of the cores
    options = {"session_options": {"intra_op_num_threads": _CORES}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return og.Model(config)


def genai(work: Generation) -> Runner:
    import onnxruntime_genai as og

    model, ids = _loaded(_genai_model, work.path()), work.ids().astype(np.int32)
    length = work.prompt + work.written + 1

    def generate() -> Iterator[int]:
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = og.Generator(model, options)
        generator.append_tokens(ids)
        for _ in range(work.written + 1):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return _in_process(work, generate)


def llama_cpp(work: Generation) -> Runner | None:
    """Its first run finds out whether flash attention is quicker. A long one is not repeated."""
    if (program := llama_program("llama-bench")) is None:
        return None
    command = [program, "-m", str(GGUF), "-t", str(_CORES), "-r", "1", "-o", "json"]
    command += ["-n", str(work.written), "-p", str(0 if work.written else work.prompt)]
    command += ["-d", str(work.prompt if work.written else 0)]
    best: dict[str, Any] = {}

    def timed() -> float:
        if best.get("avg_ns", 0) < _LONG_RUN * 1e9:
            choices = str(int(best["flash_attn"])) if best else "0,1"
            done = subprocess.run([*command, "-fa", choices], check=True, capture_output=True)
            best.update(min(json.loads(done.stdout), key=lambda row: row["avg_ns"]))
        return float(best["avg_ns"]) / 1e9

    return _runner(timed)


def memory(work: Generation) -> Runner:
    """Reads as many bytes as each token does, on all cores, and does next to nothing with them."""
    parts = np.ones((_CORES, work.bytes_read // work.written // _CORES // 4), np.int32)

    def read(part: Any) -> None:
        for _ in range(work.written):
            part.max()

    def run() -> None:
        with ThreadPoolExecutor(_CORES) as pool:
            list(pool.map(read, parts))

    return Runner(run, lambda _: None)
