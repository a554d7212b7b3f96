"""The IR's types."""

import enum
from typing import NamedTuple


class Scalar(enum.Enum):
    """F16 and BF16 are for storage: they can be loaded, stored, selected and cast, no more."""

    BOOL = "bool"
    S8 = "s8"
    U8 = "u8"
    S16 = "s16"
    U16 = "u16"
    S32 = "s32"
    U32 = "u32"
    S64 = "s64"
    U64 = "u64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    def __init__(self, name: str) -> None:
        self.is_float = "f" in name
        self.is_integer = name[0] in "su"
        # In bytes. A vector of booleans takes a 32-bit lane for each.
        self.size = 4 if name == "bool" else int(name.lstrip("subf")) // 8
        count = 2 if name == "bool" else 1 << 8 * self.size
        # The lowest and highest value of an integer or boolean type.
        self.limits = (-count // 2, count // 2 - 1) if name[0] == "s" else (0, count - 1)

    __hash__ = object.__hash__  # Enum's own is slow, and every node's type is hashed


class Type(NamedTuple):
    scalar: Scalar
    lanes: int = 1  # 1, 2, 4, 8 or 16

    @property
    def size(self) -> int:
        return self.scalar.size * self.lanes

    def __str__(self) -> str:
        return self.scalar.value + (f"x{self.lanes}" if self.lanes > 1 else "")


BOOL = Type(Scalar.BOOL)
INDEX = Type(Scalar.S64)
MASK_WORD = Type(Scalar.U16)
