"""From a device's facts to its architecture and target, and the limits that plans then keep."""

from dataclasses import replace

import numpy as np
import pytest
from cards import ARC, CARDS, IRIS_XE

import dnnlpy as dn
from dnnlpy._primitives import dispatch
from dnnlpy._problems.types import BF16, F16, F32, S8, U8
from dnnlpy.codegen import Target
from dnnlpy.codegen._gpu.index import magic_numbers
from dnnlpy.codegen._gpu.tiling import ranked
from dnnlpy.codegen._target import arch_of, target_of

# For f32, f16, bf16 and bytes, and the sub-group size.
FAMILIES = {
    "cpu": ("mad mad mad mad", 0),
    "unknown": ("mad mad mad mad", 0),
    "gen9": ("mad mad mad mad", 8),
    "gen11": ("mad mad mad mad", 8),
    "xe_lp": ("mad mad mad dp4a", 8),
    "xe_hp": ("mad dpas dpas dpas", 8),
    "xe_hpg": ("mad dpas dpas dpas", 8),
    "xe_hpc": ("mad dpas dpas dpas", 16),
    "xe2": ("mad dpas dpas dpas", 16),
    "xe3": ("mad dpas dpas dpas", 16),
}


@pytest.mark.parametrize("arch", dn.Arch)
def test_every_architecture_has_a_target_that_leads_back(arch):
    target = Target.from_arch(arch)
    pairs = (F32, F32), (F16, F16), (BF16, BF16), (U8, S8)
    assert target.arch is arch
    instructions = " ".join(target.instruction(*pair) for pair in pairs)
    assert (instructions, target.sub_group) == FAMILIES[arch.name]
    assert target.instruction(F16, BF16) == target.instruction(U8, F32) == "mad"


def test_every_gpu_architecture_has_a_card():
    assert {arch_of(facts) for facts, _ in CARDS.values()} == set(dn.Arch) - {dn.Arch.cpu}


@pytest.mark.parametrize("name", CARDS)
def test_a_card_is_known_by_its_id_or_its_ip_version_alone(name):
    facts, path = CARDS[name]
    assert dn.Arch.from_device_id(facts.pci_id).name == path.partition(":")[0]
    by_id = replace(facts, ip_version=0, extensions=frozenset())
    by_ip = replace(facts, pci_id=0xFFFF, extensions=frozenset())
    assert [target_of(known).path for known in (facts, by_id, by_ip)] == [path] * 3


@pytest.mark.parametrize("pci_id", [0, -1, 0x5A52, 0x56FF, 0x9A00, 0x156A0, 0x56])
def test_only_whole_listed_ids_match(pci_id):
    assert dn.Arch.from_device_id(pci_id) is dn.Arch.unknown


def test_what_the_driver_says_outranks_the_family():
    assert target_of(replace(ARC, vendor="NVIDIA Corporation")).path == "unknown:portable"
    assert target_of(replace(ARC, extensions=IRIS_XE.extensions)).path == "xe_hpg:dp4a"
    assert target_of(replace(ARC, sub_group_sizes=(32,))).path == "xe_hpg:portable"


def test_dpas_is_emulated_only_where_the_device_lacks_that_form():
    assert target_of(ARC, dn.Arch.xe_hp).path == "xe_hp:dpas8"
    assert target_of(ARC, dn.Arch.xe2).path == "xe2:dpas16-emulated"
    assert target_of(IRIS_XE, dn.Arch.xe_hpg).path == "xe_hpg:dpas8-emulated"


def test_tiles_keep_to_small_limits():
    small = replace(Target.from_arch(dn.Arch.unknown), max_work_group=128, local_memory=20_000)
    best = ranked(F32, small, 1, 4096, 4096)[0]
    assert (best.rows, best.columns, best.items) == (64, 64, 128)
    with pytest.raises(dn.DeviceError, match="no tile fits work-groups of 4 items"):
        ranked(F32, replace(small, max_work_group=4), 1, 4096, 4096)


def source_for(facts, monkeypatch, function, *arguments, **keywords):
    target = target_of(facts)
    monkeypatch.setattr(Target, "from_arch", lambda arch: target)
    with dispatch.capture_source(target.arch) as sources:
        function(*arguments, **keywords)
    return sources[0]


def test_float64_without_the_hardware_is_a_clear_error(monkeypatch):
    with pytest.raises(dn.DeviceError, match="src is float64, which this device lacks"):
        source_for(ARC, monkeypatch, dn.matmul, np.ones((2, 2)), np.ones((2, 2), "f4"))
    with pytest.raises(dn.DeviceError, match="integers are summed in float64"):
        source_for(ARC, monkeypatch, dn.matmul, *[np.ones((2, 2), "i2")] * 2, dtype="i4")


def test_int32_results_need_float64_only_to_be_scaled(monkeypatch):
    a = np.ones((1, 4, 4), "i1")
    for call in (dn.avg_pool, a.astype("i4"), 2), (dn.brgemm, a, a, np.ones(4, "f4")):
        source = source_for(ARC, monkeypatch, *call)
        assert "double" not in source[source.index("typedef struct") :]
    with pytest.raises(dn.DeviceError, match="takes float64 to be exact"):
        source_for(ARC, monkeypatch, dn.brgemm, a, a, alpha=0.3)


def test_packed_weights_must_fit_the_largest_allocation(monkeypatch):
    matrix = np.ones((64, 64), "f4")
    with pytest.raises(MemoryError, match="largest allocation is 9999"):
        source_for(replace(ARC, max_allocation=9999), monkeypatch, dn.matmul, matrix, matrix)


@pytest.mark.parametrize(("elements", "index"), [(2**20, "int"), (2**31, "long")])
def test_indices_are_as_wide_as_the_offsets_need(elements, index, monkeypatch):
    x = np.lib.stride_tricks.as_strided(np.ones(1, "i1"), (2, 1, 4), (elements, 1, 1))
    assert f"{index} src_stride0;" in source_for(ARC, monkeypatch, dn.max_pool, x, 2)


@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_multiplication_is_exact(bits):
    top = 2 ** (bits - 1) - 1
    for divisor in [*range(1, 70), 641, 2**16 + 1, top // 3, top // 2 + 1, top]:
        magic, shift = magic_numbers(divisor, bits)
        assert -top - 1 <= magic <= top
        last = top // divisor * divisor
        for x in (0, divisor - 1, divisor, last - 1, last, top):
            assert (x * (magic % 2**bits) // 2**bits + x) >> shift == x // divisor
