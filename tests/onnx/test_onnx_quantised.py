"""The quantised operators, against plain integer arithmetic and ONNX Runtime's quantiser."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_models import assert_node, floats, noise, one_node, oracle, parsed, run_node
from onnxruntime import quantization
from tolerances import F32_MODEL

import dnnlpy as dn

BYTES = (np.uint8, np.int8)


@pytest.mark.parametrize("dtype", BYTES)
def test_ties_go_to_even_before_the_zero_point_is_added(dtype, device):
    x = floats(0.25, 0.75, 1.25, -0.25, -0.75, 1e9, -1e9, np.inf)
    info = np.iinfo(dtype)
    result = run_node("QuantizeLinear", x, np.float32(0.5), dtype(3), device=device)
    assert result.tolist() == [3, 5, 5, 3, 1, info.max, info.min, info.max]


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(BYTES, repeat=2)))
def test_zero_points_of_rows_and_columns(a_type, b_type):
    a = noise(2, 3, 700, dtype=a_type)
    b = noise(2, 700, 3, dtype=b_type)
    for a_shape, b_shape in itertools.product([(), (3,), (2, 3, 1)], [(), (3,), (2, 1, 3)]):
        a_zero = noise(*a_shape, dtype=a_type)
        b_zero = noise(*b_shape, dtype=b_type)
        rows = a_zero[:, None] if a_shape == (3,) else a_zero
        expected = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - b_zero)
        result = run_node("MatMulInteger", a, b, a_zero, b_zero)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_convolution_pads_with_its_zero_point(device):
    x = noise(1, 8, 6, 5, dtype=np.uint8)
    w = noise(4, 8, 3, 3, dtype=np.uint8)
    assert_node("ConvInteger", x, w, np.uint8(131), np.uint8(7), pads=[1, 2, 1, 0], device=device)


def test_products_of_other_widths_are_refused_at_load():
    x = noise(3, 3, dtype=np.int16)
    with pytest.raises(dn.UnsupportedError, match="int16"):
        dn.load(one_node("MatMulInteger", x, x))


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_the_files_of_the_quantiser(form, tmp_path, device):
    text = """(float[1,8,6,6] x) => (float[1,16,6,5] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        y = MatMul(c, m)
    }"""
    onnx.save(parsed(text, w=noise(16, 8, 3, 3), b=noise(16), m=noise(6, 5)), tmp_path / "a.onnx")
    x = noise(1, 8, 6, 6)

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    paths = (tmp_path / "a.onnx", tmp_path / "b.onnx")
    # Weights of 7 bits keep ONNX Runtime exact on a CPU without VNNI.
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, reduce_range=True, op_types_to_quantize=["MatMul"])
    else:
        quantization.quantize_static(
            *paths,
            Reader(),
            quantization.QuantFormat[form],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    (expected,) = oracle(onnx.load(paths[1]), x)
    errors = np.abs(dn.load(paths[1], device=device)(x) - expected)
    # A value on a tie may round either way, which moves a few results by a step.
    assert np.mean(errors > F32_MODEL) < 0.02
    assert errors.max() <= np.ptp(expected) / 254
