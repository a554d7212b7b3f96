"""AMX: its kernels in emulation, the instructions that they compile to, and its first-use check."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._runtime import amx, machine, threads
from dnnlpy.verify import _amx_trial

TYPES = pytest.mark.parametrize("types", [(bfloat16, bfloat16), ("int8", "int8")], ids=str)


@pytest.fixture
def _tiles(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "amx")


def check(kind, x, w, **options):
    op = kind(x, w, device="cpu", **options)
    assert op.path.startswith("cpu:amx") and re.search(r"dn_amx_dot_\w+\(tile_state", op.source)
    assert_same(op(x), kind(x, w, device="reference", **options)(x))


@TYPES
@settings(max_examples=10)
@given(data=st.data())
def test_convolutions(_tiles, types, data):
    channels = data.draw(st.sampled_from([33, 37, 70]))
    side = data.draw(st.sampled_from([3, 9, 34]))
    x = placed(whole_numbers((2, channels, 4, side), types[0]), "channels_last")
    w = whole_numbers((40, channels, 3, 3), types[1], seed=1)
    check(dn.Convolution, x, w, stride=data.draw(st.integers(1, 2)), padding=1, algorithm="direct")


def test_a_transposed_layer_in_groups_and_planes(_tiles):
    x = placed(whole_numbers((1, 80, 21), "uint8", most=255))
    w = whole_numbers((80, 24, 4), "int8", most=127)
    check(dn.ConvolutionTranspose, x, w, stride=3, groups=2, quant=dn.Quant(src_zero_point=7))


@TYPES
@settings(max_examples=10)
@given(m=st.sampled_from([1, 32, 45]), k=st.sampled_from([36, 100, 1100]), at_end=st.booleans())
def test_products(_tiles, types, m, k, at_end):
    a = placed(whole_numbers((2, m, k), types[0]), at_end=at_end)
    check(dn.Brgemm, a, whole_numbers((2, k, 50), types[1], seed=1))


def test_bits_depend_on_no_layout_threads_or_neighbour(_tiles):
    x = normal((2, 40, 37), bfloat16)
    x[1, 0, 20] = np.nan
    w = normal((64, 40, 1), bfloat16, seed=1)
    first = dn.conv(placed(x, "channels_last"), w, device="cpu")
    assert np.isnan(first.astype("f")).sum() == 64
    with threads.exactly(32):
        assert_same(dn.conv(x, w, device="cpu"), first)


def test_the_trial_passes_in_emulation(_tiles):
    assert not list(_amx_trial.faults("cpu"))


@pytest.mark.parametrize(
    ("types", "instruction"), [("--dt=bf16", "tdpbf16ps"), ("--dt=u8:s8:u8", "tdpbusd")]
)
def test_built_for_sapphire_rapids_it_multiplies_four_tiles(python, tmp_path, types, instruction):
    emit = ["emit", "--arch=cpu", "--isa=amx", "--conv", types, "ic64ih14oc64oh14kh3ph1"]
    source = subprocess.check_output([sys.executable, "-m", "dnnlpy", *emit])
    (tmp_path / "kernels.cl").write_bytes(source)
    script = f"""
        import pathlib, dnnlpy as dn
        from dnnlpy._runtime import compiler
        folder = pathlib.Path(r"{tmp_path}")
        device = dn.empty(1, "f", device="cpu").device
        binary = compiler._compile(device, (folder / "kernels.cl").read_text(), "")
        (folder / "kernels.o").write_bytes(binary[binary.index(b"\\x7fELF", 4) :])
    """
    python(script, CL_CONFIG_CPU_TARGET_ARCH="sapphirerapids")
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernels.o"], text=True)
    sums = re.findall(rf"{instruction} +%tmm\d,%tmm\d,%tmm(\d)", listing)
    assert set(sums) == set("0123") and "ldtilecfg" in listing and "tilerelease" in listing


@pytest.fixture
def claims_amx(monkeypatch, tmp_path):
    """A CPU that says it has AMX. Gives a function that sets what the child process does."""
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    flags = machine.cpu_features() + " amx_tile amx_bf16 amx_int8"
    monkeypatch.setattr(machine, "cpu_features", lambda: flags)
    monkeypatch.setattr(amx, "_ask_for_permission", str)
    amx.is_usable.cache_clear()
    yield lambda code: monkeypatch.setattr(amx, "_CHILD", ("-c", code))
    amx.is_usable.cache_clear()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os.kill(os.getpid(), 4)", "crashed with signal 4"),
        ("raise SystemExit('conv differs')", "failed: conv differs"),
        ("pass", "failed: no reason"),
    ],
)
def test_a_failed_check_warns_and_is_kept(claims_amx, code, reason):
    device = dn.empty(1, "f", device="cpu").device
    for child in (code, "print('passed')"):
        claims_amx(child)
        amx.is_usable.cache_clear()
        with pytest.warns(RuntimeWarning, match=f"takes AVX-512 .* because its check {reason}"):
            assert not amx.is_usable(device)


def test_a_check_that_passes_turns_amx_on(claims_amx):
    claims_amx("print('passed')")
    device = dn.empty(1, "f", device="cpu").device
    assert amx.is_usable(device)
