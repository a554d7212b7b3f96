"""Folds constants for each channel, such as a batch norm's, into a layer's weights and bias."""

import numpy as np

from ..._problems import conv
from ..._problems.gemm import Matmul
from ..._problems.types import F32, F64, FLOATS
from .. import ops
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..match import arguments, either_way, is_bare
from ..rewrite import IsPrivate, rewrite

_LARGEST = 2.0**20  # a larger constant might overflow a weight, or swallow a bias
_SMALLEST_FACTOR = 2.0**-60  # a smaller one might make a weight underflow


def fold_affine(graph: Graph) -> Graph:
    """A vector that is added after a layer with no bias always becomes its bias.

    The other folds change how a sum is rounded. So they apply only to convolutions in float32 or
    float64 whose algorithm is not "direct".
    """
    return rewrite(graph, _folded)


def _folded(value: Value, is_private: IsPrivate) -> Value | None:
    readings = [(op, *pair) for op in ("add", "mul") for pair in either_way(value, op)]
    readings += [(op, pair[0], pair[1]) for op in ("sub", "div") if (pair := arguments(value, op))]
    for op, layer, operand in readings:
        if not _is_layer(layer) or not is_private(layer) or not layer.has_shape_of(value):
            continue
        assert layer.node is not None
        vector, inputs = _for_each_channel(operand, layer), dict(layer.node.inputs)
        if vector is None:
            continue
        if op == "add" and "bias" not in inputs:
            return apply(layer.operation, **inputs, bias=vector)
        if not _may_regroup(layer) or not _is_moderate(op, vector):
            continue
        if op in ("mul", "div"):
            inputs["weights"] = ops.step(op, inputs["weights"], _along_weights(vector, layer))
        if "bias" in inputs:
            inputs["bias"] = ops.step(op, inputs["bias"], vector)
        elif op == "sub":
            inputs["bias"] = ops.step("neg", vector)
        return apply(layer.operation, **inputs)
    return None


def _is_layer(value: Value) -> bool:
    """Whether it is a plain convolution or product of floats, with an axis of output channels."""
    if not (is_bare(value, conv.Forward) or is_bare(value, Matmul)) or value.dtype not in FLOATS:
        return False
    assert value.node is not None
    return value.node.inputs.keys() <= {"src", "weights", "bias"} and value["weights"].rank > 1


def _for_each_channel(operand: Value, layer: Value) -> Value | None:
    """The operand as a vector, if it varies along no axis but the layer's channels."""
    axis = 1 if isinstance(layer.operation, conv.Forward) else layer.rank - 1
    aligned = (1,) * (layer.rank - operand.rank) + operand.shape
    if operand.dtype != layer.dtype or any(n != 1 for i, n in enumerate(aligned) if i != axis):
        return None
    return ops.expand(ops.reshape(operand, (aligned[axis],)), (layer.shape[axis],))


def _along_weights(vector: Value, layer: Value) -> Value:
    """A value for each output channel of a convolution, shaped to broadcast with its weights."""
    operation, weights = layer.operation, layer["weights"]
    taps = (1,) * (weights.rank - 2)
    if not operation.transposed:
        return ops.reshape(vector, (weights.shape[0], 1, *taps))
    # Transposed weights are (all input channels, the output channels of one group, *kernel).
    groups, (inputs, outputs) = operation.groups, weights.shape[:2]
    of_groups = ops.reshape(vector, (groups, 1, outputs))
    repeated = ops.expand(of_groups, (groups, inputs // groups, outputs))
    return ops.reshape(repeated, (inputs, outputs, *taps))


def _may_regroup(layer: Value) -> bool:
    assert layer.node is not None
    own = [value for name, value in layer.node.inputs.items() if name != "src"]
    is_exact = isinstance(layer.operation, Matmul) or layer.operation.algorithm == "direct"
    is_wide = layer.dtype in (F32, F64)
    return is_wide and not is_exact and all(v.is_constant and v.dtype == layer.dtype for v in own)


def _is_moderate(op: str, vector: Value) -> bool:
    if not vector.is_constant:
        return False
    sizes = np.abs(data_of(vector))
    if op == "div":
        return bool(np.all((sizes >= 1 / _LARGEST) & (sizes <= 1 / _SMALLEST_FACTOR)))
    underflows = op == "mul" and np.any((sizes > 0) & (sizes < _SMALLEST_FACTOR))
    return bool(np.all(sizes <= _LARGEST) and not underflows)
