"""Seeded random filters against SciPy's: many on the reference, and fewer on the device."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from random_filters import SMALL_SIDES, TYPES, FilterCase, random_array, random_case

from benchmarks.gpu_isa import DEVICES, compile_for, source_of
from dnnlpy import ndimage
from dnnlpy.codegen._cpu.filters import planning

sys.path.insert(0, str(Path(__file__).parents[1] / "codegen"))
from placement import placed

LAYOUTS = ["plain", "plain", "plain", "channels_last", "every_other", "reversed"]


def check_guarded(case, seed, device, dtype=None):
    """With the source and the result in some layout, against pages that fault."""
    rng = np.random.default_rng(seed)
    case = case._replace(x=placed(case.x, rng.choice(LAYOUTS), seed % 2))
    stale = np.full(case.x.shape, 101, dtype or case.x.dtype)
    out = placed(stale, rng.choice(LAYOUTS), seed % 3)
    assert case.run(output=out, device=device) is out
    case.check(out, dtype)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_reference_in_every_type(name):
    for seed in range(2 * len(TYPES) ** 2):
        src, dst = TYPES[seed % len(TYPES)], TYPES[seed // len(TYPES) % len(TYPES)]
        case = random_case(seed, name, src, SMALL_SIDES, most=200)
        dtype = dst if seed < len(TYPES) ** 2 else None
        case.check(case.run(output=dtype, device="reference"), dtype)


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        (["gaussian_filter", "gaussian_filter1d", "sobel", "prewitt"], "uint16"),
        (["correlate", "convolve", "laplace", "correlate1d", "convolve1d"], "float32"),
        (["uniform_filter", "maximum_filter"], "uint8"),
        (["minimum_filter"], "float32"),
    ],
    ids=lambda each: each if isinstance(each, str) else each[0],
)
def test_the_device_at_any_size_and_layout(device, names, dtype):
    for i, name in enumerate(names):
        for seed in range(100 * i, 100 * i + 80):
            case = random_case(seed, name, dtype, most=20_000)
            if case.x.ndim <= 5:  # a higher rank costs builds of its own
                check_guarded(case, seed, device)


@pytest.mark.parametrize(
    ("name", "src", "dst"),
    [
        ("maximum_filter", "bool", "bool"),
        ("minimum_filter", "int16", "int16"),
        ("maximum_filter", "uint64", "uint64"),
        ("maximum_filter", "float16", "int8"),
        ("uniform_filter", "int32", "bfloat16"),
        ("uniform_filter", "bool", "bool"),
        ("gaussian_filter", "float64", "uint32"),
        ("laplace", "int64", "int64"),
    ],
)
def test_the_device_in_other_types(device, name, src, dst):
    window = {"gaussian_filter": {"sigma": 1.5}, "laplace": {}}.get(name, {"size": (4, 9)})
    x = random_array(np.random.default_rng(0), (2, 3, 2, 7, 301), src)
    for seed, mode in enumerate(["reflect", "constant", "wrap"]):
        case = FilterCase(name, x, {"mode": mode, "axes": (-2, -1), **window})
        check_guarded(case, seed, device, dst)


@pytest.mark.needs("ocloc")
def test_the_passes_on_a_gpu_compile_as_one_program():
    call = partial(ndimage.gaussian_filter, np.empty((40, 500, 600), "uint16"), 2)
    kernels = compile_for("dg2", source_of(DEVICES["dg2"], call))
    assert [bool(each.spills) for each in kernels] == [False] * 3


def test_a_high_rank(device):
    x = random_array(np.random.default_rng(0), (3, 4, 3, 5, 3, 4, 3), "uint8")
    case = FilterCase(
        "maximum_filter", x[::2, :, ::2, :, ::2, :, ::2], {"size": 2, "axes": (1, 3, 5)}
    )
    case.check(case.run(device=device))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gaussian_filter", "uint8"), ("convolve", "float32"), ("minimum_filter", "int16")],
)
def test_the_portable_gpu_kernels(device, monkeypatch, name, dtype):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    monkeypatch.setattr("dnnlpy.codegen._gpu.filter._SLAB_BYTES", 500)
    for seed in range(40):
        case = random_case(seed, name, dtype, SMALL_SIDES)
        if case.x.ndim == 3:
            case.check(case.run(device=device))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("gaussian_filter", (1080, 1920, 3), "uint16", {"sigma": (2, 2, 0)}),
        ("gaussian_filter", (70, 150, 200), "uint16", {"sigma": 2, "mode": "wrap"}),
        ("sobel", (1100, 2100), "uint16", {"mode": "constant", "cval": 7}),
        ("uniform_filter", (1500, 2100), "uint8", {"size": (16, 16), "mode": "mirror"}),
        ("uniform_filter", (1500, 2100), "uint8", {"size": (101, 300)}),
        ("maximum_filter", (90, 200, 300), "uint8", {"size": (21, 8, 41), "origin": (3, -4, 0)}),
        ("minimum_filter", (3_000_000,), "float32", {"size": 5000, "mode": "wrap"}),
        ("correlate", (1000, 2000), "float32", {"weights": np.arange(49).reshape(7, 7) / 1000}),
        ("laplace", (60, 300, 600), "float32", {"mode": ["wrap", "constant", "mirror"]}),
    ],
)
def test_real_sizes(device, name, shape, dtype, options):
    case = FilterCase(name, random_array(np.random.default_rng(0), shape, dtype), options)
    case.check(case.run(device=device))


@pytest.mark.parametrize(("name", "dtype"), [("sobel", "uint16"), ("minimum_filter", "float32")])
def test_a_window_too_large_for_a_ring_reads_the_source_again(device, monkeypatch, name, dtype):
    monkeypatch.setattr(planning, "_MAX_RING_BYTES", 0)
    for seed in range(1000, 1030):
        case = random_case(seed, name, dtype)
        if case.x.ndim <= 3:
            check_guarded(case._replace(options=case.options | {"cval": 0}), seed, device)
