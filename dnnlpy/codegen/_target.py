"""What the generators know of a device, and the bridge from what the device says of itself."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, assert_never

from .._problems.types import BF16, BYTES, F32, S8, U8, DType
from . import _dialects
from ._arch import IDS_WITHOUT_DPAS, IP_RELEASES_WITHOUT_DPAS, Arch, arch_of_ip, ip_release

if TYPE_CHECKING:
    from ._instructions import Instruction

DPAS_EXTENSION = "cl_intel_subgroup_matrix_multiply_accumulate"


class CpuIsa(NamedTuple):
    vector_bytes: int
    features: tuple[str, ...]  # of the instruction table
    flag: str  # what Linux calls a CPU that has the whole set


CPU_ISAS = {
    "avx2": CpuIsa(32, (), "avx2"),
    "avx_vnni": CpuIsa(32, ("avx_vnni",), "avx_vnni"),
    "avx512": CpuIsa(64, (), "avx512f"),
    "avx512_bf16": CpuIsa(64, ("dp4a", "bf16"), "avx512_bf16"),
    "amx": CpuIsa(64, ("dp4a", "bf16", "amx", "amx_parts"), "amx_tile"),
}
# The first of these features that a target has names its set.
_NAMING_FEATURES = {"amx": "amx", "avx512_bf16": "bf16", "avx_vnni": "avx_vnni"}
VNNI_FEATURES = ("dp4a", "avx_vnni")  # AVX-512's VNNI, and the form that needs no AVX-512
_INTEGER_FEATURES = ("avx_vnni", "avx_vnni_twin", "small_bytes")  # beside "dp4a"


def cpu_features_for(src: DType) -> tuple[str, ...]:
    """The optional features that a CPU can use in products with a source of this type."""
    if src == BF16:
        return ("dp4a", "bf16", "amx")
    return (*VNNI_FEATURES, "small_bytes", "amx") if src in BYTES else ()


@dataclass(frozen=True)
class DeviceFacts:
    """What a device says of itself."""

    is_cpu: bool
    vendor: str
    pci_id: int
    ip_version: int  # 0 where the driver does not tell
    extensions: frozenset[str]  # empty where the driver does not tell
    sub_group_sizes: tuple[int, ...]
    compute_units: int
    max_work_group: int
    local_memory: int
    max_allocation: int
    cache_bytes: int
    vector_bytes: int
    fp64: bool

    @property
    def is_intel_gpu(self) -> bool:
        return not self.is_cpu and "intel" in self.vendor.lower()


@dataclass(frozen=True)
class Target:
    """The instructions that kernels may use, and the limits that they must keep."""

    arch: Arch
    compute_units: int = 2
    vector_bytes: int = 32
    cache_bytes: int = 512 * 1024  # of one core's second level, on a CPU
    fp64: bool = True
    sub_group: int = 0  # the size of the sub-group tiles, or 0 where there are none
    dp4a: bool = False  # it multiplies bytes four at a time, which on a CPU is AVX-512's VNNI
    dpas: bool = False
    emulates_dpas: bool = False  # the device in use lacks it, and runs OpenCL C in its place
    max_work_group: int = 256
    local_memory: int = 32 * 1024
    max_allocation: int = 2**32
    more_features: tuple[str, ...] = ()  # of the instruction table, beside dp4a and dpas
    more_emulated: tuple[str, ...] = ()  # features that are emulated, beside dpas
    isa: str = ""  # the CPU's instruction set, if the user named one of `CPU_ISAS`
    in_model: bool = False  # for the cost model: other layers push the weights out of the cache

    @classmethod
    def from_isa(cls, isa: str) -> "Target":
        """A typical CPU that has this whole instruction set."""
        vector_bytes, features, _ = CPU_ISAS[isa]
        others = tuple(sorted(feature for feature in features if feature != "dp4a"))
        dp4a = "dp4a" in features
        return cls(Arch.cpu, vector_bytes=vector_bytes, dp4a=dp4a, more_features=others, isa=isa)

    @classmethod
    def from_arch(cls, arch: Arch) -> "Target":
        """A typical device of that architecture."""
        match arch:
            case Arch.cpu:
                return cls(arch)
            case Arch.unknown:
                return cls(arch, 32)
            case Arch.gen9:
                return cls(arch, 24, sub_group=8)
            case Arch.gen11:
                return cls(arch, 64, fp64=False, sub_group=8)
            case Arch.xe_lp:
                return cls(arch, 96, fp64=False, sub_group=8, dp4a=True)
            case Arch.xe_hp | Arch.xe_hpg:
                return cls(arch, 512, fp64=arch is Arch.xe_hp, sub_group=8, dp4a=True, dpas=True)
            case Arch.xe_hpc:
                return cls(arch, 448, sub_group=16, dp4a=True, dpas=True)
            case Arch.xe2 | Arch.xe3:
                return cls(arch, 96, sub_group=16, dp4a=True, dpas=True)
            case _:
                assert_never(arch)

    @property
    def features(self) -> tuple[str, ...]:
        """Its kernels may use the instructions that need one of these."""
        return ("dp4a",) * self.dp4a + ("dpas",) * self.dpas + self.more_features

    @property
    def emulated(self) -> tuple[str, ...]:
        """The features for which portable OpenCL C stands in."""
        return ("dpas",) * self.emulates_dpas + self.more_emulated

    def special_instruction(
        self, src: DType, weights: DType, small_weights: bool = False
    ) -> "Instruction | None":
        """Its best instruction that takes these operands as they are stored, if it has one."""
        from . import _instructions  # these import the IR, which a warm start does without
        from ._types import SCALARS

        processor: _instructions.Processor = "cpu" if self.arch is Arch.cpu else "gpu"
        operands = SCALARS[src], SCALARS[weights]
        return _instructions.special(processor, self.features, *operands, small_weights)

    def for_operands(self, src: DType, weights: DType) -> "Target":
        """Without bfloat16 pairs and AMX if these types cannot use them, for a cost model."""
        if not (self.more_features or self.dpas):
            return self
        if self.special_instruction(src, weights):
            kept = tuple(feature for feature in self.more_features if feature != "amx_parts")
            return replace(self, more_features=kept)
        in_parts = src == weights == F32 and "amx_parts" in self.more_features
        kept = tuple(feature for feature in self.more_features if feature in _INTEGER_FEATURES)
        return replace(self, more_features=("amx_parts",) * in_parts + kept, dpas=False)

    def instruction(self, src: DType, weights: DType) -> str:
        """What tuning keys call the instruction for these types: "mad", "dp4a" or "dpas"."""
        if self.arch is Arch.cpu and weights == U8:  # keys count all bytes on a VNNI CPU as one
            weights = S8
        special = self.special_instruction(src, weights)
        return special.key if special else "mad"

    @property
    def dialect(self) -> _dialects.Dialect:
        """The spellings that its compiler makes the best code of."""
        if self.arch is Arch.cpu:
            return _dialects.AVX512 if self.vector_bytes >= 64 else _dialects.AVX2
        return _dialects.INTEL_GPU if self.sub_group else _dialects.PORTABLE_GPU

    @property
    def hardware(self) -> str:
        """Its name in tuning keys."""
        if self.arch is Arch.cpu:
            return "cpu:avx512" if self.vector_bytes >= 64 else "cpu:avx2"
        return self.arch.name

    @property
    def path(self) -> str:
        """The name of its code path."""
        if self.arch is Arch.cpu:
            sets = [isa for isa, feature in _NAMING_FEATURES.items() if feature in self.features]
            isa = self.isa or next(iter(sets), "")
            return (f"cpu:{isa}" if isa else self.hardware) + "-emulated" * bool(self.emulated)
        if not self.sub_group:
            return f"{self.hardware}:portable"
        if self.dpas:
            return f"{self.hardware}:dpas{self.sub_group}" + "-emulated" * self.emulates_dpas
        return f"{self.hardware}:dp4a" if self.dp4a else f"{self.hardware}:subgroup{self.sub_group}"

    @property
    def registers(self) -> int:
        """How many registers hoisted values may share with the kernel's own."""
        return 16 if self.arch is Arch.cpu else 128

    @property
    def register_bytes(self) -> int:
        """On a GPU, one work-item's share of a register."""
        return self.vector_bytes if self.arch is Arch.cpu else 4


def arch_of(facts: DeviceFacts) -> Arch:
    """By PCI id, and for a part newer than the list of ids by IP version."""
    if facts.is_cpu:
        return Arch.cpu
    if not facts.is_intel_gpu:  # every vendor numbers its own devices
        return Arch.unknown
    listed = Arch.from_device_id(facts.pci_id)
    return arch_of_ip(facts.ip_version) if listed is Arch.unknown else listed


def target_of(facts: DeviceFacts, forced: Arch | None = None) -> Target:
    """The target for a device, or for running the `forced` architecture's kernels on it."""
    own = Target.from_arch(arch_of(facts))
    if own.sub_group not in facts.sub_group_sizes:
        own = Target(own.arch)
    own = replace(own, dpas=own.dpas and _has_dpas(facts))
    family = Target.from_arch(forced) if forced else own
    return replace(
        family,
        compute_units=facts.compute_units,
        vector_bytes=max(facts.vector_bytes, 32),
        cache_bytes=facts.cache_bytes,
        fp64=facts.fp64,
        emulates_dpas=family.dpas and not (own.dpas and own.sub_group == family.sub_group),
        max_work_group=facts.max_work_group,
        local_memory=facts.local_memory,
        max_allocation=facts.max_allocation,
    )


def _has_dpas(facts: DeviceFacts) -> bool:
    if facts.extensions:
        return DPAS_EXTENSION in facts.extensions
    return not (
        facts.pci_id in IDS_WITHOUT_DPAS or ip_release(facts.ip_version) in IP_RELEASES_WITHOUT_DPAS
    )
