"""Device architectures, and how to tell them from Intel's PCI ids and IP versions.

The ids are those that Intel's compute runtime and the Linux kernel list.
"""

import enum


class Arch(enum.Enum):
    """A family of devices that share kernels. `unknown` takes the portable GPU kernels."""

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

    @classmethod
    def from_device_id(cls, pci_id: int) -> "Arch":
        """The architecture of the Intel GPU with this PCI device id, or `unknown`."""
        return _BY_ID.get(pci_id, cls.unknown)


Arch.__module__ = "dnnlpy"  # pickles name the public place

_IDS = {
    Arch.gen9: (
        # Skylake
        "1902 1906 190a 190b 190e 1912 1913 1915 1916 1917 191a 191b 191d 191e 1921 1923 1926 "
        "1927 192a 192b 192d 1932 193a 193b 193d "
        # Apollo Lake, Gemini Lake
        "0a84 1a84 1a85 5a84 5a85 3184 3185 "
        # Kaby Lake, Amber Lake
        "5902 5906 5908 590a 590b 590e 5912 5913 5915 5916 5917 591a 591b 591c 591d 591e 5921 "
        "5923 5926 5927 593b 87c0 87ca "
        # Coffee Lake, Whiskey Lake
        "3e90 3e91 3e92 3e93 3e94 3e96 3e98 3e99 3e9a 3e9b 3e9c 3ea0 3ea1 3ea2 3ea3 3ea4 3ea5 "
        "3ea6 3ea7 3ea8 3ea9 "
        # Comet Lake
        "9b21 9b41 9ba2 9ba4 9ba5 9ba8 9baa 9bac 9bc2 9bc4 9bc5 9bc6 9bc8 9bca 9bcc 9be6 9bf6"
    ),
    Arch.gen11: (
        # Ice Lake
        "8a50 8a51 8a52 8a53 8a54 8a56 8a57 8a58 8a59 8a5a 8a5b 8a5c 8a5d 8a70 8a71 "
        # Elkhart Lake, Jasper Lake, Lakefield
        "4541 4551 4555 4557 4570 4571 4e51 4e55 4e57 4e61 4e71 9840"
    ),
    Arch.xe_lp: (
        # Tiger Lake, Rocket Lake, DG1
        "9a40 9a49 9a59 9a60 9a68 9a70 9a78 9ac0 9ac9 9ad9 9af8 4c80 4c8a 4c8b 4c8c 4c90 4c9a "
        "4905 4906 4907 4908 4909 "
        # Alder Lake
        "4626 4628 462a 4680 4682 4688 468a 468b 4690 4692 4693 46a0 46a1 46a2 46a3 46a6 46a8 "
        "46aa 46b0 46b1 46b2 46b3 46c0 46c1 46c2 46c3 46d0 46d1 46d2 46d3 46d4 "
        # Raptor Lake
        "a720 a721 a780 a781 a782 a783 a788 a789 a78a a78b a7a0 a7a1 a7a8 a7a9 a7aa a7ab a7ac a7ad"
    ),
    Arch.xe_hp: "0201 0202 0203 0204 0205 0206 0207 0208 0209 020a 020b 020c 020d 020e 020f 0210",
    Arch.xe_hpg: (
        # Arc A-series, Data Center GPU Flex
        "4f80 4f81 4f82 4f83 4f84 4f85 4f86 4f87 4f88 5690 5691 5692 5693 5694 5695 5696 5697 "
        "56a0 56a1 56a2 56a3 56a4 56a5 56a6 56af 56b0 56b1 56b2 56b3 56ba 56bb 56bc 56bd 56be "
        "56bf 56c0 56c1 56c2 "
        # Meteor Lake, Arrow Lake
        "7d40 7d45 7d55 7d60 7dd5 7d41 7d51 7d67 7dd1 b640"
    ),
    # Data Center GPU Max
    Arch.xe_hpc: "0b69 0b6e 0bd0 0bd4 0bd5 0bd6 0bd7 0bd8 0bd9 0bda 0bdb 0be0 0be1 0be5",
    # Lunar Lake, Arc B-series
    Arch.xe2: (
        "6420 64a0 64b0 e202 e209 e20b e20c e20d e210 e211 e212 e215 e216 e220 e221 e222 e223"
    ),
    Arch.xe3: (
        # Panther Lake, Wildcat Lake, Nova Lake S
        "b080 b081 b082 b083 b084 b085 b086 b087 b08f b090 b0a0 b0b0 fd80 fd81 "
        "d740 d741 d742 d743 d744 d745 "
        # Xe3P, which takes the same kernels: Nova Lake P, Crescent Island
        "d74a d74b d750 d751 d752 d753 d754 d755 d756 d757 d75f 674c 674d 674e 674f 6750"
    ),
}
_BY_ID = {int(word, 16): arch for arch, words in _IDS.items() for word in words.split()}

# Their families have a matrix engine, but Meteor Lake, Arrow Lake S and U and Max 1550VG do not.
IDS_WITHOUT_DPAS = frozenset(
    {0x7D40, 0x7D45, 0x7D55, 0x7D60, 0x7DD5, 0x7D41, 0x7D67, 0xB640, 0x0BD4}
)
IP_RELEASES_WITHOUT_DPAS = frozenset({(12, 61), (12, 70), (12, 71)})


def ip_release(ip_version: int) -> tuple[int, int]:
    """The major and minor number of an IP version, which has 10 and 8 bits for them."""
    return ip_version >> 22, ip_version >> 14 & 0xFF


def arch_of_ip(ip_version: int) -> Arch:
    match ip_release(ip_version):
        case 9, _:
            return Arch.gen9
        case 11, _:
            return Arch.gen11
        case 12, 0 | 1 | 2 | 3 | 4 | 10:
            return Arch.xe_lp
        case 12, 50:
            return Arch.xe_hp
        case 12, 55 | 56 | 57 | 70 | 71 | 74:
            return Arch.xe_hpg
        case 12, 60 | 61:
            return Arch.xe_hpc
        case 20, _:
            return Arch.xe2
        case 30 | 35, _:
            return Arch.xe3
    return Arch.unknown
