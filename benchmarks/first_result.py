"""A whole program that loads a model and runs it once. The `start` suite times it from outside.

python -m benchmarks.first_result LIBRARY MODEL.onnx INPUT.npy [OPENVINO_CACHE]
"""

import pickle
import sys
import time
from typing import Any

import numpy as np


def _dnnlpy(path: str, x: Any) -> Any:
    import dnnlpy as dn

    return dn.load(path)(x)


def _openvino(path: str, x: Any, cache: str = "") -> Any:
    from benchmarks.contestants.ov_core import compile_model

    return compile_model(path, "f32", CACHE_DIR=cache)(x)[0]


def _onnxruntime(path: str, x: Any) -> Any:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def _empty_kernel(path: str, x: Any) -> None:
    """What no start through SYCL can avoid: the runtime, and one kernel's binary from disk."""
    from dnnlpy._runtime import compiler, discovery

    device = discovery.resolve(None)
    assert device
    kernel = compiler.kernel_for(device, "kernel void empty() {}", "empty")
    device.queue.submit(kernel, [], [1])


_LIBRARIES: dict[str, Any] = {
    "dnnlpy": _dnnlpy,
    "openvino": _openvino,
    "onnxruntime": _onnxruntime,
    "empty-kernel": _empty_kernel,
}


def peak_bytes() -> int:
    """Not `getrusage`, whose figure includes the parent's memory at the fork."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    library, path, input_path, *options = sys.argv[1:]
    result = _LIBRARIES[library](path, np.load(input_path), *options)
    now = time.monotonic()  # all processes share this clock
    if "torch" in sys.modules:
        sys.exit(f"{library} imported PyTorch")
    pickle.dump((now, peak_bytes(), result), sys.stdout.buffer)
