"""OpenVINO in float32, set for latency."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.contestants.onnx_model import float_model
from benchmarks.workloads import Network, random_floats


@cache
def _core() -> Any:
    # `import openvino` would load the model converter, which reports usage. None blocks an import.
    blocked: dict[str, Any] = dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])
    sys.modules.update(blocked)
    return import_module("openvino").Core()


def float32(net: Network) -> Runner:
    net = net.at_least_2d()
    src, single = random_floats(net.src_shape), len(net.layers) == 1
    model = _core().read_model(float_model(net, src).SerializeToString())
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "PERF_COUNT": single,
    }
    request = _core().compile_model(model, "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = src
    runs = 0

    def run() -> Any:
        nonlocal runs
        runs += 1
        return request.infer(share_outputs=True)

    def kernel_seconds() -> float:
        """The counters hold each node's mean over all runs so far."""
        nodes = [node for node in request.profiling_info if node.node_type != "Reorder"]
        return runs * float(sum(node.real_time.total_seconds() for node in nodes))

    def result(outputs: Any) -> Any:
        return np.asarray(outputs[0])

    return Runner(run, result, clock=kernel_seconds) if single else Runner(run, result)
