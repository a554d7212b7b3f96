"""An operator that ONNX does not define is checked against its translator's signature."""

import numpy as np
import onnx.parser
import pytest

import dnnlpy as dn
from dnnlpy._graph import ops
from dnnlpy._graph.graph import Value
from dnnlpy._interop.onnx.signatures import Floats
from dnnlpy._interop.onnx.table import OPERATORS, Operator


def affine(
    x: Floats, shift: Floats | None, y: Value, *, gain: float, axes: list[int] | None = None
) -> tuple[Value, Value]:
    return ops.step("add", ops.step("mul", x, gain), shift or 0.0), y


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setitem(OPERATORS, ("mine", "Affine"), Operator(affine))
    text = """<ir_version: 10, opset_import: ["mine" : 1]>
        g (float[2] x, int32[2] i) => (float[2] y) {{ {} }}"""
    return lambda node: dn.load(onnx.parser.parse_model(text.format(node)), device="reference")


def test_a_valid_node_runs(load):
    model = load('y, j = mine.Affine<gain = 2.0, axes = [1]>(x, "", i)')
    assert model(np.float32([1, 2]), np.int32([0, 0])).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("y = mine.Affine<gain = 2.0>(x, x)", ValueError, "at least 3"),
        ("y = mine.Affine<gain = 2.0>(x, x, x, x)", ValueError, "at most 3"),
        ("y, a, b = mine.Affine<gain = 2.0>(x, x, x)", ValueError, "at most 2"),
        ('y = mine.Affine<gain = 2.0>("", x, x)', ValueError, "input x is missing"),
        ("y = mine.Affine<gain = 2.0>(x, i, x)", ValueError, "shift may not have type"),
        ("y = mine.Affine(x, x, x)", ValueError, "'gain' is missing"),
        ("y = mine.Affine<gain = 2>(x, x, x)", ValueError, "must be FLOAT"),
        ("y = mine.Affine<gain = 2.0, more = 1>(x, x, x)", dn.UnsupportedError, "attribute more"),
    ],
)
def test_an_invalid_node_is_refused_at_load(load, node, error, message):
    with pytest.raises(error, match=message):
        load(node)
