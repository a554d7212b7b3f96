"""Long sums of products and gradients keep their digits, and their bits under any cut."""

import dataclasses

import numpy as np
import pytest
from placement import assert_same, whole_numbers
from tolerances import F32_ROUNDING

import dnnlpy as dn
from dnnlpy._problems.types import F32
from dnnlpy.codegen._gpu.tiling import ranked
from dnnlpy.tuning._choose import forcing

# Summed one by one, 2**21 positive terms are wrong by 1e-5 to 1e-2.
LENGTH = 2**21
TOLERANCE = 1.5 * F32_ROUNDING


@pytest.fixture(params=["cpu", "unknown", "gen9"])
def family(request, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", request.param)
    return request.param


def positive(*shape):
    return np.random.default_rng(shape).random(shape, np.float32) + np.float32(0.5)


def test_twenty_million_ones(device):
    ones = np.ones(20_000_000, np.float32)
    assert dn.matmul(ones, ones, device=device) == 20_000_000


def test_a_long_product(family, device):
    a, b = positive(2, LENGTH // 4), positive(LENGTH // 4, 3)
    exact = a.astype("d") @ b
    np.testing.assert_allclose(dn.matmul(a, b, device=device), exact, rtol=TOLERANCE)
    a[0, 5], a[1, 9] = np.inf, -np.inf
    assert dn.matmul(a, b, device=device).tolist() == [[np.inf] * 3, [-np.inf] * 3]


def test_many_short_products(family, device):
    a, b = positive(2**16, 2, 3), positive(2**16, 3, 3)
    exact = (a.astype("d") @ b).sum(0)
    np.testing.assert_allclose(dn.brgemm(a, b, device=device), exact, rtol=TOLERANCE)


@pytest.mark.parametrize("groups", [1, 2])
def test_long_gradients(family, device, groups):
    x, grad = positive(1, 2, LENGTH), positive(1, 2, LENGTH) + 1
    found = dn.conv_backward_weights(x, grad, (2, 2 // groups, 1), groups=groups, device=device)
    products = grad[0].astype("d") @ x[0].T
    exact = products if groups == 1 else products.diagonal()
    np.testing.assert_allclose(found[0].ravel(), exact.ravel(), rtol=TOLERANCE)
    np.testing.assert_allclose(found[1], grad.sum((0, 2), "d"), rtol=TOLERANCE)


@pytest.mark.parametrize("inner", [8192, 8193, 8448, 20_000])
def test_no_term_is_lost_at_a_carry(device, inner):
    a, b = whole_numbers((13, inner)), whole_numbers((inner, 70), seed=1)
    assert_same(dn.matmul(a, b, device=device), a @ b)
    assert_same(dn.Matmul(a, b, device=device)(a), a @ b)


def test_the_bits_of_a_long_product_depend_on_its_length_alone(family, device, monkeypatch):
    a, b = positive(2, 150, 20_000) - 1, positive(20_000, 70) - 1
    whole = dn.matmul(a, b, device=device)
    own = dn.empty(1, "f", device=device).device.target
    monkeypatch.setattr(dn.Device, "target", dataclasses.replace(own, compute_units=7))
    part = np.asfortranarray(a[1, 140:])
    assert_same(dn.Matmul(part, b[:, 65:], device=device)(part), whole[1, 140:, 65:])


@pytest.mark.parametrize(("channels", "taps"), [(3, 20_000), (20, 3000), (600, 100)])
def test_a_gpus_long_convolution_has_the_same_bits_in_any_tile(device, monkeypatch, channels, taps):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    x, w = positive(1, channels, taps + 1), positive(2, channels, taps)
    tilings = ranked(F32, dn.empty(1, F32, device=device).device.target, 1, 1, 1)
    results = []
    for tiling in tilings[:2]:
        with forcing(tiling.schedule):
            results.append(dn.conv(x, w, device=device))
    assert tilings[0].depth != tilings[1].depth
    assert_same(*results)
    exact = dn.conv(x.astype("d"), w.astype("d"), device="reference")
    np.testing.assert_allclose(results[0], exact, rtol=TOLERANCE)


def test_a_gpus_large_windows(device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    x = np.full((1, 2, LENGTH), 100.1, np.float32)
    np.testing.assert_allclose(dn.avg_pool(x, LENGTH, device=device), 100.1, rtol=TOLERANCE)
    filtered = dn.conv(x, np.ones((2, 1, LENGTH), np.float32), groups=2, device=device)
    np.testing.assert_allclose(filtered, 100.1 * LENGTH, rtol=TOLERANCE)


@pytest.mark.parametrize("fp64", [True, False])
def test_a_gpus_large_average_of_bytes(device, monkeypatch, fp64):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    own = dn.empty(1, "f", device=device).device.target
    monkeypatch.setattr(dn.Device, "target", dataclasses.replace(own, fp64=fp64))
    x = np.full((1, 1, 3000, 3000), 255, np.uint8)
    x[..., :1500] = 254
    x[0, 0, 0, 0] = 255  # which lifts the mean just above a tie
    assert dn.avg_pool(x, 3000, device=device).item() == 255
    assert dn.avg_pool(x, 3000, dtype="float32", device=device).item() == pytest.approx(254.5)
