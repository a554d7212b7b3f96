"""Runs a graph in three ways: as written, after passes and layout in NumPy, and on the device."""

import numpy as np
from tolerances import F32_MODEL

from dnnlpy._graph.compiled import CompiledGraph
from dnnlpy._graph.evaluate import data_of, evaluate
from dnnlpy._graph.graph import Graph, Value
from dnnlpy._graph.in_place import overwrite_inputs
from dnnlpy._graph.layout import Output, lay_out
from dnnlpy._graph.pipeline import optimise
from dnnlpy._graph.settings import Settings
from dnnlpy._graph.text import operators
from dnnlpy._primitives.runner import ReferenceRunner
from dnnlpy._problems.tensor import Spec, dense
from dnnlpy._runtime import discovery
from dnnlpy._runtime.array import geometry
from dnnlpy.codegen import Target
from dnnlpy.codegen._arch import Arch


def graph_of(function, *arrays):
    inputs = tuple(Value(array.shape, array.dtype) for array in arrays)
    outputs = function(*inputs)
    return Graph(inputs, tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,))


def _plain_outputs(graph):
    return [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]


def placed_nodes(graph, arrays):
    optimised = optimise(graph, Settings(), Target(Arch.cpu, vector_bytes=64))
    nodes, _ = lay_out(optimised, [geometry(array) for array in arrays], _plain_outputs(graph))
    return list(overwrite_inputs(nodes))


def launches(graph, arrays):
    return [operators(node.operation) for node in placed_nodes(graph, arrays)]


def as_written(graph, arrays):
    return evaluate(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)))


def as_placed(graph, arrays):
    """Each placed node on the reference, in memory that starts as NaN. The inputs are dense."""
    results = [np.full(value.shape, 77, value.dtype) for value in graph.outputs]
    memories = dict(zip(graph.inputs, arrays, strict=True))
    memories |= {Output(i): result for i, result in enumerate(results)}

    def view(storage):
        memory, tensor, offset = storage
        if memory not in memories:
            filled = np.full(memory.size * memory.dtype.itemsize, 255, np.uint8)
            memories[memory] = (
                np.array(data_of(memory), order="C") if memory.is_constant else filled
            )
        size = tensor.dtype.itemsize
        flat = memories[memory].ravel("K").view(np.uint8)
        strides = [stride * size for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, flat, offset * size, strides)

    for operation, inputs, outs in placed_nodes(graph, arrays):
        given = {name: view(storage) for name, storage in inputs.items()}
        ReferenceRunner(operation, None)(given, tuple(map(view, outs.values())), None)
    return results


def on_device(graph, arrays, device):
    tensors = [geometry(array) for array in arrays]
    found = discovery.resolve(device)
    results = [np.full(value.shape, 77, value.dtype) for value in graph.outputs]
    CompiledGraph(graph, tensors, _plain_outputs(graph), found, Settings()).bind().run(
        arrays, results
    )
    return results


def assert_close(found, expected, tolerance=F32_MODEL):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.float64), b.astype(np.float64)
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * largest)
