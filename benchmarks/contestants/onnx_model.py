"""A network as an ONNX model, for ONNX Runtime and OpenVINO."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from benchmarks.workloads import DST_SCALE, SRC_SCALE, Layer, Network

SRC = "src"


def make_model(
    nodes: Iterable[NodeProto],
    inputs: Mapping[str, NDArray[Any]],
    output: str,
    constants: Iterable[TensorProto],
) -> ModelProto:
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    graph = helper.make_graph(
        list(nodes), "network", typed, [ValueInfoProto(name=output)], list(constants)
    )
    opsets = [("", 17), ("com.microsoft", 1), ("com.microsoft.nchwc", 1)]
    imports = [helper.make_opsetid(*opset) for opset in opsets]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"node{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def _constant(self, array: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, src: NDArray[Any]) -> ModelProto:
        return make_model(self.nodes, {SRC: src}, self.nodes[-1].name, self.constants)


def _window(layer: Layer) -> dict[str, Any]:
    return {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": layer.padding * 2}


def float_model(net: Network, src: NDArray[Any]) -> ModelProto:
    graph = _Graph()
    values = [SRC]
    for layer in net.layers:
        x = values[layer.src]
        window = _window(layer)
        if layer.op == "conv":
            y = graph.add("Conv", x, layer.weights(), layer.bias(), group=layer.groups, **window)
        elif layer.op == "linear":
            weights = layer.weights().reshape(layer.channels, -1)
            y = graph.add("Gemm", graph.add("Flatten", x), weights, layer.bias(), transB=1)
        elif layer.op == "max_pool":
            y = graph.add("MaxPool", x, **window)
        elif layer.is_global_average:
            y = graph.add("GlobalAveragePool", x)
        else:
            y = graph.add("AveragePool", x, count_include_pad=1, **window)
        if layer.residual is not None:
            y = graph.add("Add", y, values[layer.residual])
        values.append(graph.add("Relu", y) if layer.relu else y)
    return graph.model(src)


def _scales_and_zero_points(layer: Layer) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Those of the source, the weights and the result."""
    scales = (np.array(s, np.float32) for s in (SRC_SCALE, layer.weight_scale, DST_SCALE))
    zeros = (np.zeros((), dtype) for dtype in (np.uint8, np.int8, np.uint8))
    return list(zip(scales, zeros, strict=True))


def int8_model(layer: Layer, src: NDArray[Any], unsigned_weights: bool = False) -> ModelProto:
    """uint8 in and out with zero point 0, so that the conversion is also the ReLU."""
    graph = _Graph()
    of_src, of_weights, of_dst = _scales_and_zero_points(layer)
    bias = np.rint(layer.bias() / (SRC_SCALE * layer.weight_scale)).astype(np.int32)
    weights: NDArray[Any] = layer.weight_bytes()
    if unsigned_weights:
        weights, of_weights = weights.view(np.uint8) ^ 128, (of_weights[0], np.array(128, np.uint8))
    operands = *of_src, weights, *of_weights, *of_dst, bias
    graph.add("QLinearConv", SRC, *operands, group=layer.groups, **_window(layer))
    return graph.model(src)


def dequantising_model(layer: Layer, src: NDArray[Any]) -> ModelProto:
    """The same layer with explicit conversions, which is the form that OpenVINO runs in int8."""
    graph = _Graph()
    of_src, of_weights, of_dst = _scales_and_zero_points(layer)
    x = graph.add("DequantizeLinear", SRC, *of_src)
    weights = graph.add("DequantizeLinear", layer.weight_bytes(), *of_weights)
    y = graph.add("Conv", x, weights, layer.bias(), group=layer.groups, **_window(layer))
    graph.add("QuantizeLinear", y, *of_dst)
    return graph.model(src)
