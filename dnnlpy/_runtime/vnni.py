"""Finds out whether the CPU device's compiler has VNNI, which multiplies bytes four at a time.

Kernels name that instruction outright, and a compiler that lacks it ends the process. No query of
OpenCL tells, so this compiles plain OpenCL C and looks for VNNI's 16-bit instruction in the binary.
On CPUs that have only the 256-bit AVX-VNNI, the runtime's AVX2 target leaves it out.
"""

import functools
import re
from dataclasses import replace

from ..codegen._arch import Arch
from ..codegen._emit import library
from ..codegen._target import Target
from . import compiler, machine
from .discovery import Device

_PROBE = """
#if defined(DN_X86) && __clang_major__ == 23
__attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(floatN)))
kernel void probe(global intN *p) { p[0] = dn_pair_dot(p[1], p[2], p[0]); }
#else
kernel void probe() {}
#endif
"""
# vpdpwssd is opcode 52 of map 0F38. It has an EVEX form of each width, and a VEX form of 32 bytes.
_EVEX = rb"\x62[\x72\xf2\xd2\x52][\x45\x4d\x55\x5d\x65\x6d\x75\x7d]%b\x52"
_ENCODINGS = {
    64: _EVEX % rb"\x48",
    32: _EVEX % rb"\x28" + rb"|\xc4[\xc2\xe2][\x65\x6d\x75\x7d]\x52",
}


def completed(target: Target, device: Device) -> Target:
    """The target, with `dp4a` set if its kernels are the CPU's and this device has VNNI."""
    native = target.arch is device.arch is Arch.cpu and not device._takes_spirv
    return replace(target, dp4a=_has_vnni(device, target.vector_bytes)) if native else target


@functools.lru_cache(maxsize=64)
def _has_vnni(device: Device, vector_bytes: int) -> bool:
    if not {"avx512_vnni", "avx_vnni"} & set(machine.cpu_features().split()):
        return False
    probe = re.sub(r"(?<=[a-z])N\b", str(vector_bytes // 4), _PROBE)
    binary = compiler.binary_for(device, library("cpu.cl") + probe)
    return re.search(_ENCODINGS[vector_bytes], binary) is not None
