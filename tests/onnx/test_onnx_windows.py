"""LpPool, LRN, MaxUnpool, Col2Im, Det and antialiased resizing."""

import random

import numpy as np
import pytest
from free_models import free_node
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_node, floats, ints, noise, one_node, oracle, run_node
from tolerances import F32_FUNCTION, F32_SUM, F64_SUM

import dnnlpy as dn


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pools(p):
    x = noise(2, 3, 8, 8)
    assert_node("GlobalLpPool", x, p=p)
    assert_node("LpPool", x, p=p, kernel_shape=[3, 2], strides=[2, 3], auto_pad="SAME_LOWER")
    options = {"strides": [2, 3], "pads": [0, 1, 0, 0], "dilations": [1, 2], "ceil_mode": 1}
    assert_node("LpPool", x, p=p, kernel_shape=[3, 3], **options)


@pytest.mark.parametrize(
    ("dtype", "huge", "level"), [("f4", 1e36, F32_SUM), ("f8", 1e300, F64_SUM)]
)
def test_lrn_beside_a_channel_whose_square_overflows(dtype, huge, level, device):
    x = noise(1, 9, 2, 2, dtype=dtype)
    x[:, 1] *= huge
    exact = x.astype(np.longdouble)
    squares = np.pad(exact**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    means = (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]) / 3
    result = run_node("LRN", x, size=3, alpha=0.5, beta=0.5, bias=2.0, device=device)
    np.testing.assert_allclose(result, exact / np.sqrt(2 + means / 2), level, np.finfo(dtype).tiny)


def test_max_unpool(device):
    ports = [("f4", "batch", 2, "height", 3), ("i8", "batch", 2, "height", 3)]
    proto = free_node("MaxUnpool", ports, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0])
    model = dn.load(proto, device=device)
    for batch, height in ((2, 10), (3, 9)):
        x = noise(batch, 2, height, 3)
        indices = np.random.default_rng(0).integers(0, 3 * x.size, x.shape)  # some are equal
        np.testing.assert_array_equal(model(x, indices), oracle(proto, x, indices)[0])
    assert len(model._main.plans) == 1
    for wrong in (-1, 10**6):
        with pytest.raises(IndexError):
            model(x, np.full_like(indices, wrong))


def _folded(x, image, block, strides, dilations, pads):
    padded = np.zeros(
        (*x.shape[:2], *(n + a + b for n, a, b in zip(image, pads, pads[2:], strict=False)))
    )
    for tap in np.ndindex(*block):
        rows, columns = (
            t * d + s * np.arange(n)
            for t, d, s, n in zip(tap, dilations, strides, x.shape[4:], strict=True)
        )
        padded[:, :, rows[:, None], columns] += x[:, :, *tap]
    return padded[:, :, pads[0] : pads[0] + image[0], pads[1] : pads[1] + image[1]]


@pytest.mark.parametrize("seed", range(20))
def test_col2im(seed):
    rng = random.Random(seed)
    block, strides, dilations = ([rng.randint(1, 4), rng.randint(1, 4)] for _ in range(3))
    image, pads = [rng.randint(13, 16), 13], rng.choices(range(3), k=4)
    spans = np.subtract(block, 1) * dilations + 1
    x = noise(2, 2, *block, *((np.add(image, pads[:2]) + pads[2:] - spans) // strides + 1))
    x.flat[0] = np.inf
    options = {"strides": strides, "dilations": dilations, "pads": pads}
    result = run_node(
        "Col2Im", x.reshape(2, 2 * np.prod(block), -1), ints(*image), ints(*block), **options
    )
    np.testing.assert_allclose(
        result, _folded(x, image, block, **options), F32_FUNCTION, F32_FUNCTION
    )


def test_determinants_of_any_order(device):
    model = dn.load(free_node("Det", [("f4", "batch", "order", "order")]), device=device)
    for order in (0, 1, 2, 9, 21):
        x = noise(5, order, order)
        x[1] = np.eye(order)[::-1]  # every pivot needs a swap
        x[2, :, :1] = 0
        np.testing.assert_allclose(model(x), np.linalg.det(x.astype("f8")), F32_FUNCTION)
    x[0] = np.diag([2.0**120] * 10 + [2.0**-120] * 10 + [3])
    x[1, 4, 7] = np.nan
    np.testing.assert_array_equal(model(x)[:2], [3, np.nan])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("outside", [0, 1])
def test_antialiasing_as_onnx(mode, outside):
    rng = random.Random(mode)
    for coordinates in ("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"):
        x = noise(rng.randint(9, 40), 12)
        options = {"mode": mode, "antialias": 1, "exclude_outside": outside, "opset": 19}
        options["coordinate_transformation_mode"] = coordinates
        scales = floats(*rng.sample([0.25, 0.31, 0.57, 0.93, 1.77], 2))
        for arguments in ((scales,), (None, ints(rng.randint(1, 8), rng.randint(2, 15)))):
            model = one_node("Resize", x, None, *arguments, **options)
            (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
            result = dn.load(model, device="reference")(x)
            np.testing.assert_allclose(result, expected, F32_SUM, F32_SUM)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_antialiasing_is_the_same_with_channels_last(dtype):
    x, options = noise(2, 17, 17, dtype=dtype), {"mode": "cubic", "antialias": 1}
    plain = run_node("Resize", x, None, None, ints(2, 11, 5), **options)
    last = run_node("Resize", x.transpose(1, 2, 0), None, None, ints(11, 5, 2), **options)
    np.testing.assert_allclose(last.transpose(2, 0, 1), plain, F32_FUNCTION, F32_FUNCTION)


def test_antialiasing_images_of_nearby_sizes(device):
    inputs = [("f4", 1, 3, "height", "width"), None, None, ints(1, 3, 24, 20)]
    proto = free_node("Resize", inputs, mode="cubic", antialias=1, opset=19)
    model = dn.load(proto, device=device)
    for extents in ((75, 70), (81, 66), (90, 79)):
        x = noise(1, 3, *extents)
        np.testing.assert_allclose(model(x), oracle(proto, x)[0], F32_SUM, F32_SUM)
    assert len(model._main.plans) == 1


@pytest.mark.parametrize(
    ("p", "dtype", "huge"), [(2, "f4", 1e36), (3, "f4", 1e20), (2, "f8", 1e300)]
)
def test_lp_pools_whose_powers_overflow_or_vanish(p, dtype, huge, device):
    x = noise(1, 4, 8, dtype=dtype)
    x[0, 0, 0] *= huge
    x[0, 1] /= huge
    x[0, 2, :4] = np.inf, 1, huge, -huge
    x[0, 3] = 0
    powers = np.abs(x.astype(np.longdouble)) ** p
    found = run_node("LpPool", x, p=p, kernel_shape=[2], strides=[2], device=device)
    np.testing.assert_allclose(found, powers.reshape(1, 4, 4, 2).sum(3) ** (1 / p), F32_SUM)
    found = run_node("GlobalLpPool", x, p=p)
    np.testing.assert_allclose(found, powers.sum(2, keepdims=True) ** (1 / p), F32_SUM)
