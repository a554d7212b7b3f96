"""OpenVINO, set for latency, with its input and output in its own tensors."""

from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.contestants import Runner
from benchmarks.contestants.onnx_model import dequantising_model, float_model
from benchmarks.contestants.ov_core import compile_model, core, openvino
from benchmarks.models import Model
from benchmarks.workloads import DST_SCALE, Network, random_bytes, random_floats

_DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_LAYOUT_CHANGES = ("Reorder", "Convert")


def float32(work: Network | Model) -> Runner:
    return _floats(work, "f32")


def float16(work: Network | Model) -> Runner:
    """Without float16 instructions, it computes in float32, as dnnlpy does.

    Left to itself it would take bfloat16 there, which has three bits fewer than the data.
    """
    return _floats(work, "f16" if _cpu_has("FP16") else "f32")


def bfloat16(work: Network | Model) -> Runner | None:
    """Without bfloat16 instructions it would ignore the hint, and run in float32."""
    return _floats(work, "bf16") if _cpu_has("BF16") else None


def int8(work: Network | Model) -> Runner:
    if isinstance(work, Model):
        return _whole(work.path("int8.onnx"), work.input(), None)
    (layer,) = work.layers
    src = random_bytes(layer.src_shape)
    model = core().read_model(dequantising_model(layer, src).SerializeToString())
    return _one_layer(model, src, "f32", DST_SCALE)


def _cpu_has(capability: str) -> bool:
    return capability in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _floats(work: Network | Model, precision: str) -> Runner:
    if isinstance(work, Model):
        return _whole(work.path(), work.input(), precision)
    net = work.at_least_2d()
    src = random_floats(net.src_shape)
    model = core().read_model(float_model(net, src).SerializeToString())
    if len(net.layers) > 1:
        return _whole(model, src, precision)
    # A layer inside a network reads and writes the network's type.
    ends = openvino().preprocess.PrePostProcessor(model)
    for end in (ends.input(), ends.output()):
        end.tensor().set_element_type(getattr(openvino().Type, precision))
    return _one_layer(ends.build(), src.astype(_DTYPES[precision]), precision)


def _request(compiled: Any, src: NDArray[Any]) -> Any:
    request = compiled.create_infer_request()
    request.get_input_tensor().data.view(src.dtype)[...] = src  # NumPy itself has no bfloat16
    return request


def _whole(model: Path | Any, src: NDArray[Any], precision: str | None) -> Runner:
    request = _request(compile_model(model, precision), src)
    return Runner(partial(request.infer, share_outputs=True), lambda outputs: outputs[0])


def _one_layer(model: Any, src: NDArray[Any], precision: str, scale: float = 1) -> Runner:
    """The layer is charged for its kernels alone, without the changes of layout around them."""
    request = _request(compile_model(model, precision, PERF_COUNT=True), src)
    runs = 0

    def run() -> Any:
        nonlocal runs
        runs += 1
        return request.infer(share_outputs=True)

    def kernel_seconds() -> float:
        """The counters hold each node's mean over all runs so far."""
        nodes = [node for node in request.profiling_info if node.node_type not in _LAYOUT_CHANGES]
        return runs * float(sum(node.real_time.total_seconds() for node in nodes))

    def result(outputs: Any) -> NDArray[Any]:
        return outputs[0].view(src.dtype).astype(np.float32) * scale

    return Runner(run, result, clock=kernel_seconds)
