"""Device architectures."""

import enum


class Arch(enum.Enum):
    cpu = "cpu"
    gen9 = "gen9"
    gen11 = "gen11"
    xe_lp = "xe_lp"
    xe_hp = "xe_hp"
    xe_hpg = "xe_hpg"
    xe_hpc = "xe_hpc"
    xe2 = "xe2"
    xe3 = "xe3"
    unknown = "unknown"
