"""Finds out which optional instructions the CPU device's kernels may use.

Kernels name those instructions outright, and a compiler whose target lacks one ends the process.
No query of OpenCL tells. So a probe compiles code that every target takes, and looks in the binary
for an instruction of the same extension.

A compiler also ends the process if an instruction's signature is not what `kernels/` declares. So a
release of Clang whose signatures we have not checked compiles them in a child process instead.
"""

import functools
import os
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from .._problems.errors import BuildError
from ..codegen._arch import Arch
from ..codegen._libraries import library
from ..codegen._target import CPU_ISAS, Target
from . import amx, avx_vnni, compiler, machine, trial
from .discovery import Device

_CHECKED_CLANGS = (22, 23)  # those of the runtimes 2026.0 to 2026.2
_CHILD = ("-m", "dnnlpy.verify._compiler_trial")

_VERSION_PROBE = """
#define JOIN(A, B) A##B
#define NAME(VERSION) JOIN(dn_clang_, VERSION)
kernel void NAME(__clang_major__)() {}
"""
_PROBE = """
typedef __bf16 halves __attribute__((ext_vector_type(16)));
halves roots(halves) __asm("llvm.sqrt.v16bf16");
__attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(floatN)))
kernel void probe(global intN *p, global ushort16 *q) { %s; }
"""
_PAIRS = "p[0] = dn_pair_dot(p[1], p[2], p[0])"
_ROOTS = "q[0] = __builtin_astype(roots(__builtin_astype(q[1], halves)), ushort16)"

# vpdpwssd is opcode 52 of map 0F38. It has an EVEX form of each width, and a VEX form of 32 bytes.
_EVEX = rb"\x62[\x72\xf2\xd2\x52][\x45\x4d\x55\x5d\x65\x6d\x75\x7d]%b\x52"
_VPDPWSSD = {
    64: _EVEX % rb"\x48",
    32: _EVEX % rb"\x28" + rb"|\xc4[\xc2\xe2][\x65\x6d\x75\x7d]\x52",
}
# vpmaddwd is opcode F5 of map 0F. On 32 bytes it needs AVX2, and has a VEX prefix of either length.
_VPMADDWD = rb"(\xc5|\xc4[\x41\x61\xc1\xe1])[\x65\x6d\x75\x7d\xe5\xed\xf5\xfd]\xf5"
_VCVTNEPS2BF16 = rb"\x62[\x72\xf2\xd2\x52]\x7e[\x08\x28\x48]\x72"  # opcode 72 of the same map


class _Extension(NamedTuple):
    name: str
    flag: str  # in /proc/cpuinfo
    library: str
    calls: str  # a statement that calls each function of the library


_EXTENSIONS = {
    "dp4a": _Extension(
        "VNNI",
        "avx512_vnni",
        "cpu_vnni.cl",
        "p[0] = dn_vnni_dot(p[1], p[2], dn_vnni_pair_dot(p[3], p[4], p[0]))",
    ),
    "small_bytes": _Extension(
        "AVX2",
        "avx2",
        "cpu_small_weights.cl",
        "p[0] = dn_small_dot(p[1], p[2], p[0]);"
        "const uchar16 bytes = dn_round_to_bytes(as_float8(q[1]), as_float8(q[2]));"
        "q[0] = convert_ushort16(dn_look_up_bytes(bytes, convert_uint16(q[3]), 1, 2, 3))",
    ),
    "bf16": _Extension(
        "bfloat16",
        "avx512_bf16",
        "cpu_bf16.cl",
        "p[0] = convert_intN(dn_bf16_round("
        "dn_bf16_dot(as_floatN(p[1]), as_floatN(p[2]), as_floatN(p[0]))))",
    ),
}


def completed(target: Target, device: Device, wanted: Collection[str]) -> Target:
    """The target with those of the `wanted` features that the device has.

    Under DNNLPY_CPU_ISA it gets that set's features, and those that the device lacks are emulated.
    A probe may take a build, so a caller wants only what its types can use.
    """
    if target.arch is not Arch.cpu or not wanted:
        return target
    promised = CPU_ISAS[target.isa].features if target.isa else ()
    # These change no result, so every set of their width may use them.
    exact = "dp4a" if target.vector_bytes >= 64 else "small_bytes"
    allowed = (*promised, exact) if target.isa else wanted
    candidates = [feature for feature in wanted if feature in allowed]
    present = {each for each in candidates if _has(device, each, target.vector_bytes)}
    emulated = {each for each in candidates if each in promised} - present
    if "avx_vnni" in emulated and _has(device, "avx_vnni_twin", target.vector_bytes):
        emulated.remove("avx_vnni")
        present.add("avx_vnni_twin")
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
    """Whether the compiler's own target has it. Its target for AVX2 leaves AVX-VNNI out."""
    if not {"avx512_vnni", "avx_vnni"} & set(machine.cpu_features().split()):
        return False
    if _clang_version(device) not in _CHECKED_CLANGS:
        return _passes_trial(device, "dp4a")
    return _compiles_to(device, _PAIRS, vector_bytes, _VPDPWSSD[vector_bytes])


@functools.lru_cache(maxsize=64)
def _has_small_bytes(device: Device, vector_bytes: int) -> bool:
    if vector_bytes != 32 or "avx2" not in machine.cpu_features().split():
        return False
    if _clang_version(device) not in _CHECKED_CLANGS:
        return _passes_trial(device, "small_bytes")
    return _compiles_to(device, _PAIRS, vector_bytes, _VPMADDWD + b"|" + _VPDPWSSD[32])


def _has_avx_vnni(device: Device, vector_bytes: int) -> bool:
    """Its assembly needs a compiler whose target has AVX2 at least."""
    can_build = avx_vnni.is_present() and _has_small_bytes(device, vector_bytes)
    return can_build and avx_vnni.is_usable(device)


def _has_avx_vnni_twin(device: Device, vector_bytes: int) -> bool:
    return avx_vnni.twin_is_present() and _has_small_bytes(device, vector_bytes)


@functools.lru_cache(maxsize=64)
def _has_bf16(device: Device, vector_bytes: int) -> bool:
    """A root of halves is rounded by the extension's own conversion, or else by a library."""
    if vector_bytes < 64 or "avx512_bf16" not in machine.cpu_features().split():
        return False
    if _clang_version(device) not in _CHECKED_CLANGS:
        return _passes_trial(device, "bf16")
    try:
        return _compiles_to(device, _ROOTS, vector_bytes, _VCVTNEPS2BF16)
    except BuildError:  # the runtimes with Clang 22 lack that library
        return False


@functools.lru_cache(maxsize=64)
def _has_amx(feature: str, device: Device, vector_bytes: int) -> bool:
    """No portable code compiles to it, so its probe is a trial in a child process."""
    if not amx.is_present():  # then float32 has no use for the other probes
        return False
    has_the_rest = _has_vnni(device, vector_bytes) and _has_bf16(device, vector_bytes)
    return has_the_rest and amx.is_usable(device, feature)


_PROBES: dict[str, Callable[[Device, int], bool]] = {
    "dp4a": _has_vnni,
    "avx_vnni": _has_avx_vnni,
    "avx_vnni_twin": _has_avx_vnni_twin,
    "small_bytes": _has_small_bytes,
    "bf16": _has_bf16,
    **{feature: functools.partial(_has_amx, feature) for feature in amx.CHECKS},
}


def _compiles_to(device: Device, statement: str, vector_bytes: int, encoding: bytes) -> bool:
    return re.search(encoding, _binary(device, "cpu.cl", statement, vector_bytes)) is not None


def _binary(device: Device, library_name: str, statement: str, vector_bytes: int) -> bytes:
    probe = re.sub(r"(?<=[a-z])N\b", str(vector_bytes // 4), _PROBE % statement)
    return compiler.binary_for(device, library(library_name) + probe)


@functools.lru_cache(maxsize=64)
def _clang_version(device: Device) -> int | None:
    found = re.search(rb"dn_clang_(\d+)", compiler.binary_for(device, _VERSION_PROBE))
    return int(found[1]) if found else None


@functools.lru_cache(maxsize=64)
def _passes_trial(device: Device, feature: str) -> bool:
    """It warns if the CPU has the extension, unless the user chose the compiler's target."""
    extension = _EXTENSIONS[feature]
    if extension.flag not in machine.cpu_features().split():
        return False
    fault = trial.fault(device, extension.name, (*_CHILD, feature), {})
    if fault and "CL_CONFIG_CPU_TARGET_ARCH" not in os.environ:
        message = (
            f"dnnlpy runs without this CPU's {extension.name} instructions, because the OpenCL "
            f"runtime's compiler is new to it and {fault}; upgrade dnnlpy, or install "
            "intel-opencl-rt 2026.2"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not fault


def build_every_function(device: Device, feature: str) -> None:
    """Compiles an extension's library at both widths. This may end the process."""
    extension = _EXTENSIONS[feature]
    for vector_bytes in (32, 64):
        _binary(device, extension.library, extension.calls, vector_bytes)
