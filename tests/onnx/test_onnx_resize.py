"""Nearest resizing picks the same elements as ONNX Runtime, whose coordinates are float32."""

import random

import numpy as np
import pytest
from onnx_models import assert_node, floats, ints, run_node

from dnnlpy._problems.resize import COORDINATES

ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
SCALES = (0.3, 1 / 3, 0.4, 0.6, 0.7, 0.8, 0.9, 1, 1.01, 1.05, 1.1, 1.2, 4 / 3, 1.6, 2, 2.1, 2.4, 3)
CASES = 15


def _image(rng):
    shape = (1, 1, rng.randint(4, 30), rng.randint(4, 120))
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_every_mode_with_scales_and_sizes(coordinates, rounding):
    rng = random.Random(coordinates + rounding)
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    options |= {"opset": 19, "extrapolation_value": -1.0}
    for _ in range(CASES):
        x = _image(rng)
        starts, ends = rng.choices((0, 0.1, 0.4, -0.2), k=2), rng.choices((1, 0.6, 0.9, 1.3), k=2)
        roi = floats(0, 0, *starts, 1, 1, *ends)
        scales, sizes = rng.choices(SCALES, k=2), (rng.randint(1, 40), rng.randint(1, 200))
        # ONNX Runtime forgets the region along an axis that keeps its extent.
        is_crop = coordinates == "tf_crop_and_resize"
        if not (is_crop and any(1 <= scale < 1.25 for scale in scales)):
            assert_node("Resize", x, roi, floats(1, 1, *scales), **options)
        if not (is_crop and np.equal(sizes, x.shape[2:]).any()):
            assert_node("Resize", x, roi, None, ints(1, 1, *sizes), **options)
        if not is_crop:
            policy = {"keep_aspect_ratio_policy": rng.choice(["not_larger", "not_smaller"])}
            assert_node("Resize", x, None, None, ints(*sizes), axes=[2, 3], **policy, **options)


def test_a_region_is_cropped_even_if_the_extent_stays():
    options = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    result = run_node("Resize", floats(0, 1, 2, 3, 4), floats(0.5, 1), None, ints(5), **options)
    assert result.tolist() == [2, 2, 3, 3, 4]


@pytest.mark.parametrize("coordinates", sorted(set(COORDINATES) - {"tf_crop_and_resize"}))
def test_scales_that_change_no_extent(coordinates):
    x = np.arange(90, dtype=np.float32).reshape(1, 1, 9, 10)
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor", "opset": 19}
    for scales in (floats(1, 1, 1.1, 1.05), floats(1, 1, 1, 1)):
        assert_node("Resize", x, None, scales, **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_and_the_first_resize(mode):
    rng = random.Random(0)
    for _ in range(CASES):
        x = _image(rng)
        scales = floats(1, 1, *rng.choices(SCALES, k=2))
        if mode == "linear":  # ONNX Runtime only copies an image that keeps its shape
            scales[2] = 1.6
        assert_node("Resize", x, scales, opset=10, mode=mode)
        assert_node("Upsample", x, np.maximum(scales, 1), opset=9, mode=mode)
