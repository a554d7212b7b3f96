"""AVX-VNNI. A CPU without it runs these kernels on the EVEX twin, or else on the emulation."""

import re

import numpy as np
import pytest
from placement import assert_same, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._runtime import avx_vnni, discovery, isa, machine
from dnnlpy.codegen import Target

QUANT = dn.Quant(src_zero_point=200)
TWIN_FLAGS = "avx512_vnni avx512vl"


def own_function():
    """The name of the function by which this CPU multiplies bytes under that instruction set."""
    is_twin = not avx_vnni.is_present() and avx_vnni.twin_is_present()
    return "dn_evex_dot" if is_twin else "dn_vex_dot"


def test_convolutions_and_products_are_exact(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx_vnni")
    x = placed(whole_numbers((1, 22, 9), "uint8", most=255), "channels_last")
    w = whole_numbers((16, 22, 3), "int8", most=127)
    for kind, operands in (dn.Convolution, (x, w)), (dn.Matmul, (x[0].T, w[..., 0].T)):
        op = kind(*operands, quant=QUANT, device="cpu")
        assert op.path.startswith("cpu:avx_vnni") and f"= {own_function()}(" in op.source
        is_real = avx_vnni.is_present() or avx_vnni.twin_is_present()
        assert ("DN_EMULATE_VNNI" not in op.source) == is_real
        expected = kind(*operands, quant=QUANT, device="reference")(operands[0])
        assert np.abs(expected).max() > 2**15
        assert_same(op(operands[0]), expected)


def test_weights_of_4_bits_take_it(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx_vnni")
    weights = dn.quantize_weights(np.random.default_rng(0).standard_normal((64, 32)))
    a = whole_numbers((1, 64), most=127)
    a[:, ::32] = 127  # so that rounding to bytes changes nothing
    op = dn.Matmul(a, weights, algorithm="fast", device="cpu")
    assert f"= {own_function()}(" in op.source
    np.testing.assert_allclose(op(a), a @ weights.dequantize(), atol=1e-2)


@pytest.mark.parametrize(
    ("feature", "first_byte"),
    [("avx_vnni", "c4"), pytest.param("avx_vnni_twin", "62", marks=pytest.mark.slow)],
)
def test_built_for_avx2_its_loops_keep_their_sums_in_registers(disassembly, feature, first_byte):
    script = f"""
        import dataclasses, numpy as np, dnnlpy as dn
        from dnnlpy._primitives.binding import bind
        from dnnlpy import _operations
        from dnnlpy._runtime import compiler, discovery
        from dnnlpy.codegen import Target
        from dnnlpy.codegen._emit import program

        x = np.ones((1, 9, 64), np.uint8).transpose(0, 2, 1)
        layer = dn.Convolution(x, np.ones((16, 64, 1), np.int8), device="reference")
        binding = layer._example_call.binding
        target = Target(dn.Arch.cpu, more_features=({feature!r},))
        made = _operations.plan(
            binding.problem, binding.tensors, target, binding.schedule(target, True)
        )
        source = program([made.launches[0].kernel], target)
        binary = compiler.binary_for(discovery.resolve("cpu"), source)
    """
    listing = disassembly(script, CL_CONFIG_CPU_TARGET_ARCH="core-avx2", DNNLPY_CPU_ISA=None)
    loops = [part for part in re.split(r"\tj\w+ .*", listing) if "vpdpbusd" in part]
    assert loops
    for loop in loops:
        products = loop[loop.rindex("\n", 0, loop.index("vpdpbusd")) :]
        assert not re.search(r"%ymm\d+,.*\(|mov\w+ +%ymm|%r[sb]p\),%ymm", products)
        # The unsigned operand is the second, and must be the source's broadcast word.
        spread = set(re.findall(r"broadcast\w+ .*,(%ymm\d+)", loop))
        found = re.findall(r":\t(\w\w) .*vpdpbusd +%ymm\d+,(%ymm\d+),", loop)
        assert found and all(byte == first_byte and a in spread for byte, a in found)


@pytest.fixture
def claiming(monkeypatch, tmp_path):
    """Gives a function that sets the CPU's flags, and what the child process does."""
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(isa, "_has_small_bytes", lambda device, vector_bytes: vector_bytes == 32)

    def claim(flags, code="print('passed')"):
        monkeypatch.setattr(machine, "cpu_features", lambda: flags)
        monkeypatch.setattr(avx_vnni, "_CHILD", ("-c", code))
        avx_vnni.is_usable.cache_clear()

    discovery.resolve("cpu").target  # noqa: B018 - it reads the real flags once
    yield claim
    avx_vnni.is_usable.cache_clear()


def completed(target):
    return isa.completed(target, discovery.resolve("cpu"), ["avx_vnni"])


@pytest.mark.parametrize(
    ("flags", "target", "features", "emulated"),
    [
        ("avx_vnni", Target(dn.Arch.cpu), ("avx_vnni",), ()),
        (TWIN_FLAGS, Target(dn.Arch.cpu), (), ()),
        ("avx_vnni", Target(dn.Arch.cpu, vector_bytes=64), (), ()),
        ("avx_vnni", Target(dn.Arch.cpu, isa="avx2"), (), ()),
        (TWIN_FLAGS, Target(dn.Arch.cpu, isa="avx_vnni"), ("avx_vnni_twin",), ()),
        ("avx2", Target(dn.Arch.cpu, isa="avx_vnni"), ("avx_vnni",), ("avx_vnni",)),
    ],
)
def test_the_flags_and_the_width_choose_it(claiming, flags, target, features, emulated):
    claiming(flags)
    assert (completed(target).features, completed(target).emulated) == (features, emulated)


def test_a_failed_check_warns_and_is_kept(claiming):
    for code in ("import os; os.kill(os.getpid(), 4)", "print('passed')"):
        claiming("avx_vnni", code)
        with pytest.warns(RuntimeWarning, match="takes plain AVX2 .* crashed with signal 4"):
            assert completed(Target(dn.Arch.cpu)).features == ()


def test_the_check_itself_finds_no_fault(monkeypatch):
    from dnnlpy.verify import _avx_vnni_trial

    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx_vnni")
    assert not list(_avx_vnni_trial.faults("cpu"))
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx2")
    assert "took the path cpu:avx2" in next(_avx_vnni_trial.faults("cpu"))
