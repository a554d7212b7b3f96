"""Finds out which optional instructions the CPU device's kernels may use.

Kernels name those instructions outright, and a compiler whose target lacks one ends the process.
No query of OpenCL tells. So a probe compiles code that every target takes, and looks in the binary
for an instruction of the same extension.
"""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from ..codegen._arch import Arch
from ..codegen._emit import library
from ..codegen._target import CPU_ISAS, Target
from . import amx, compiler, machine
from .discovery import Device

_PROBE = """
#if defined(DN_X86) && __clang_major__ == 23
typedef __bf16 halves __attribute__((ext_vector_type(16)));
halves roots(halves) __asm("llvm.sqrt.v16bf16");
__attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(floatN)))
kernel void probe(global intN *p, global ushort16 *q) { %s; }
#else
kernel void probe() {}
#endif
"""
_PAIRS = "p[0] = dn_pair_dot(p[1], p[2], p[0])"
_ROOTS = "q[0] = __builtin_astype(roots(__builtin_astype(q[1], halves)), ushort16)"

# vpdpwssd is opcode 52 of map 0F38. It has an EVEX form of each width, and a VEX form of 32 bytes.
_EVEX = rb"\x62[\x72\xf2\xd2\x52][\x45\x4d\x55\x5d\x65\x6d\x75\x7d]%b\x52"
_VPDPWSSD = {
    64: _EVEX % rb"\x48",
    32: _EVEX % rb"\x28" + rb"|\xc4[\xc2\xe2][\x65\x6d\x75\x7d]\x52",
}
_VCVTNEPS2BF16 = rb"\x62[\x72\xf2\xd2\x52]\x7e[\x08\x28\x48]\x72"  # opcode 72 of the same map


def completed(target: Target, device: Device, wanted: Collection[str]) -> Target:
    """The target with those of the `wanted` features that the device has.

    Under DNNLPY_CPU_ISA it gets that set's features, and those that the device lacks are emulated.
    A probe may take a build, so a caller wants only what its types can use.
    """
    if target.arch is not Arch.cpu or not wanted:
        return target
    promised = CPU_ISAS[target.isa].features if target.isa else ()
    # Every set of 64 bytes may use VNNI, which changes no result.
    allowed = wanted if not target.isa else (*promised, *["dp4a"] * (target.vector_bytes >= 64))
    candidates = [feature for feature in wanted if feature in allowed]
    present = {each for each in candidates if _has(device, each, target.vector_bytes)}
    emulated = {each for each in candidates if each in promised} - present
    features = {*target.features, *present, *emulated}
    return replace(
        target,
        dp4a="dp4a" in features,
        more_features=tuple(sorted(features - {"dp4a"})),
        more_emulated=tuple(sorted({*target.more_emulated, *emulated})),
    )


def _has(device: Device, feature: str, vector_bytes: int) -> bool:
    is_native = device.arch is Arch.cpu and not device._takes_spirv
    fits = vector_bytes <= max(device._stream.facts.vector_bytes, 32)
    return is_native and fits and _PROBES[feature](device, vector_bytes)


@functools.lru_cache(maxsize=64)
def _has_vnni(device: Device, vector_bytes: int) -> bool:
    """On CPUs that have only the 256-bit AVX-VNNI, the runtime's AVX2 target leaves it out."""
    if not {"avx512_vnni", "avx_vnni"} & set(machine.cpu_features().split()):
        return False
    return _compiles_to(device, _PAIRS, vector_bytes, _VPDPWSSD[vector_bytes])


@functools.lru_cache(maxsize=64)
def _has_bf16(device: Device, vector_bytes: int) -> bool:
    """A root of halves is rounded by the extension's own conversion, or else by a library."""
    if vector_bytes < 64 or "avx512_bf16" not in machine.cpu_features().split():
        return False
    return _compiles_to(device, _ROOTS, vector_bytes, _VCVTNEPS2BF16)


def _has_amx(device: Device, vector_bytes: int) -> bool:
    """No portable code compiles to it, so its probe is a trial in a child process."""
    has_the_rest = _has_vnni(device, vector_bytes) and _has_bf16(device, vector_bytes)
    return has_the_rest and amx.is_usable(device)


_PROBES: dict[str, Callable[[Device, int], bool]] = {
    "dp4a": _has_vnni,
    "bf16": _has_bf16,
    "amx": _has_amx,
}


def _compiles_to(device: Device, statement: str, vector_bytes: int, encoding: bytes) -> bool:
    probe = re.sub(r"(?<=[a-z])N\b", str(vector_bytes // 4), _PROBE % statement)
    return re.search(encoding, compiler.binary_for(device, library("cpu.cl") + probe)) is not None
