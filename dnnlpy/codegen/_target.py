"""What the generators know of a device."""

from dataclasses import dataclass

from ._arch import Arch


@dataclass(frozen=True)
class DeviceFacts:
    """What a device says of itself."""

    is_cpu: bool
    vendor: str
    pci_id: int
    ip_version: int  # 0 where the driver does not tell
    extensions: frozenset[str]
    sub_group_sizes: tuple[int, ...]
    compute_units: int
    max_work_group: int
    local_memory: int
    max_allocation: int
    cache_bytes: int
    vector_bytes: int
    fp64: bool


@dataclass(frozen=True)
class Target:
    arch: Arch
    compute_units: int = 2
    vector_bytes: int = 32
    cache_bytes: int = 512 * 1024  # of one core's second level, on a CPU
    fp64: bool = True

    @classmethod
    def from_arch(cls, arch: Arch) -> "Target":
        """A typical device of that architecture."""
        return cls(arch)

    @property
    def hardware(self) -> str:
        """Its name in tuning keys."""
        if self.arch is Arch.cpu:
            return "cpu:avx512" if self.vector_bytes >= 64 else "cpu:avx2"
        return self.arch.value

    @property
    def path(self) -> str:
        """The name of its code path."""
        return self.hardware

    @property
    def registers(self) -> int:
        """How many registers hoisted values may share with the kernel's own."""
        return 16

    @property
    def register_bytes(self) -> int:
        return self.vector_bytes


def arch_of(facts: DeviceFacts) -> Arch:
    return Arch.cpu if facts.is_cpu else Arch.unknown


def target_of(facts: DeviceFacts, forced: Arch | None = None) -> Target:
    """The target for a device, or for running the `forced` architecture's kernels on it."""
    return Target(
        forced or arch_of(facts),
        facts.compute_units,
        max(facts.vector_bytes, 32),
        facts.cache_bytes,
        facts.fp64,
    )
