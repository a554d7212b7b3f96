"""Every family's kernels, run on the device under test through DNNLPY_ARCH."""

from unittest import mock

import numpy as np
import pytest
from tolerances import F32_MODEL

import dnnlpy as dn
from benchmarks.gpu_cases import BF16, CASES, PRODUCTS, data, require_reference_result
from dnnlpy._cli import main
from dnnlpy._primitives import runner
from dnnlpy._primitives.arrays import host_empty
from dnnlpy._problems.types import F32
from dnnlpy.codegen._gpu import gradient, winograd
from dnnlpy.codegen._gpu.tiling import ranked
from dnnlpy.tuning._choose import forcing

BYTES = ["conv_u8_s8", "conv_s8_s8", "conv_s8_u8", "conv_u8_u8"]
HALVES = ["conv_f16", "conv_bf16_first_layer", "backward_data_bf16", "backward_weights_f16"]
ZERO_POINTS = ["conv_zero_point", "brgemm_zero_point"]
# These reach dpas's interior loop.
DENSE = [
    "conv_f16_interior", "conv_f16_plain", "matmul_bf16_columns", "matmul_bf16_rows",
    "matmul_u8_rows", "matmul_f16_long",
]  # fmt: skip

# Families share most of their code, so each takes the cases that reach what is new in it.
SAMPLES = {
    "unknown": list(CASES),
    "gen9": [name for name in PRODUCTS if name not in BYTES[1:] + HALVES[1:] + ZERO_POINTS + DENSE],
    "gen11": ["conv", "conv_u8_s8", "depthwise", "max_pool", "attention"],
    "xe_lp": ["conv", *BYTES, "conv_zero_point", "avg_pool_u8"],
    "xe_hp": ["conv_f16", "conv_u8_s8"],
    "xe_hpg": [*HALVES, *BYTES, *ZERO_POINTS, *DENSE],
    "xe_hpc": ["conv_tails", "conv_f16", "backward_data_bf16", "conv_zero_point", *DENSE],
    "xe2": ["conv_f16", "conv_zero_point"],
    "xe3": ["conv_f16", "conv_zero_point"],
}


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")


def test_every_gpu_family_has_a_sample():
    assert set(SAMPLES) == {arch.name for arch in dn.Arch} - {"cpu"}


@pytest.mark.parametrize(("arch", "name"), [(a, n) for a, names in SAMPLES.items() for n in names])
def test_a_family_gives_the_reference_result(arch, name, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    require_reference_result(CASES[name], device)


@pytest.mark.parametrize("arch", SAMPLES)
def test_check_passes_for_a_family(arch, device, monkeypatch, capsys):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    problems = ["--conv", "--dt=bf16", "mb2ic16ih5oc8kh3ph1", "--pool", "mb2ic4ih5kh2sh2"]
    assert main(["check", f"--device={device}", *problems]) == 0
    printed = capsys.readouterr().out
    assert f"{arch}:" in printed and "2 passed, 0 failed, 0 skipped" in printed


@pytest.mark.parametrize(
    ("arch", "tile"),
    [("unknown", "local:mad"), ("xe_lp", "subgroup8:mad"), ("xe_hpc", "subgroup16:dpas")],
)
def test_an_object_takes_its_familys_path_for_any_source(arch, tile, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    w = data(16, 32, 3, 3, dtype="f2")
    layer = dn.Convolution(data(2, 32, 6, 5, dtype="f2", last=True), w, padding=1, device=device)
    assert layer.path.startswith(f"{arch}:conv:{tile}")
    x = data(3, 32, 4, 9, dtype="f2", last=True)
    np.testing.assert_array_equal(layer(x), dn.conv(x, w, padding=1, device="reference"))


def test_packed_matrices_serve_any_number_of_rows(portable, device):
    b = data(2, 20, 70)
    product = dn.Matmul(data(2, 1, 20), b, device=device)
    for a in (data(2, 1, 20), data(3, 1, 300, 20)):
        np.testing.assert_array_equal(product(a), a @ b)


@pytest.mark.parametrize("arch", ["unknown", "gen9"])
def test_no_tiling_changes_a_bit(arch, device, monkeypatch):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((2, 70, 32), (136, 32, 3)))
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    expected = dn.conv(x.mT, w, padding=1, device=device)
    np.testing.assert_allclose(
        expected, dn.conv(x.mT, w, padding=1, device="reference"), atol=F32_MODEL
    )
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    for tiling in ranked(F32, dn.empty(1, F32, device=device).device.target, 1, 1, 1, length=1024):
        with forcing(tiling.schedule):
            np.testing.assert_array_equal(dn.conv(x.mT, w, padding=1, device=device), expected)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_bytes_need_no_alignment(offset, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "xe_lp")
    a, b = data(9, 67, dtype="u1", full=True)[:, offset : offset + 32], data(32, 8, dtype="i1")
    np.testing.assert_array_equal(dn.matmul(a, b, device=device), a.astype("i4") @ b)


def test_sizes_and_taps_cost_no_builds(portable, device):
    def run(batch, width, taps):
        x, w = data(batch, 8, width, last=True), data(8, 8, taps)
        require_reference_result(lambda on: dn.conv(x, w, padding=1, device=on), device)

    run(2, 20, 3)
    before = dn.cache_info()
    for sizes in (1, 33, 3), (3, 7, 5), (2, 1010, 1001):
        run(*sizes)
    after = dn.cache_info()
    assert (after.builds, after.disk_hits) == (before.builds, before.disk_hits)


def test_a_long_gradient_is_summed_piece_by_piece(portable, device, monkeypatch):
    monkeypatch.setattr(gradient, "_PACKED_ELEMENTS", 32 * 300)
    x, grad = data(9, 6, 17, 13), data(9, 10, 9, 6)
    window = {"stride": 2, "padding": (1, 0), "groups": 2}
    require_reference_result(
        lambda on: dn.conv_backward_weights(x, grad, (10, 3, 3, 2), device=on, **window), device
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "size"),
    [((3, 3), 1, 14), ((3, 3), 2, 15), ((1, 7), 1, 9), ((3, 3, 3), 1, 5)],
)
def test_winograd_keeps_its_promised_accuracy(portable, device, kernel, stride, size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 256, *[size] * len(kernel)), np.float32)
    w = rng.standard_normal((8, 256, *kernel), np.float32)
    layer = dn.Convolution(x, w, stride=stride, padding=1, algorithm="winograd", device=device)
    assert "winograd" in layer.path
    for offset in (0, 3):
        exact = dn.conv(x + offset, w, stride=stride, padding=1, device="reference")
        assert np.abs(layer(x + offset) - exact).max() < F32_MODEL / 2 * np.abs(exact).max()


def test_winograd_takes_a_large_batch_in_pieces(portable, device, monkeypatch):
    monkeypatch.setattr(winograd, "_SCRATCH_BYTES", 2**15)
    x, w = data(3, 5, 9, 11, last=True), data(6, 5, 3, 3)
    layer = dn.Convolution(x, w, padding=1, algorithm="winograd", device=device)
    assert len(layer._example_call.plan.launches) > 3
    np.testing.assert_array_equal(np.rint(layer(x)), dn.conv(x, w, padding=1, device="reference"))


@pytest.mark.parametrize(
    ("arch", "dtype", "weight", "expected"),
    [
        ("unknown", "f4", 2, "winograd"),
        ("unknown", "f4", 1, "conv"),  # its weights only count
        ("xe_hpg", "f4", 2, "winograd"),
        ("xe_hpg", "f2", 2, "conv"),  # dpas is quicker
    ],
)
def test_auto_takes_winograd_where_it_pays(arch, dtype, weight, expected, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    monkeypatch.setattr(runner, "link", mock.Mock())  # only the choice matters, so none is built
    monkeypatch.setattr(runner, "pack", lambda *_: {})
    src = dn.Spec((32, 128, 28, 28), dtype, "channels_last")
    layer = dn.Convolution(src, np.full((128, 128, 3, 3), weight, dtype), padding=1, device=device)
    assert layer.path.startswith(f"{arch}:{expected}")


def test_winograd_is_refused_where_it_does_not_apply(portable, device):
    with pytest.raises(ValueError, match="algorithm='winograd' needs"):
        dn.conv(data(1, 8, 8), data(8, 8, 3), dilation=2, algorithm="winograd", device=device)


@pytest.mark.parametrize("arch", ["xe_hpg", "xe_hpc"])
def test_rows_that_are_not_aligned_leave_the_interior_loop(arch, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    whole = host_empty(dn.Spec((2, 44, 96), BF16))  # it begins on a cache line
    whole[...] = data(2, 44, 96)
    b = data(2, 80, 8, dtype=BF16)
    for offset in (0, 1, 8):
        require_reference_result(
            lambda on, at=offset: dn.matmul(whole[..., at : at + 80], b, device=on), device
        )
