"""Facts of real cards: ids and IP versions from Intel's lists, sizes from its specifications."""

from dnnlpy.codegen._target import DPAS_EXTENSION, DeviceFacts


def card(
    pci_id, ip, engines, *, dpas=False, fp64=False, sizes=(8, 16, 32), vendor="Intel(R) Corporation"
):
    return DeviceFacts(
        is_cpu=False,
        vendor=vendor,
        pci_id=pci_id,
        ip_version=ip[0] << 22 | ip[1] << 14,
        extensions=frozenset(["cl_khr_icd", *[DPAS_EXTENSION] * dpas]),
        sub_group_sizes=sizes,
        compute_units=engines,
        max_work_group=256,
        local_memory=64 * 1024,
        max_allocation=2**31,
        cache_bytes=2**20,
        vector_bytes=4,
        fp64=fp64,
    )


WIDE = {"fp64": True, "sizes": (16, 32)}

# Each with its code path.
CARDS = {
    "HD Graphics 530": (card(0x1912, (9, 0), 24, fp64=True), "gen9:subgroup8"),
    "UHD Graphics 630": (card(0x3E92, (9, 2), 24, fp64=True), "gen9:subgroup8"),
    "Iris Plus": (card(0x8A52, (11, 0), 64), "gen11:subgroup8"),
    "Iris Xe": (card(0x9A49, (12, 0), 96), "xe_lp:dp4a"),
    "UHD Graphics 770": (card(0x4680, (12, 2), 32), "xe_lp:dp4a"),
    "Iris Xe MAX": (card(0x4905, (12, 10), 96), "xe_lp:dp4a"),
    "Xe-HP SDV": (card(0x0201, (12, 50), 480, dpas=True, fp64=True), "xe_hp:dpas8"),
    "Arc A770": (card(0x56A0, (12, 55), 512, dpas=True), "xe_hpg:dpas8"),
    "Flex 140": (card(0x56C1, (12, 56), 128, dpas=True), "xe_hpg:dpas8"),
    "Meteor Lake": (card(0x7D55, (12, 71), 128, fp64=True), "xe_hpg:dp4a"),
    "Arrow Lake S": (card(0x7D67, (12, 70), 64, fp64=True), "xe_hpg:dp4a"),
    "Arrow Lake H": (card(0x7D51, (12, 74), 128, dpas=True, fp64=True), "xe_hpg:dpas8"),
    "Max 1100": (card(0x0BDA, (12, 60), 448, dpas=True, **WIDE), "xe_hpc:dpas16"),
    "Max 1550VG": (card(0x0BD4, (12, 61), 512, **WIDE), "xe_hpc:dp4a"),
    "Arc B580": (card(0xE20B, (20, 1), 160, dpas=True, **WIDE), "xe2:dpas16"),
    "Lunar Lake": (card(0x64A0, (20, 4), 64, dpas=True, **WIDE), "xe2:dpas16"),
    "Arc B390": (card(0xB080, (30, 0), 96, dpas=True, **WIDE), "xe3:dpas16"),
    "Nova Lake P": (card(0xD750, (35, 10), 96, dpas=True, **WIDE), "xe3:dpas16"),
    "Crescent Island": (card(0x674C, (35, 11), 256, dpas=True, **WIDE), "xe3:dpas16"),
    "Broadwell": (card(0x1616, (8, 0), 24, fp64=True), "unknown:portable"),
    "Cannon Lake": (card(0x5A52, (10, 0), 40, fp64=True), "unknown:portable"),
}
IRIS_XE, ARC = CARDS["Iris Xe"][0], CARDS["Arc A770"][0]
