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
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    @property
    def is_float(self) -> bool:
        return "f" in self.value

    @property
    def is_integer(self) -> bool:
        return self.value[0] in "su"

    @property
    def size(self) -> int:
        """In bytes. A vector of booleans takes a 32-bit lane for each."""
        return 4 if self is Scalar.BOOL else int(self.value.lstrip("subf")) // 8

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer or boolean type."""
        if self is Scalar.BOOL:
            return 0, 1
        count = 1 << 8 * self.size
        return (0, count - 1) if self.value[0] == "u" else (-count // 2, count // 2 - 1)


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
