"""Level Zero's route, forced on the device under test: SPIR-V from libocloc, and staged arrays."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from cards import ARC, CARDS

import dnnlpy as dn
from benchmarks.gpu_cases import CASES, data, require_reference_result
from dnnlpy._runtime import compiler, discovery, facts, loader, ocloc

SPIRV_MAGIC = (0x07230203).to_bytes(4, "little")
KERNEL = "kernel void one(global int *p) { *p = 1; }"


@pytest.fixture
def spirv(monkeypatch):
    monkeypatch.setenv("DNNLPY_FORCE_SPIRV", "1")
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")


@pytest.fixture
def no_ocloc(monkeypatch):
    monkeypatch.setattr(ocloc, "_library", lambda: None)


@pytest.mark.needs("ocloc")
@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("unknown", "conv_tails"),
        ("unknown", "matmul_f64"),
        ("unknown", "max_pool"),
        ("xe_lp", "brgemm"),
        ("xe_hpg", "conv_f16"),
    ],
)
def test_spirv_gives_the_reference_result(arch, name, spirv, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    require_reference_result(CASES[name], device)


@pytest.mark.needs("ocloc")
def test_staging_keeps_the_gaps_of_a_strided_out(spirv, device):
    x, whole = data(2, 3, 8), np.full((2, 3, 9), 7, "f4")
    dn.max_pool(x[..., ::-1], 2, out=whole[..., 1::2], device=device)
    np.testing.assert_array_equal(whole[..., 1::2], x[..., ::-1].reshape(2, 3, 4, 2).max(-1))
    assert (whole[..., ::2] == 7).all()


@pytest.mark.needs("ocloc")
def test_spirv_is_cached_on_disk(spirv, device, monkeypatch, tmp_path):
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    found = discovery.resolve(device)
    compiler.kernel_for(found, KERNEL, "one")
    (entry,) = tmp_path.rglob("*.bin")
    assert SPIRV_MAGIC in entry.read_bytes()
    monkeypatch.setattr(ocloc, "_library", lambda: None)
    before = dn.cache_info().disk_hits
    compiler.kernel_for(found, KERNEL, "one")
    assert dn.cache_info().disk_hits == before + 1


@pytest.mark.needs("ocloc")
@pytest.mark.parametrize("name", ["Arc A770", "Arc B390"])
def test_libocloc_compiles_for_a_card_that_it_knows_or_not(name):
    assert ocloc.to_spirv(KERNEL, "-cl-std=CL1.2", CARDS[name][0]).startswith(SPIRV_MAGIC)


@pytest.mark.needs("ocloc")
def test_a_build_error_carries_the_log():
    with pytest.raises(dn.BuildError, match="undeclared identifier 'nothing'"):
        ocloc.to_spirv(KERNEL.replace("1", "nothing"), "-cl-std=CL1.2", ARC)


@pytest.mark.needs("ocloc")
def test_spirv_loads_with_correctly_rounded_division(spirv, device, monkeypatch):
    programs = loader.dpctl().program
    spy = mock.Mock(wraps=programs.create_program_from_spirv)
    monkeypatch.setattr(programs, "create_program_from_spirv", spy)
    compiler.kernel_for(discovery.resolve(device), KERNEL, "one")
    assert "-cl-fp32-correctly-rounded-divide-sqrt" in spy.call_args.args[2]


@pytest.mark.parametrize(
    ("backend", "prefix"), [("opencl", "-cl-intel"), ("level_zero", "-ze-opt")]
)
def test_a_card_with_large_buffers_gets_its_drivers_option(backend, prefix):
    def options(**changes):
        stream = SimpleNamespace(facts=replace(ARC, **changes))
        return compiler._machine_options(SimpleNamespace(backend=backend, _stream=stream))

    assert f"{prefix}-greater-than-4GB-buffer-required" in options(max_allocation=2**34)
    assert "4GB" not in options(max_allocation=2**32 - 8192)
    assert "4GB" not in options(max_allocation=2**34, vendor="NVIDIA Corporation")


@pytest.mark.needs("ocloc")
def test_a_missing_kernel_is_noticed(spirv, device):
    with pytest.raises(dn.BuildError, match="lacks kernel two"):
        compiler.kernel_for(discovery.resolve(device), KERNEL, "two")


@pytest.mark.needs("ocloc")
def test_spirv_that_does_not_build_brings_the_compilers_log(spirv, device):
    source = "__attribute__((intel_reqd_sub_group_size(5))) " + KERNEL
    with pytest.raises(dn.BuildError, match=r"(?s)libocloc says.*error.*sub group size"):
        compiler.kernel_for(discovery.resolve(device), source, "one")


def test_without_libocloc_the_error_says_what_to_install(no_ocloc):
    with pytest.raises(dn.DeviceError, match="Install intel-ocloc"):
        ocloc.to_spirv(KERNEL, "", ARC)


def gpu(backend, pci_id):
    """As much of a dpctl device as dnnlpy asks of one."""
    return SimpleNamespace(
        backend=SimpleNamespace(name=backend), pci_id=pci_id, is_cpu=False, vendor=ARC.vendor,
        sub_group_sizes=[8, 16, 32], max_compute_units=512, max_work_group_size=256,
        local_mem_size=ARC.local_memory, max_mem_alloc_size=ARC.max_allocation,
        global_mem_cache_size=ARC.cache_bytes, native_vector_width_float=1, has_aspect_fp64=False,
    )  # fmt: skip


@pytest.fixture
def opencl_gpus(monkeypatch):
    """The GPUs that a mock dpctl lists under OpenCL. Their driver answers as an Arc's does."""
    listed = []
    utils = SimpleNamespace(intel_device_info=lambda device: {"device_id": device.pci_id})
    dpctl = SimpleNamespace(get_devices=lambda **_: listed, utils=utils)
    answers = {
        0x1030: " ".join(ARC.extensions).encode() + b" \0",
        0x4250: ARC.ip_version.to_bytes(4, "little"),
    }
    native = SimpleNamespace(device_info=lambda device, query: answers[query])
    monkeypatch.setattr(loader, "dpctl", lambda: dpctl)
    monkeypatch.setattr(loader, "native", lambda: native)
    return listed


def test_a_level_zero_device_learns_its_extensions_from_its_twin(opencl_gpus):
    card = gpu("level_zero", ARC.pci_id)
    assert facts.facts_of(card) == replace(ARC, ip_version=0, extensions=frozenset())
    opencl_gpus.append(gpu("opencl", ARC.pci_id))
    assert facts.facts_of(card) == ARC


def test_discovery_survives_a_driver_without_sysman(opencl_gpus):
    utils = loader.dpctl().utils
    utils.intel_device_info = mock.Mock(side_effect=RuntimeError("UNSUPPORTED_ENUMERATION"))
    card = gpu("level_zero", ARC.pci_id)
    assert facts.facts_of(card).pci_id == 0
    utils._device_queries = SimpleNamespace(intel_device_info_device_id=lambda d: d.pci_id)
    opencl_gpus.append(gpu("opencl", ARC.pci_id))
    assert facts.facts_of(card) == ARC


def test_dpctl_still_has_its_query_for_the_id_alone(device):
    found = discovery.resolve(device).queue.sycl_device
    query = loader.dpctl().utils._device_queries.intel_device_info_device_id
    assert query(found) == facts.pci_id(found)


@pytest.mark.needs("ocloc")
def test_without_libocloc_host_data_takes_the_same_gpus_opencl(opencl_gpus, monkeypatch):
    queue = SimpleNamespace(sycl_device=gpu("level_zero", ARC.pci_id))
    card = SimpleNamespace(backend="level_zero", queue=queue)
    monkeypatch.setattr(discovery, "_of_sycl_device", lambda device: device)
    opencl_gpus += gpu("opencl", 0x4680), gpu("opencl", ARC.pci_id)
    assert discovery.for_host_data(card) is card
    monkeypatch.setattr(ocloc, "_library", lambda: None)
    assert discovery.for_host_data(card) is opencl_gpus[1]
    del opencl_gpus[1]
    assert discovery.for_host_data(card) is card


def test_an_array_past_the_largest_allocation_is_refused(device, monkeypatch):
    stream = discovery.resolve(device)._stream
    monkeypatch.setattr(stream, "facts", replace(stream.facts, max_allocation=12345))
    with pytest.raises(MemoryError, match="largest allocation, 12345"):
        dn.empty(12346, "u1", device=device)
