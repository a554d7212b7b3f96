"""The wide unsigned integers, the 8-bit floats, shifts, packed blocks and running products."""

import ml_dtypes
import numpy as np
import onnx.reference
import pytest
from onnx import helper
from onnx_models import ints, noise, one_node, run_node
from tolerances import F32_FUNCTION

from dnnlpy._interop.onnx.operators.packed import _FORMATS
from dnnlpy._problems.types import FLOAT8

code_of = helper.np_dtype_to_tensor_dtype


def run(op, x, *constants, **options):
    return run_node(op, x, *constants, opset=29, **options)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


UNSIGNED = {
    "Div": np.floor_divide,
    "Less": np.less,
    "Mul": np.multiply,
    "Sub": np.subtract,
    "Mod": np.mod,
    "Max": np.maximum,
    "BitwiseXor": np.bitwise_xor,
}


@pytest.mark.parametrize(
    ("op", "dtype", "on_the_device"),
    [
        *((op, dtype, False) for op in UNSIGNED for dtype in (np.uint32, np.uint64)),
        *((op, np.uint64, True) for op in ("Div", "Less", "Sub")),
    ],
)
def test_unsigned_arithmetic_uses_the_top_bit(device, op, dtype, on_the_device):
    x = noise(37, dtype=dtype)
    y = x[::-1] >> np.arange(37, dtype=dtype) % 5
    y[3] = 0
    with np.errstate(divide="ignore"):
        expected = UNSIGNED[op](x, y)
    assert_same(run(op, x, y, device=device if on_the_device else "reference"), expected)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_unsigned_reductions_use_the_top_bit(dtype):
    x = noise(5, 9, dtype=dtype)
    assert_same(run("ReduceMax", x, ints(1)), x.max(1, keepdims=True))
    assert_same(run("ReduceSum", x, ints(1)), x.sum(1, dtype, keepdims=True))
    assert_same(run("ArgMin", x, axis=1), x.argmin(1, keepdims=True))
    assert_same(run("MatMul", x, x.T.copy()), x @ x.T)


@pytest.mark.parametrize("other", [np.float64, np.int64])
def test_uint64_converts_in_both_directions(where, other):
    x = noise(19, dtype=np.uint64) >> 11 << 11
    there = run("Cast", x, to=code_of(np.dtype(other)), device=where)
    assert_same(there, x.astype(other))
    assert_same(run("Cast", there, to=code_of(x.dtype), device=where), x)


@pytest.mark.parametrize(
    ("dtype", "direction"), [(np.int64, "RIGHT"), (np.uint64, "RIGHT"), (np.int8, "LEFT")]
)
def test_shifts_by_every_distance(where, dtype, direction):
    x, distances = noise(6, 1, dtype=dtype), np.arange(-2, 67).astype(dtype)
    expected = x << distances if direction == "LEFT" else x >> distances
    assert_same(run("BitShift", x, distances, direction=direction, device=where), expected)


def around_every_value(dtype):
    """Each value, each tie between two, and their neighbours in float32."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    ordered = np.unique(values[np.isfinite(values)]).astype(np.float64)
    ends = ordered[-1] * (1 + np.arange(8) / 32)
    x = np.concatenate([values, (ordered[1:] + ordered[:-1]) / 2, ends, -ends, [np.inf, -np.inf]])
    x = x.astype(np.float32)
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", FLOAT8[:4], ids=str)
def test_float8_rounds_to_the_nearest(device, dtype, saturate):
    x, largest = around_every_value(dtype), float(ml_dtypes.finfo(dtype).max)
    where = device if dtype == FLOAT8[0] and saturate else "reference"
    found = run("Cast", x, to=code_of(dtype), saturate=saturate, device=where)
    expected = (np.clip(x, -largest, largest) if saturate else x).astype(dtype)
    assert_same(found.view(np.uint8), expected.view(np.uint8))
    back = run("Cast", found, to=code_of(x.dtype), device=where)
    assert_same(back, expected.astype(np.float32))


@pytest.mark.parametrize(
    ("mode", "saturate", "codes"),
    [
        ("up", 1, [0, 0, 1, 127, 128, 128, 254, 254, 255]),
        ("down", 1, [0, 0, 0, 127, 127, 127, 254, 254, 255]),
        ("nearest", 0, [255, 0, 1, 127, 127, 128, 254, 255, 255]),
    ],
)
def test_powers_of_two_round_by_their_mode(mode, saturate, codes):
    x = np.array([0, 2.0**-127, 1.5 * 2.0**-127, 1, 1.4, 1.5, 2.0**127, np.inf, np.nan], "f")
    found = run("Cast", x, to=code_of(FLOAT8[4]), saturate=saturate, round_mode=mode)
    assert found.view(np.uint8).tolist() == codes


def test_float8_takes_no_arithmetic():
    x = noise(3).astype(FLOAT8[0])
    with pytest.raises(ValueError, match="Add"):
        run("Add", x, x)


@pytest.mark.parametrize("name", _FORMATS)
def test_packed_blocks_decode_as_in_onnx(name):
    elements, size, _ = _FORMATS[name]
    x = noise(40 * size, dtype=np.uint8)
    options = {"format": name, "shape": [20, 2 * elements], "output_dtype": 1}
    evaluator = onnx.reference.ReferenceEvaluator(
        one_node("DequantizePacked", x, opset=29, **options)
    )
    with np.errstate(all="ignore"):
        (expected,) = evaluator.run(None, {"x": x})
    assert_same(run("DequantizePacked", x, **options), expected)


def test_running_products(where):
    x = 1 + noise(3, 50) / 9
    found = run("CumProd", x, np.int64(1), exclusive=1, reverse=1, device=where)
    expected = [[row[i + 1 :].astype(float).prod() for i in range(50)] for row in x]
    np.testing.assert_allclose(found, expected, F32_FUNCTION)


def test_running_log_sums_do_not_overflow(where):
    x = noise(9, 11) * 300
    x[:3, 0], x[4, 1], x[2:4, 2] = -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x.astype(float))
    np.testing.assert_allclose(run("LogCumSumExp", x, device=where), expected, F32_FUNCTION)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_16_bit_quantisation_saturates(where, dtype):
    x, scale, zero_point = noise(3, 50) * 9000, np.float32([0.25, 1, 0.1]), dtype([5, 900, 31000])
    limits = np.iinfo(dtype)
    codes = np.clip(np.rint(x.T / scale) + zero_point, limits.min, limits.max).T.astype(dtype)
    assert_same(run("QuantizeLinear", x, scale, zero_point, axis=0, device=where), codes)
    real = ((codes.T.astype(np.float32) - zero_point) * scale).T
    assert_same(run("DequantizeLinear", codes, scale, zero_point, axis=0), real)
