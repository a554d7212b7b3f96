"""GridSample, the region poolings and DeformConv: at borders, at ties, and with nothing to do."""

import itertools

import numpy as np
import pytest
from free_models import free_node, port
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_as_oracle, assert_node, floats, ints, noise, oracle
from tolerances import F16_ROUNDING, F32_MODEL, F32_SUM

import dnnlpy as dn

MODES = ("nearest", "linear", "cubic")
PADDINGS = ("zeros", "border", "reflection")
WILD = floats(np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**63), 1e9)
IMAGES = ("f4", "batch", 11, "height", "width")


def _model(op, *arrays, **attributes):
    return free_node(op, [None if each is None else port(each) for each in arrays], **attributes)


def _grid(*shape):
    """Eighths, which give exact ties and borders, and as many other numbers."""
    rng = np.random.default_rng(shape)
    eighths = rng.integers(-30, 31, shape) / 8
    return np.where(rng.random(shape) < 0.5, eighths, rng.uniform(-1.3, 1.3, shape)).astype("f4")


def _boxes(count, extent):
    """Some lie partly or wholly outside, and some are empty or upside down."""
    rng = np.random.default_rng([count, extent])
    starts = rng.integers(-2 * extent, 5 * extent, (count, 2))
    ends = starts + rng.integers(-3, 5 * extent, (count, 2))
    return np.hstack([starts, ends]).astype("f4") / 4, rng.integers(0, 2, count)


def _assert_as_reference(model, device, *inputs):
    expected = dn.load(model, device="reference")(*inputs)
    result = dn.load(model, device=device)(*inputs)
    level = F16_ROUNDING if result.dtype == np.float16 else F32_SUM
    np.testing.assert_allclose(result, expected, level, level)


@pytest.mark.parametrize(("mode", "padding"), [*itertools.product(MODES, PADDINGS)])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_as_onnx_runtime(mode, padding, corners):
    for extents in [(4, 4), (5, 9), (2, 3), *[(3, 4, 5)] * (mode != "cubic")]:
        x, grid = noise(2, 3, *extents), _grid(2, *[6] * len(extents), len(extents))
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        assert_as_oracle(_model("GridSample", x, grid, **options), x, grid)


@pytest.mark.parametrize("rank", [1, 3, 4])
@pytest.mark.parametrize("mode", MODES)
def test_grid_sample_of_other_ranks_as_onnx(mode, rank):
    x, grid = noise(1, 1, *[3] * rank), _grid(1, *[1] * (rank - 1), 9, rank) / 2
    model = _model("GridSample", x, grid, mode=mode, padding_mode="reflection")
    (expected,) = ReferenceEvaluator(model).run(None, {"x0": x, "x1": grid})
    np.testing.assert_allclose(
        dn.load(model, device="reference")(x, grid), expected, F32_SUM, F32_SUM
    )


def _sample_wildly(device, mode, padding, corners, shape, dtype):
    x, grid = noise(*shape, dtype=dtype), _grid(2, *[7] * (len(shape) - 2), len(shape) - 2)
    x[0, 0].flat[0] = np.nan  # no sample that lies outside may read it for a zero
    grid.reshape(-1)[: 3 * len(WILD) : 3] = WILD[: -(-grid.size // 3)]
    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    _assert_as_reference(_model("GridSample", x, grid, **options), device, x, grid)


@pytest.mark.parametrize(
    "case",
    [
        ("linear", "zeros", 0, (2, 3, 5, 9), "f4"),
        ("cubic", "reflection", 1, (2, 9, 3, 1, 4), "f4"),
        ("linear", "zeros", 1, (2, 11, 2, 3), "f4"),
        ("nearest", "border", 0, (2, 8, 4, 4), "f2"),
    ],
)
def test_grid_sample_on_the_device(case, device):
    _sample_wildly(device, *case)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "padding"), [*itertools.product(MODES, PADDINGS)])
def test_every_grid_sample_on_the_device(mode, padding, device):
    _sample_wildly(device, mode, padding, 0, (2, 5, 1, 6), "f8")
    _sample_wildly(device, mode, padding, 1, (2, 6, 9, 8), "f4")
    _sample_wildly(device, mode, padding, 1, (2, 267, 3, 2, 5), "f4")


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 3, 4, 4), (2, 1, 1, 5), (1, 1, 2, 3, 1), (3, 3, 3, 3, 3)])
def test_affine_grid(size, corners):
    theta = noise(size[0], len(size) - 2, len(size) - 1)
    assert_node("AffineGrid", theta, ints(*size), opset=20, align_corners=corners)


def test_integers_are_sampled_as_floats_and_truncated():
    x, grid = np.array([[[-7, 0, 7]]], np.int8), floats(-0.5, 0.5, 1).reshape(1, 3, 1)
    result = dn.load(_model("GridSample", x, grid, align_corners=1), device="reference")(x, grid)
    assert (result.dtype, result.tolist()) == (np.int8, [[[-3, 3, 7]]])


@pytest.mark.parametrize(("mode", "ratio"), [*itertools.product(["avg", "max"], [0, 1, 2])])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel", None])
def test_roi_align_as_onnx_runtime(mode, ratio, coordinates):
    inputs = noise(2, 2, 8, 10), *_boxes(30, 16)
    options = {"coordinate_transformation_mode": coordinates} if coordinates else {"opset": 10}
    options |= {"mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.5}
    model = _model("RoiAlign", *inputs, output_height=2, output_width=4, **options)
    assert_as_oracle(model, *inputs)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_of_any_number_of_boxes(mode, device):
    ports = [IMAGES, ("f4", "boxes", 4), ("i8", "boxes")]
    proto = free_node("RoiAlign", ports, mode=mode, output_height=2, output_width=2)
    model = dn.load(proto, device=device)
    for count, height, width in ((20, 9, 9), (23, 10, 11), (17, 11, 9)):
        x, (rois, images) = noise(2, 11, height, width), _boxes(count, 9)
        rois[0] = -150, -90, 130, 200  # most of its samples are skipped
        np.testing.assert_allclose(
            model(x, rois, images), oracle(proto, x, rois, images)[0], F32_SUM, F32_SUM
        )
    assert len(model._main.plans) == 1
    assert model(x, rois[:0], images[:0]).shape == (0, 11, 2, 2)
    with pytest.raises(IndexError):
        model(x, rois, images + 1)
    rois[: len(WILD), 2], rois[-len(WILD) :, 1] = WILD, WILD  # and none of these takes long
    _assert_as_reference(proto, device, x, rois, images)


def test_max_roi_pool(device):
    boxes, images = _boxes(40, 16)
    x, rois = noise(2, 11, 8, 10), np.column_stack([images, boxes]).astype("f4")
    model = _model("MaxRoiPool", x, rois, pooled_shape=[3, 2], spatial_scale=0.5, opset=18)
    for where in ("reference", device):
        assert_as_oracle(model, x, rois, device=where)


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 1), (2, 3), (12, 12)])
def test_deformable_convolution_as_onnx_runtime(group, offset_group):
    x, w = noise(2, 12, 6, 7), noise(12, 12 // group, 3, 2)
    inputs = x, w, _grid(2, offset_group * 12, 4, 6), noise(12), noise(2, offset_group * 6, 4, 6)
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [2, 0, 1, 1]}
    model = _model("DeformConv", *inputs, group=group, offset_group=offset_group, **options)
    assert_as_oracle(model, *inputs)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_window_that_moves_by_whole_pixels_is_a_convolution(rank):
    x, w = noise(1, 2, *[5] * rank), noise(3, 2, *[2] * rank)
    offset = np.zeros((1, 2**rank, rank, *[4] * rank), "f4")
    offset[:, :, 0] = 1
    offset = offset.reshape(1, -1, *[4] * rank)
    moved = np.concatenate([x[:, :, 1:], 0 * x[:, :, :1]], 2)
    result = dn.load(_model("DeformConv", x, w, offset), device="reference")(x, w, offset)
    np.testing.assert_allclose(result, oracle(_model("Conv", x, w), moved, w)[0], F32_SUM, F32_SUM)


def test_grids_and_deformed_windows_keep_sizes_free(device):
    grids = free_node("GridSample", [IMAGES, ("f4", "batch", "rows", "columns", 2)])
    offsets = ("f4", "batch", 18, "height", "width")
    windows = free_node("DeformConv", [IMAGES, noise(8, 11, 3, 3), offsets], pads=[1] * 4)
    for proto in (grids, windows):
        model = dn.load(proto, device=device)
        for batch, height, width in ((3, 21, 19), (2, 20, 20), (2, 18, 23)):
            moves = (
                _grid(batch, 20, height, 2) if proto is grids else _grid(batch, 18, height, width)
            )
            inputs = noise(batch, 11, height, width), moves
            np.testing.assert_allclose(
                model(*inputs), oracle(proto, *inputs)[0], F32_MODEL, F32_MODEL
            )
        assert len(model._main.plans) == 1


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("GridSample", (noise(1, 1, 2, 2), noise(1, 2, 2, 3)), {}, "does not fit"),
        ("GridSample", (noise(1, 1, 0, 2), noise(1, 2, 2, 2)), {}, "nothing to sample"),
        ("RoiAlign", (noise(1, 1, 2, 2), noise(2, 4), ints(0)), {}, "images has shape"),
        ("RoiAlign", (noise(1, 1, 2, 2), noise(1, 4), ints(0)), {"sampling_ratio": 10**6}, "ratio"),
        ("DeformConv", (noise(1, 1, 3), noise(1, 1, 2), noise(1, 2, 3)), {}, "offset has shape"),
        (
            "DeformConv",
            (noise(1, 1, 3), noise(1, 1, 2), noise(1, 4, 2)),
            {"offset_group": 2},
            "fit",
        ),
    ],
)
def test_invalid_arguments(op, inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        dn.load(_model(op, *inputs, **attributes), device="reference")(*inputs)
