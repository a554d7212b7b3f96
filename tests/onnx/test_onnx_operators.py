"""What ONNX's node tests leave out: older opsets, attributes together, integers, empty tensors."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_node, floats, ints, noise, run_node

X = noise(2, 4, 7, 6)
AUTO_PADS = ("SAME_UPPER", "SAME_LOWER", "VALID")


@pytest.mark.parametrize(
    ("op", "constants", "options"),
    [
        ("Softmax", (), {"opset": 11}),
        ("Softmax", (), {"opset": 12, "axis": -2}),
        ("LogSoftmax", (), {"opset": 9, "axis": 0}),
        ("Hardmax", (), {"opset": 11}),
        ("Clip", (), {"opset": 9, "min": -0.5, "max": 0.25}),
        ("Clip", (np.float32(1), np.float32(-1)), {"opset": 11}),
        ("Clip", (None, np.float32(0.5)), {"opset": 11}),
        ("Pad", (), {"opset": 9, "pads": [0, 1, 2, -1, 0, 0, -3, 2], "value": 1.5}),
        ("Pad", (ints(0, 0, -2, 3, 0, 0, 3, -1),), {"opset": 11, "mode": "reflect"}),
        ("Slice", (), {"opset": 9, "starts": [1, -3], "ends": [9, -1], "axes": [1, 3]}),
        ("Slice", (ints(-99), ints(-99), ints(2), ints(-1)), {}),
        ("Slice", (ints(2**63 - 1), ints(-(2**63)), ints(-1), ints(-2)), {}),
        ("Split", (), {"opset": 11, "axis": -2, "split": [3, 0, 4], "outputs": 3}),
        ("Split", (), {"axis": 2, "num_outputs": 3, "outputs": 3}),
        ("Unsqueeze", (), {"opset": 11, "axes": [-1, 0, 3]}),
        ("ReduceSum", (), {"opset": 11, "axes": [-1, 1], "keepdims": 0}),
        ("ReduceMean", (), {"opset": 13}),
        ("ReduceSumSquare", (ints(),), {"noop_with_empty_axes": 1}),
        ("Reshape", (ints(0, -1, 0),), {"opset": 11}),
        ("Tile", (ints(2, 1, 0, 3),), {}),
        ("Upsample", (floats(1, 1, 2, 1.5),), {"opset": 9}),
        ("Upsample", (), {"opset": 7, "scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
        ("BatchNormalization", (*noise(3, 4), noise(4) ** 2), {"opset": 9}),
        ("GroupNormalization", (floats(2, 3), floats(-1, 1)), {"num_groups": 2}),
        ("LayerNormalization", (noise(6), noise(7, 1)), {"axis": 2, "outputs": 3}),
        ("PRelu", (noise(6),), {}),
        ("PRelu", (noise(4, 1, 1),), {"opset": 9}),
        ("LRN", (), {"size": 3, "alpha": 0.5}),
        ("CumSum", (np.int32(-2),), {"exclusive": 1, "reverse": 1}),
        ("ScatterND", (ints(1, -1, 0, 2).reshape(2, 2), noise(2, 7, 6)), {}),
        ("ScatterElements", (ints(5, -1).reshape(2, 1, 1, 1), noise(2, 1, 1, 1)), {"axis": 2}),
        ("GatherND", (ints(-1, 2, 0, -7).reshape(2, 1, 2),), {"batch_dims": 1}),
        ("Einsum", (noise(6, 3), noise(3, 4)), {"equation": "...cij,jk,kc->i...c"}),
    ],
)  # fmt: skip
def test_attributes_and_older_opsets(op, constants, options):
    assert_node(op, X, *constants, **options)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]])
def test_automatic_padding(auto_pad, strides):
    window = {"auto_pad": auto_pad, "strides": strides, "kernel_shape": [2, 4]}
    assert_node("Conv", X, noise(6, 2, 2, 4), noise(6), group=2, **window)
    assert_node("ConvTranspose", X, noise(4, 3, 2, 4), noise(6), group=2, **window)
    assert_node("MaxPool", X, **window)
    assert_node("AveragePool", X, count_include_pad=1, **window)


@pytest.mark.parametrize(
    "options",
    [
        {"output_shape": [13, 17]},
        {"output_shape": [14, 18], "auto_pad": "SAME_UPPER"},
        {"output_padding": [1, 2], "pads": [1, 0, 2, 1], "dilations": [2, 1]},
    ],
)
def test_the_size_of_a_transposed_convolution(options):
    assert_node("ConvTranspose", X, noise(4, 3, 3, 4), strides=[2, 3], **options)


@pytest.mark.parametrize(("ceil_mode", "flag"), list(itertools.product((0, 1), repeat=2)))
def test_pooling(ceil_mode, flag):
    window = {"kernel_shape": [2, 3, 3], "strides": [2, 3, 2], "pads": [1, 0, 1, 0, 1, 1]}
    x = noise(2, 3, 5, 7, 6)
    assert_node("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=flag, **window)
    dilated = window | {"dilations": [2, 1, 2], "ceil_mode": ceil_mode, "opset": 19}
    assert_node("AveragePool", x, **dilated)
    assert_node("MaxPool", x, storage_order=flag, outputs=2, **dilated)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize(
    "mode", ["linear", "cubic", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
)
def test_resize(coordinates, mode):
    options = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    options["coordinate_transformation_mode"] = coordinates
    x = noise(1, 2, 10, 9)
    for scales in ((2, 3), (0.7, 1 / 3), (0.55, 1.5)):
        assert_node("Resize", x, floats(), floats(1, 1, *scales), opset=11, **options)
    for sizes in ((1, 18), (5, 17)):
        assert_node("Resize", x, None, None, ints(1, 2, *sizes), **options)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_exact(dtype, device):
    a = noise(5, 9, dtype=dtype)
    b = noise(9, 3, dtype=dtype)
    np.testing.assert_array_equal(run_node("MatMul", a, b, device=device), a @ b, strict=True)
    c = noise(3, dtype=dtype)
    result = run_node("Gemm", a, b.T, c, transB=1, alpha=3.0, beta=-2.0)
    np.testing.assert_array_equal(result, 3 * (a @ b) - 2 * c, strict=True)
    np.testing.assert_array_equal(
        run_node("CumSum", a, np.int64(1)), a.cumsum(1, dtype), strict=True
    )
    divisors = np.array([3, -3, 7, -7, 1, 2, -2, 1000, -1000], dtype)
    assert_node("Div", a, divisors)
    assert_node("Mod", a, divisors)
    small = a % 19 - 9
    assert_node("Pow", small, np.arange(9, dtype=dtype))
    assert_node("Pow", abs(small), np.float32(1.5))
    for op in ("ReduceMean", "ReduceL2", "ReduceProd", "ReduceL1"):
        assert_node(op, small, ints(0))


@pytest.mark.parametrize(
    ("op", "shape", "constants", "options"),
    [
        ("Conv", (0, 2, 5), (noise(3, 2, 2),), {}),
        ("MaxPool", (0, 2, 5), (), {"kernel_shape": [2]}),
        ("MatMul", (3, 0), (noise(0, 2),), {}),
        ("Softmax", (0, 3), (), {"opset": 11}),
        ("Concat", (2, 0), (noise(2, 3),), {"axis": 1}),
        ("Pad", (0, 2), (ints(1, 0, 1, 1),), {}),
        ("Gather", (3, 2), (ints(),), {}),
        ("Reshape", (0, 3), (ints(3, 0),), {"allowzero": 1}),
        ("Flatten", (2, 0, 3), (), {"axis": 2}),
        ("ReduceSum", (2, 0), (ints(1),), {}),
        ("ReduceMax", (2, 0), (ints(1),), {}),
    ],
)
def test_empty_tensors(op, shape, constants, options, device):
    assert_node(op, noise(*shape), *constants, device=device, **options)


def test_a_norm_of_halves_does_not_overflow_inside():
    x = np.full(4, 300, np.float16)
    assert run_node("ReduceL2", x).tolist() == [600]


def test_an_index_of_gather_nd_cannot_spill_into_the_next_axis():
    for indices in ([0, 4], [1, -5], [-3, 0], [2**62, 0]):
        with pytest.raises(IndexError):
            run_node("GatherND", X, ints(*indices))
