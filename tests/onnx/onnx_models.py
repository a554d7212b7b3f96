"""Small models for tests, and ONNX Runtime as the oracle."""

import contextlib
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper
from tolerances import F32_SUM

import dnnlpy as dn
from dnnlpy._graph.compiled import CompiledGraph


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def noise(*shape, dtype=np.float32):
    rng = np.random.default_rng([len(shape), *shape])
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape), dtype)


def parsed(text, opset=18, functions="", **constants):
    """A model from ONNX's text form, whose own functions are in the domain `local`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def function(text):
    return f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {text}\n'


def one_node(op, x, *constants, opset=18, outputs=1, **attributes):
    """`x` is the model's input, and the node's other inputs are constants or None."""
    names = ["" if each is None else f"c{i}" for i, each in enumerate(constants)]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], results, **attributes)],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.asarray(c), n)
            for n, c in zip(names, constants, strict=True)
            if n
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def run_node(op, x, *constants, device="reference", **options):
    return dn.load(one_node(op, x, *constants, **options), device=device)(x)


def oracle(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_as_oracle(model, *inputs, device="reference", then=()):
    """`then` has the inputs of more calls of the same model."""
    loaded = dn.load(model, device=device)
    for call in (inputs, *then):
        results = loaded(*call)
        results = results if isinstance(results, tuple) else (results,)
        for result, expected in zip(results, oracle(model, *call), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, 2 * F32_SUM, 2 * F32_SUM)
            else:
                np.testing.assert_array_equal(result, expected)


@contextlib.contextmanager
def plans_made():
    """Lists the plans that models make meanwhile."""
    plans = []

    def compiled(*arguments):
        plans.append(CompiledGraph(*arguments))
        return plans[-1]

    with mock.patch("dnnlpy._graph.compiled.CompiledGraph", compiled):
        yield plans


def assert_node(op, x, *constants, device="reference", **options):
    assert_as_oracle(one_node(op, x, *constants, **options), x, device=device)
