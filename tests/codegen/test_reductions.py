"""Reductions, softmax and norms on the device, in the CPU's kernels and the portable GPU ones."""

import dataclasses

import numpy as np
import pytest
import torch
from placement import assert_same, normal, placed, whole_numbers
from tolerances import BF16_MODEL, F32_FUNCTION, F32_NORM, F32_ROUNDING, F32_SUM

import dnnlpy as dn
from dnnlpy._operations import plan
from dnnlpy._primitives.binding import bind
from dnnlpy._primitives.dispatch import call
from dnnlpy._problems import types
from dnnlpy._problems.epilogue import Step
from dnnlpy._problems.norm import GroupNorm, LayerNorm
from dnnlpy._problems.reduce import Moments, Reduce, Scan
from dnnlpy._problems.result import Result
from dnnlpy._runtime.array import geometry
from dnnlpy._runtime.linker import PlacedPlan, link
from dnnlpy.codegen._plan import Place
from dnnlpy.codegen._schedule import ONCE

ANY = Result(None, None)


@pytest.fixture(params=["own", "portable"])
def on(request, device, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    return device


def run(operation, x, device, out=None, **others):
    return call(operation, {"src": x, **others}, out, device, x)


def stale(like, layout="plain"):
    return placed(
        np.full(like.shape, 101 if like.dtype.kind in "iu" else np.nan, like.dtype), layout
    )


def assert_close(actual, expected, tolerance=F32_NORM):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("layout", ["plain", "channels_last", "reversed"])
def test_sums_over_every_set_of_axes(on, layout):
    for shape in [(2, 19, 5, 7), (1, 32, 37, 33), (3, 1, 1, 16), (2, 0, 3, 4), (70, 3, 64, 2)]:
        x = placed(whole_numbers(shape), layout)
        for bits in range(16):
            axes = tuple(axis for axis in range(4) if bits >> axis & 1)
            expected = np.asarray(x.sum(axes))
            assert_same(dn.reduce(x, "sum", axes, out=stale(expected), device=on), expected)


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_wide_columns_are_reduced_in_bands(device, kind):
    for shape in [(1, 16, 64), (2, 23, 531), (1, 1100, 70), (3, 7, 2, 130)]:
        x = placed(whole_numbers(shape, most=1000))
        x.reshape(-1, shape[-1])[9, 63] = np.nan
        for axis in (1, x.ndim - 1):
            expected = getattr(x, kind)(axis)
            assert_same(dn.reduce(x, kind, axis, out=stale(expected), device=device), expected)


def test_the_best_of_one_element(device):
    x = placed(whole_numbers((300, 1, 250)))
    x[7, 0, 9] = np.nan
    assert_same(dn.reduce(x, "max", 1, out=stale(x[:, 0], "reversed"), device=device), x[:, 0])


def test_axes_that_do_not_merge(on):
    x = whole_numbers((3,) * 9)[(slice(2),) * 9]
    assert_same(dn.reduce(x, "sum", (1, 3, 5, 7), device=on), x.sum((1, 3, 5, 7)))


@pytest.mark.parametrize("kind", ["max", "min", "argmax", "argmin"])
def test_the_first_best_wins_and_nan_beats_all(on, kind):
    shapes = [(5, 1), (5, 15), (5, 17), (5, 70001)]
    for shape, axis in [(shape, 1) for shape in shapes] + [((3000, 19), 0)] * (kind == "argmax"):
        x = placed(whole_numbers(shape))
        rows = np.moveaxis(x, axis, -1)
        rows[1, rows.shape[1] // 2 :: 3] = np.nan
        rows[2], rows[3] = -np.inf, np.inf
        assert_same(run(Reduce(ANY, (), kind, (axis,), False), x, on), getattr(np, kind)(x, axis))


def test_an_index_is_row_major_in_any_layout(device):
    x = placed(whole_numbers((2, 5, 6, 7), most=90), "channels_last")
    expected = x.reshape(2, -1).argmax(1)
    assert_same(run(Reduce(ANY, (), "argmax", (1, 2, 3), False), x, device), expected)


@pytest.mark.parametrize("dtype", types.STORED, ids=str)
def test_every_type(device, dtype):
    is_float = dtype in types.FLOATS
    most = 4 if is_float else 1 if dtype == types.BOOL else min(np.iinfo(dtype).max, 2**56)
    x = placed(whole_numbers((3, 37), dtype, most=most))
    sums = x.astype(np.float64).sum(1).astype(dtype) if is_float else x.sum(1, np.int64)
    assert_same(dn.reduce(x, "sum", 1, device=device), sums)
    assert dn.reduce(x, "sum", 1, device=device).tolist() == sums.tolist()
    if dtype in (types.S64, types.BF16, types.BOOL):
        assert dn.reduce(x, "max", 1, device=device).tolist() == x.max(1).tolist()
        assert_same(
            dn.reduce(x, "mean", 1, device=device), dn.reduce(x, "mean", 1, device="reference")
        )


def test_products(on):
    x = np.random.default_rng(0).choice(np.float32([0.5, -1, 2]), (3, 100))
    assert_same(run(Reduce(ANY, (), "prod", (1,), False), x, on), x.prod(1))


@pytest.mark.parametrize("axes", [None, (0, 1)])
def test_a_mean_of_12_megapixels_is_as_accurate_as_torch(device, axes):
    x = np.random.default_rng(0).random((3000, 4000, 1 if axes is None else 3), np.float32)
    exact = x.mean(axes, np.float64)
    theirs = torch.from_numpy(x).mean(axes).numpy()
    assert (abs(dn.reduce(x, "mean", axes, device=device) - exact) <= abs(theirs - exact)).all()


def test_a_long_sum_of_equal_terms(on):
    for dtype in (np.float32, np.float64):
        total = dn.reduce(np.full(2**20, 0.1, dtype), "sum", device=on)
        np.testing.assert_allclose(total, dtype(0.1) * 2**20, rtol=5 * np.finfo(dtype).eps)


def test_chains_before_and_after(on):
    """The sum that a batch norm's gradient takes, scaled and added to what `out` held."""
    pre_ops = (Step("sub", ("pre0",)), Step("mul", ("pre1",)), Step("linear", (), 2, 1))
    post_ops = (Step("mul", ("operand0",)), Step("sum", ("out",), 3))
    operation = Reduce(ANY, post_ops, "sum", (0, 2, 3), False, pre_ops)
    for shape in [(2, 19, 2, 3), (4, 40, 30, 30)]:
        x, grad = (placed(whole_numbers(shape, seed=i), "channels_last") for i in range(2))
        mean, factor = whole_numbers((shape[1], 1, 1)), whole_numbers(shape[1], seed=2)
        out = np.ones(shape[1], np.float32)
        run(operation, x, on, out, pre0=mean, pre1=grad, operand0=factor)
        assert_same(out, (2 * (x - mean) * grad + 1).sum((0, 2, 3)) * factor + 3)


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_moments(on, layout):
    for shape in [(2, 19, 2, 3), (8, 40, 56, 56)]:
        x = placed(normal(shape) + 1e4, layout)
        mean, variance = run(Moments((0, 2, 3)), x, on)
        assert_close(
            mean, x.mean((0, 2, 3), np.float64, keepdims=True).astype("f"), F32_ROUNDING / 2
        )
        assert_close(variance, x.var((0, 2, 3), np.float64, keepdims=True).astype("f"))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_large_and_infinite_values(on, axis, log):
    for length in (1, 15, 16, 50, 1000, 4096, 70001):
        rows = 5 * normal((19, length)) + np.float32(1e4)
        rows[1, : length // 2] = -np.inf
        rows[2] = -np.inf
        rows[3, -1], rows[4, -1] = np.nan, np.inf
        rows[5] = np.finfo(np.float32).min
        x = placed(np.moveaxis(rows, 1, axis))
        expected = dn.softmax(x, axis, log=log, device="reference")
        actual = dn.softmax(x, axis, log=log, out=stale(x), device=on)
        np.testing.assert_allclose(
            actual, expected, rtol=F32_NORM, atol=F32_FUNCTION if log else 1e-30
        )


def test_log_softmax_keeps_a_probability_close_to_one(on):
    for length in (3, 70001):
        x = np.full((2, length), -40, "f")
        x[0, 1] = x[1, 0] = x[1, -1] = 0
        expected = -np.log1p([(length - 1) * np.exp(-40), 1 + (length - 2) * np.exp(-40)])
        for device in (on, "reference"):
            found = dn.softmax(x, log=True, device=device)
            np.testing.assert_allclose(found.max(1), expected, rtol=F32_NORM)


def awkward(shape, layout):
    """Data with a large offset, with an outlier first, constant, and too small for `eps`."""
    noise = normal(shape)
    outlier = noise.copy()
    outlier.reshape(shape[0], -1)[:, 0] = 1e6
    for values in (noise + 1e4, outlier, np.full(shape, 1e4 + 0.1, "f"), noise * 1e-4):
        yield placed(values, layout)


def test_layer_norm(on):
    for length in (1, 7, 96, 100, 768, 70001):
        weight, bias = normal(length, seed=1), normal(length, seed=2)
        for x in awkward((5, length), "plain"):
            expected = dn.layer_norm(x, weight, bias, device="reference")
            assert_close(
                dn.layer_norm(x, weight, bias, out=stale(x), device=on), expected, F32_SUM / 2
            )


@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_over_channels_into_a_slice_of_another_layout(on, centred):
    x, scale = placed(normal((2, 24, 5, 7))), normal((24, 1, 1), seed=1)
    operation = LayerNorm(ANY, (Step("mul", ("@0",)),), (1,), 1e-6, centred)
    larger = stale(np.empty((2, 40, 5, 7), "f"), "channels_last")
    run(operation, x, on, larger[:, 8:32], scale=scale)
    centre = x.mean(1, keepdims=True) if centred else 0
    expected = (x - centre) ** 2 / (((x - centre) ** 2).mean(1, keepdims=True) + 1e-6) * scale**2
    assert_close(larger[:, 8:32], expected, F32_SUM / 2)
    assert np.isnan(larger[:, :8]).all()
    assert np.isnan(larger[:, 32:]).all()


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_group_norm(on, layout):
    cases = [((2, 12, 3, 2), 3), ((2, 40, 9, 9), 8), ((1, 512, 16, 16), 32), ((2, 20, 41, 41), 20)]
    for shape, groups in [*cases, ((1, 8, 140, 140), 2), ((2, 6, 30, 30), 1)]:
        affine = normal(shape[1], seed=1), normal(shape[1], seed=2)
        options = {"post_ops": [dn.post.swish()]}
        for x in awkward(shape, layout):
            expected = dn.group_norm(x, groups, *affine, device="reference", **options)
            actual = dn.group_norm(x, groups, *affine, out=stale(x, layout), device=on, **options)
            assert_close(actual, expected, F32_SUM / 2)


@pytest.mark.parametrize("axis", [0, 1])
def test_scan(on, axis):
    x = placed(whole_numbers((21, 19), np.int64, most=2**55))
    assert run(Scan(axis), x, on).tolist() == x.cumsum(axis).tolist()
    x = np.ascontiguousarray(np.moveaxis(np.full((3, 100_000), 0.1, "f"), 1, axis))
    x[-1, -1] = x[1, 1] = np.inf
    assert_close(run(Scan(axis), x, on), x.cumsum(axis, np.float64).astype("f"), F32_ROUNDING)


def test_bits_do_not_depend_on_the_cores(monkeypatch):
    x = placed(normal((2, 40, 70, 70)), "channels_last")
    own = dn.empty(1, "f", device="cpu").device.target
    found = set()
    for cores in (1, 7):
        monkeypatch.setattr(dn.Device, "target", dataclasses.replace(own, compute_units=cores))
        results = [
            dn.reduce(x, "sum", device="cpu"),
            dn.softmax(x, 1, device="cpu"),
            dn.group_norm(x, 8, device="cpu"),
        ]
        found.add(b"".join(result.tobytes() for result in results))
    assert len(found) == 1


def test_a_transformer_builds_nothing_for_new_sizes(device):
    def layer(batch, length):
        weight = np.ones(384, "f")
        dn.layer_norm(np.ones((batch, length, 384), "f"), weight, weight, device=device)
        dn.softmax(np.ones((batch, 12, length, length), "f"), device=device)

    layer(2, 32)
    builds = dn.cache_info()
    for batch, length in [(1, 1), (1, 2), (3, 1), (1, 7), (8, 17), (5, 128), (1, 512)]:
        layer(batch, length)
    assert (dn.cache_info().builds, dn.cache_info().disk_hits) == (builds.builds, builds.disk_hits)


@pytest.mark.parametrize("dtype", types.STORED, ids=str)
def test_a_volume_of_eight_channels(device, dtype):
    most = 1 if dtype == types.BOOL else 4
    x = placed(whole_numbers((2, 8, 17, 31, 33), dtype, most=most), "channels_last")
    for kind in ("max", "mean"):
        expected = dn.reduce(x, kind, (2, 3, 4), device="reference")
        assert_same(dn.reduce(x, kind, (2, 3, 4), device=device), expected)
    if dtype in types.FLOATS:
        options = {"post_ops": [dn.post.gelu_erf(), dn.post.add(x)]}
        expected = dn.group_norm(x, 4, device="reference", **options).astype("f")
        actual = dn.group_norm(x, 4, device=device, **options).astype("f")
        assert_close(actual, expected, BF16_MODEL / 2 if dtype.itemsize == 2 else F32_NORM)


def test_sources_that_are_prefetched(device):
    x = placed(normal((2, 72, 110, 110)), "channels_last")
    for function, argument in [(dn.group_norm, 18), (dn.softmax, 1), (dn.softmax, 3)]:
        expected = function(x, argument, device="reference")
        assert_close(function(x, argument, device=device), expected)


@pytest.mark.parametrize("shape", [(2, 12, 3, 2), (2, 40, 41, 41)])
def test_a_graph_may_normalise_in_place(device, shape):
    x = dn.asarray(placed(normal(shape), "channels_last"), device=device)
    operation = GroupNorm(ANY, (), 4, 1e-5)
    expected = np.array(run(operation, x, device))
    binding = bind(operation, {"src": geometry(x)}, [geometry(x)])
    made = plan(binding.problem, binding.tensors, x.device.target, ONCE)
    both = PlacedPlan(made, dict.fromkeys(("src", "dst"), Place("x")))
    link(x.device, x.device.target, [both], ["x"]).run([x], wait=True)
    assert_same(np.asarray(x), expected)


def test_kinds_of_arrays(device):
    x = torch.arange(6.0).reshape(2, 3).bfloat16()
    assert torch.equal(dn.softmax(x, device=device), torch.softmax(x, -1))
    assert isinstance(dn.layer_norm(dn.asarray(x, device=device)), dn.Array)
    assert dn.reduce([[1, 2], [3, 4]], "sum", -1, device=device).tolist() == [3, 7]
    assert dn.reduce(np.float32(3), "mean", device=device).tolist() == 3
    assert np.isnan(dn.reduce(np.ones((2, 0), "f"), "mean", 1, device=device)).all()
    assert dn.layer_norm(np.ones((2, 0), "f"), device=device).shape == (2, 0)
