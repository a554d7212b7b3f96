"""Convolution with fewer multiplications: its algebra, its accuracy, and its rule for NaN."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from placement import assert_same, normal, placed, results
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy.codegen._bilinear import minimal_filter

FORMS = [f for f in itertools.product(range(1, 8), range(1, 17), (1, 2)) if f[2] <= f[1]]


@pytest.fixture
def cpu():
    return "cpu"  # whatever device is under test: only the CPU has these kernels


def test_every_form_is_an_exact_identity():
    for results_, taps, stride in FORMS:
        form = minimal_filter(results_, taps, stride)
        x = [Fraction(i * i + 1, 3) for i in range((results_ - 1) * stride + taps)]
        w = [Fraction(7 - 2**i) for i in range(taps)]
        weights = list(np.dot(form.weights, w))
        weights += weights[-1:] * (form.products - len(weights))
        y = np.dot(form.output, np.dot(form.inputs, x) * weights)
        assert list(y) == [np.dot(x[i * stride :][:taps], w) for i in range(results_)]


@pytest.mark.parametrize(
    ("kernel", "stride", "groups", "size"),
    [
        ((3, 3), 1, 1, 30),
        ((3, 3), 1, 2, 7),
        ((3, 3), 2, 1, 28),
        ((5, 5), 1, 1, 20),
        ((1, 7), 1, 1, 17),
        ((3,), 1, 1, 100),
        ((3, 3, 3), 1, 1, 12),
    ],
)
@pytest.mark.parametrize("mean", [0, 3])
def test_error_is_under_the_promise(cpu, kernel, stride, groups, size, mean):
    x = placed(normal((2, 72 * groups, *[size] * len(kernel))) + mean, "channels_last")
    w, bias = normal((40 * groups, 72, *kernel), seed=1), normal(40 * groups)
    options = {"stride": stride, "groups": groups, "padding": 1}
    expected = dn.conv(x, w, bias, device="reference", **options)
    op = dn.Convolution(x, w, bias, algorithm="winograd", device=cpu, **options)
    assert "winograd" in op.path
    assert np.abs(op(x) - expected).max() < F32_MODEL / 2 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kernel", "dilation", "shapes", "layout"),
    [
        ((11,), 5, [(2, 601), (1, 626), (3, 203)], "channels_last"),
        ((3, 3), (2, 3), [(1, 25, 37), (2, 32, 24)], "plain"),
    ],
)
def test_auto_takes_dilated_and_long_filters(cpu, kernel, dilation, shapes, layout):
    w = normal((64, 67, *kernel), seed=1)
    options = {"dilation": dilation, "padding": 4}
    for batch, *sizes in shapes:
        x = normal((batch, 67, *sizes))
        x[0, 3].flat[100] = np.inf  # its tiles are summed directly
        x = placed(x, layout, at_end=True)
        op = dn.Convolution(x, w, device=cpu, **options)
        assert "winograd" in op.path
        with np.errstate(invalid="ignore"):
            expected = dn.conv(x, w, device="reference", **options)
        found = op(x, out=placed(np.full_like(expected, np.nan), layout, at_end=True))
        np.testing.assert_allclose(found, expected, F32_MODEL, F32_MODEL * w[0].size ** 0.5)


@settings(max_examples=25)
@given(data=st.data())
def test_any_size_padding_and_layout(device, data):
    sizes = data.draw(st.tuples(st.integers(1, 3), st.integers(5, 24), st.integers(5, 24)))
    padding = [[data.draw(st.integers(-1, 5)) for _ in range(2)] for _ in range(2)]
    layout, at_end = (
        data.draw(st.sampled_from(["plain", "channels_last"])),
        data.draw(st.booleans()),
    )
    x = placed(normal((sizes[0], 35, *sizes[1:])), layout, at_end)
    w = placed(normal((37, 35, 3, 3), seed=1), at_end=at_end)
    expected = dn.conv(x, w, padding=padding, device="reference")
    out = data.draw(results(expected, (layout,)))
    dn.conv(x, w, padding=padding, algorithm="winograd", device="cpu", out=out)
    assert np.abs(out - expected).max() < F32_MODEL * np.abs(expected).max()


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("stride", [1, 2])
def test_only_what_direct_makes_infinite_is_so(cpu, stride, value):
    x, w = placed(normal((1, 32, 19, 19)), "channels_last"), normal((32, 32, 3, 3)) / 8
    x[0, 5, 6, 7] = x[0, 31, 18, 0] = value
    found = []
    for algorithm in ("winograd", "direct"):
        out = placed(np.ones((1, 32, *[18 // stride + 1] * 2), "f"), "channels_last")
        options = {"stride": stride, "padding": 1, "post_ops": [dn.post.add(out)], "out": out}
        found.append(dn.conv(x, w, algorithm=algorithm, device=cpu, **options))
    fast, direct = found
    finite = np.isfinite(direct)
    assert_same(fast[~finite], direct[~finite])
    assert np.abs(fast[finite] - direct[finite]).max() < F32_MODEL * np.abs(direct[finite]).max()


@pytest.mark.parametrize(
    ("channels", "dtype", "expected"),
    [
        (32, "float32", True),
        (64, "float16", True),
        (31, "float32", False),
        (64, "float64", False),
        (64, "int8", False),
    ],
)
def test_auto_keeps_to_its_types_and_channels(cpu, channels, dtype, expected):
    src = dn.Spec((1, channels, 32, 32), dtype, "channels_last")
    op = dn.Convolution(src, np.full((64, channels, 3, 3), 2, dtype), device=cpu)
    assert ("winograd" in op.path and not op.path.endswith("_exact")) == expected


@pytest.mark.parametrize(
    ("weights", "dtype", "options"),
    [
        ((32, 32, 1, 1), "float32", {}),
        ((32, 32, 3, 3), "float32", {"dilation": 2}),
        ((32, 32, 3, 3), "float32", {"stride": 3}),
        ((32, 1, 3, 3), "float32", {"groups": 32}),
        ((32, 32, 3, 3), "float64", {}),
        ((32, 32, 3, 3), "int8", {}),
    ],
)
def test_insisting_where_it_does_not_apply(cpu, weights, dtype, options):
    for place in (cpu, "reference"):
        with pytest.raises(ValueError, match="winograd"):
            dn.conv(
                np.ones((1, 32, 9, 9), dtype),
                np.ones(weights, dtype),
                algorithm="winograd",
                device=place,
                **options,
            )


def test_scratch_does_not_grow_with_the_batch(cpu):
    def scratch(batch, algorithm):
        src = dn.Spec((batch, 64, 56, 56), "float32", "channels_last")
        op = dn.Convolution(src, np.ones((64, 64, 3, 3), "f"), algorithm=algorithm, device=cpu)
        return sum(op._example_call.plan.scratch.values())

    for algorithm in ("direct", "winograd"):
        assert 0 < scratch(1024, algorithm) <= 1.25 * scratch(2, algorithm)
