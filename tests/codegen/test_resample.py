"""Resizing and padding: the kernels against the reference, and the tables against their sources."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import arrays, assert_same, normal, placed
from test_maps import place  # noqa: F401
from tolerances import F32_FUNCTION, F32_SUM, F64_SUM

import dnnlpy as dn
from dnnlpy._primitives.dispatch import call
from dnnlpy._problems import resize
from dnnlpy._problems.resample import Resample
from dnnlpy._problems.result import Result

SIZES = st.sampled_from([2, 3, 7, 16, 21, 50])
MODES = [("nearest", False), ("linear", False), ("linear", True), ("cubic", False), ("area", False)]


def resample(x, tables, where, **named):
    for axis, table in tables.items():
        named |= table.inputs(axis, x.dtype)
    operation = Resample(Result(None, None), (), tuple(tables))
    return call(operation, {"src": x, **named}, None, where, x)


@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
@settings(max_examples=25)
@given(data=st.data(), before=st.tuples(SIZES, SIZES), after=st.tuples(SIZES, SIZES))
def test_resize_at_any_sizes(place, mode, data, before, after):  # noqa: F811
    channels = data.draw(st.sampled_from([3, 35]))
    x = data.draw(arrays((2, channels, *before), layouts=("plain", "channels_last")))
    size = tuple(n + (n == m) for n, m in zip(after, before, strict=True))
    actual, expected = (dn.resize(x, size, mode=mode, device=d) for d in (place, "reference"))
    np.testing.assert_allclose(actual, expected, atol=F32_SUM)


@pytest.mark.parametrize(
    ("shape", "layout", "size", "mode"),
    [
        ((1, 21, 65, 65), "plain", (520, 520), "linear"),
        ((1, 3, 540, 1920), "plain", (56, 56), "linear"),
        ((1, 20, 30, 30), "channels_last", (47, 19), "cubic"),
        ((1, 2, 30, 30), "reversed", (47, 19), "cubic"),
        ((1, 2, 5, 6, 7), "plain", (9, 4, 30), "linear"),
        ((1, 2, 3, 200), "plain", (9, 37), "cubic"),
        ((1, 2, 300, 1), "plain", (7, 21), "area"),
        ((2, 2, 3, 200), "plain", (50, 7), "area"),
        ((2, 2, 7, 2), "plain", (300, 3), "nearest"),
        ((1, 2, 9000), "plain", 3, "area"),
        ((1, 2, 9000), "plain", 20001, "linear"),
    ],
)
def test_resize_at_real_sizes_with_a_residual(device, shape, layout, size, mode):
    x = placed(normal(shape), layout)
    expected = dn.resize(x, size, mode=mode, device="reference")
    residual = np.ones_like(expected)
    actual = dn.resize(x, size, mode=mode, post_ops=[dn.post.add(residual)], device=device)
    np.testing.assert_allclose(actual, expected + 1, atol=F32_SUM)


@pytest.mark.parametrize(("mode", "aligned"), [*MODES, ("cubic", True), ("nearest-exact", False)])
def test_the_reference_resizes_as_pytorch_does(mode, aligned):
    import torch

    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    x = normal((1, 2, 14, 9), "float32" if "nearest" in mode else "float64")
    for size in [(1, 1), (46, 9), (5, 31), (28, 4), (82, 2)]:
        options = {"mode": name, "align_corners": aligned or None}
        expected = torch.nn.functional.interpolate(torch.from_numpy(x), size, **options)
        actual = dn.resize(x, size, mode=mode, align_corners=aligned, device="reference")
        np.testing.assert_allclose(actual, expected, atol=F64_SUM)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_nearest_tables_pick_the_elements_of_each_of_pytorchs_kernels(rank, mode):
    import torch

    rng = random.Random(rank)
    for _ in range(400):
        shape = (1, rng.choice([1, 4]), *[2] * (rank - 1), rng.randint(2, 140))
        dtype, src = np.dtype(rng.choice(["float32", "float64"])), shape[-1]
        x = torch.from_numpy(np.broadcast_to(np.arange(src, dtype=dtype), shape).copy())
        if channels_last := rng.random() < 0.5:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        scale = rng.choice([None, None, 0.6, 0.8, 1.2, 1.7, 1 + 0.9 / src, 2 + 0.9 / src])
        size = None if scale else (*shape[2:-1], rng.randint(1, 200))
        scales = scale and (*[1.0] * (rank - 1), scale)
        y = torch.nn.functional.interpolate(x.requires_grad_(), size, scales, mode)
        generic = resize.torch_coordinate_type(tuple(y.shape), dtype, channels_last)
        picks = resize.torch_tables(src, y.shape[-1], mode, False, scale, generic).indices
        first_row = (0,) * (rank + 1)
        assert picks[:, 0].tolist() == y[first_row].tolist()
        y.sum().backward()
        picks = resize.torch_tables(src, y.shape[-1], mode, False, scale).indices
        assert np.bincount(picks[:, 0], minlength=src).tolist() == x.grad[first_row].tolist()
        if size and not channels_last:
            actual = dn.resize(x.detach().numpy(), size, mode=mode, device="reference")
            np.testing.assert_array_equal(actual, y.detach())


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_a_nan_reaches_only_its_own_windows(place, layout):  # noqa: F811
    x = normal((1, 3, 10, 10))
    x[..., 3, 3], x[..., 9, 9] = np.nan, np.inf
    windows = [slice(i * 10 // 7, -(-(i + 1) * 10 // 7)) for i in range(7)]
    expected = np.array([[x[..., i, j].mean((2, 3)) for j in windows] for i in windows])
    for where in (place, "reference"):
        actual = dn.resize(placed(x, layout), 7, mode="area", device=where)
        np.testing.assert_allclose(actual, expected.transpose(2, 3, 0, 1), atol=F32_FUNCTION)


@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_padding_copies_exactly(place, dtype, layout):  # noqa: F811
    x = placed((normal((2, 5, 4, 19)) * 2.0**60).astype(dtype), layout)
    fill, widths = np.array(7, dtype), {2: (9, 1), 3: (2, 40)}
    for mode, theirs in [("constant", "constant"), ("reflect", "reflect"), ("circular", "wrap")]:
        tables = {a: resize.padding_tables(x.shape[a], *w, mode) for a, w in widths.items()}
        values = {"constant_values": 7} if mode == "constant" else {}
        expected = np.pad(x, [(0, 0), (0, 0), *widths.values()], theirs, **values)
        for where in (place, "reference"):
            assert resample(x, tables, where, fill=fill).tobytes() == expected.tobytes()


def test_a_crop_beyond_the_source_takes_the_fill(device):
    x = np.arange(16, dtype="f").reshape(4, 4)
    table = resize.onnx_tables(4, 4, "linear", coordinates="tf_crop_and_resize", roi=(0.5, 1.5))
    expected = np.full((4, 4), 10, "f")
    expected[:2, :2] = [[7.5, 8.5], [11.5, 12.5]]
    for where in (device, "reference"):
        assert_same(resample(x, {0: table, 1: table}, where, fill=np.float32(10)), expected)


@pytest.mark.parametrize(
    ("shape", "size", "options", "error", "message"),
    [
        ((4, 4), 2, {}, ValueError, "spatial axes"),
        ((1, 1, 4, 4), (2,), {}, ValueError, "each spatial axis"),
        ((1, 1, 4), 0, {}, ValueError, "size must be at least 1"),
        ((1, 1, 0), 2, {}, ValueError, "resized axis must be at least 1"),
        ((1, 1, 4), 2, {"mode": "lanczos"}, ValueError, "mode must be"),
        ((1, 1, 4), 2, {"align_corners": True}, ValueError, "align_corners is for"),
        ((1, 1, 4, 4), 2**30, {}, MemoryError, "bytes"),
    ],
)
def test_resize_names_what_is_wrong(shape, size, options, error, message):
    with pytest.raises(error, match=message):
        dn.resize(normal(shape), size, device="reference", **options)


def test_the_three_functions_can_be_traced(device):
    def block(x):
        large = dn.resize(dn.elementwise(x, [dn.post.relu()]), (8, 6), mode="linear")
        return dn.concat([large, dn.resize(x, (8, 6))], axis=1)

    x = normal((1, 3, 4, 4))
    np.testing.assert_allclose(dn.compile(block, device=device)(x), block(x), atol=F32_FUNCTION)
