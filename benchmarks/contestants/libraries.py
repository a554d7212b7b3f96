"""Replays a library's calls of its sessions, in a new process for each turn."""

import importlib
import time
from functools import partial

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.contestants.traffic import Served, in_new_processes
from benchmarks.first_result import peak_bytes
from benchmarks.libraries import Library


def _replayed(module: str, library: Library) -> Served:
    runtime = importlib.import_module(module)
    warming, timed = library.recording()
    sessions = {}
    for session in dict.fromkeys(call.session for call in warming + timed):
        options = runtime.SessionOptions()
        options.intra_op_num_threads = session.threads
        sessions[session] = runtime.InferenceSession(session.path, options)
    for session, outputs, feed in warming:
        sessions[session].run(outputs, feed)
    seconds, kept = 0.0, []
    for session, outputs, feed in timed:
        began = time.perf_counter()
        results = sessions[session].run(outputs, feed)
        seconds += time.perf_counter() - began
        kept.append(library.compared(results[0]))
    return seconds, peak_bytes(), np.concatenate(kept)


def _runner(module: str, library: Library) -> Runner:
    return in_new_processes(partial(_replayed, module, library))


dnnlpy = partial(_runner, "dnnlpy.onnxruntime")
onnxruntime = partial(_runner, "onnxruntime")
