"""ONNX Runtime, fully optimised, with inputs and outputs bound once."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from benchmarks.contestants import Runner
from benchmarks.contestants.onnx_model import SRC, float_model, int8_model, make_model
from benchmarks.models import Model
from benchmarks.workloads import DST_SCALE, Network, random_bytes, random_floats

_LAYOUT_CHANGES = ("ReorderInput", "ReorderOutput", "Transpose")


def float32(work: Network | Model) -> Runner:
    if isinstance(work, Model):
        return _whole(onnx.load(work.path()), work.input())
    net = work.at_least_2d()
    src = random_floats(net.src_shape)
    model = float_model(net, src)
    return _in_best_layout(model, src) if len(net.layers) == 1 else _whole(model, src)


def int8(work: Network | Model) -> Runner:
    if isinstance(work, Model):
        return _whole(onnx.load(work.path("int8.onnx")), work.input())
    (layer,) = work.layers
    src = random_bytes(layer.src_shape)
    return _in_best_layout(int8_model(layer, src), src, DST_SCALE)


def exact_int8(work: Network | Model) -> Runner:
    """With unsigned weights, whose products it widens to 16 bits first."""
    if isinstance(work, Model):
        return _whole(onnx.load(work.path("int8.onnx")), work.input(), exact=True)
    (layer,) = work.layers
    src = random_bytes(layer.src_shape)
    return _in_best_layout(int8_model(layer, src, unsigned_weights=True), src, DST_SCALE)


def _whole(model: onnx.ModelProto, src: NDArray[Any], exact: bool = False) -> Runner:
    run, dst = _bind(_session(model, exact=exact), src)
    return Runner(run, lambda _: dst)


def _session(
    model: onnx.ModelProto, *, optimise: bool = True, save_to: str = "", exact: bool = False
) -> Any:
    options = ort.SessionOptions()
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 3
    options.optimized_model_filepath = save_to
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line, as a tensor inside a network does."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    copy[...] = array
    return copy


def _bind(session: Any, src: NDArray[Any]) -> tuple[Callable[[], object], NDArray[Any]]:
    (src_info,) = session.get_inputs()
    (dst_info,) = session.get_outputs()
    dst = _aligned(np.zeros_like(session.run(None, {src_info.name: src})[0]))
    values = [ort.OrtValue.ortvalue_from_numpy(array) for array in (_aligned(src), dst)]
    binding = session.io_binding()
    binding.bind_ortvalue_input(src_info.name, values[0])
    binding.bind_ortvalue_output(dst_info.name, values[1])
    binding.keep_alive = values
    return partial(session.run_with_iobinding, binding), dst


def _in_best_layout(model: onnx.ModelProto, src: NDArray[Any], scale: float = 1) -> Runner:
    """Time a layer without the layout changes around it, which a network would pay only once."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "optimised.onnx"))
        _session(model, save_to=path)
        graph = onnx.load(path).graph

    def part(nodes: list[onnx.NodeProto], x: NDArray[Any]) -> Any:
        piece = make_model(nodes, {nodes[0].input[0]: x}, nodes[-1].output[0], graph.initializer)
        return _session(piece, optimise=False)

    def change_layout(nodes: list[onnx.NodeProto], x: NDArray[Any]) -> Any:
        return part(nodes, x).run(None, {nodes[0].input[0]: x})[0] if nodes else x

    changes = [node for node in graph.node if node.op_type in _LAYOUT_CHANGES]
    kernels = [node for node in graph.node if node not in changes]
    src = change_layout([node for node in changes if node.input[0] == SRC], src)
    after = [node for node in changes if node.input[0] != SRC]
    run, dst = _bind(part(kernels, src), src)
    return Runner(run, lambda _: change_layout(after, dst) * scale)
