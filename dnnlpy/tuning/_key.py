"""Keys, which name one convolution on some hardware, and filters, which match many keys."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from .._problems import types
from .._problems.descriptor import Descriptor
from ..codegen._arch import Arch

DECONV = "_ndeconv"  # ends the descriptor of a transposed layer; benchdnn reads it as a name
TYPE_NAMES = types.NAMES | {
    types.S64: "s64",
    types.S16: "s16",
    types.U16: "u16",
    types.BOOL: "bool",
}

_HARDWARE = ("cpu:avx2", "cpu:avx512", *(arch.value for arch in Arch))
_INSTRUCTIONS = ("mad", "dp4a", "dpas")
_RESULT_OF = {"fwd": 2, "bwd_d": 0, "bwd_w": 1}  # the place of the pass's result among the types
_FAMILY = {"s8": "x8", "u8": "x8", "f16": "x16", "bf16": "x16"}
_TYPES = (*TYPE_NAMES.values(), "x8", "x16", "*")
_BATCH = re.compile(r"mb([0-9]{1,19})(\+?)(\(blocked\))?")
_ENTRIES = re.compile(r"(?:_*(?:g|[io]c|[ioksd][dhw]|p[dhw]-?)[0-9]{1,19})+_*")
_BEYOND_BENCHDNN = re.compile(r"[io][cdhw]0(?![0-9])|[0-9]{19}")  # an empty or huge axis
_OTHER_HARDWARE = 1 << 63  # a distance greater than any difference of batches


@dataclass(frozen=True, repr=False)
class ConvKey:
    """A key, or a filter of keys.

    key     ``xe_hpg dpas fwd s8:s8:s32 mb32(blocked) ic64ih56oc64oh56kh3ph1``
    filter  ``xe_hpg dpas fwd x8:x8:* mb32+(blocked) ic64ih56oc64oh56kh3ph1``

    `types` and `desc` are those of the layer's forward pass in every direction. Two spellings of
    one descriptor are equal.
    """

    hardware: str
    instruction: str
    direction: str
    types: tuple[str, ...]  # of source, weights and result
    batch: int
    desc: str = field(compare=False)
    at_least: bool = False  # it stands for larger batches too
    blocked: bool = False  # the kernel tiles across the batch
    canonical_desc: str = field(init=False)

    def __post_init__(self) -> None:
        _require("hardware", self.hardware, _HARDWARE)
        _require("instruction", self.instruction, _INSTRUCTIONS)
        _require("direction", self.direction, _RESULT_OF)
        if len(self.types) != 3:
            raise ValueError(f"types {':'.join(self.types)!r} must be source:weights:result")
        for name in self.types:
            _require("type", name, _TYPES)
        object.__setattr__(self, "canonical_desc", _canonical(self.desc))

    @classmethod
    def parse(cls, text: str) -> ConvKey:
        """Reads a key or a filter as `str` writes it. Raises ValueError with the cause."""
        if not isinstance(text, str):
            raise TypeError(f"a key is parsed from a string, not from {text!r}")
        if len(words := text.split()) != 6:
            raise ValueError(f"key {text!r} must have six fields: {', '.join(cls.csv_keys())}")
        hardware, instruction, direction, names, batch, desc = words
        if not (found := _BATCH.fullmatch(batch)):
            raise ValueError(f"batch {batch!r} must read like mb32, mb32+ or mb32+(blocked)")
        return cls(
            hardware, instruction, direction, tuple(names.split(":")), int(found[1]), desc,
            at_least=bool(found[2]), blocked=bool(found[3]),
        )  # fmt: skip

    def to_filter(self) -> ConvKey:
        """The filter for this batch or a larger one, like types, and any type of result."""
        widened = [_FAMILY.get(name, name) for name in self.types]
        widened[_RESULT_OF[self.direction]] = "*"
        return replace(self, types=tuple(widened), at_least=True)

    def matches(self, key: ConvKey) -> bool:
        """Whether this filter covers `key`. Hardware `cpu` covers every kind of CPU."""
        same_batch = key.batch == self.batch and not key.at_least
        return (
            self.canonical_desc == key.canonical_desc
            and self.hardware in (key.hardware, key.hardware.partition(":")[0])
            and (self.instruction, self.direction) == (key.instruction, key.direction)
            and all(
                mine in ("*", theirs, _FAMILY.get(theirs))
                for mine, theirs in zip(self.types, key.types, strict=True)
            )
            and self.blocked == key.blocked
            and (key.batch >= self.batch if self.at_least else same_batch)
        )

    def distance(self, key: ConvKey) -> float:
        """By how much `key`'s batch exceeds this filter's, or infinity if it does not match.

        A filter for any CPU is more distant than every filter that names the key's hardware.
        """
        if not self.matches(key):
            return math.inf
        return key.batch - self.batch + (self.hardware != key.hardware) * _OTHER_HARDWARE

    @staticmethod
    def csv_keys() -> list[str]:
        """The names of the columns of `csv`."""
        return ["hardware", "instruction", "direction", "types", "batch", "desc"]

    def csv(self) -> str:
        """One row, with no line end. No field needs quoting."""
        return str(self).replace(" ", ",")

    def __str__(self) -> str:
        batch = f"mb{self.batch}{'+' * self.at_least}{'(blocked)' * self.blocked}"
        names = ":".join(self.types)
        return f"{self.hardware} {self.instruction} {self.direction} {names} {batch} {self.desc}"

    def __repr__(self) -> str:
        return f"ConvKey.parse({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return ConvKey.parse, (str(self),)


ConvKey.__module__ = "dnnlpy.tuning"  # pickles name the public place


def _require(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} {value!r} must be one of {', '.join(choices)}")


def _canonical(desc: str) -> str:
    entries = desc.removesuffix(DECONV)
    if not _ENTRIES.fullmatch(entries):
        raise ValueError(
            f"descriptor {desc!r} must read like ic64ih56oc64oh56kh3ph1, with no batch or name"
        )
    if _BEYOND_BENCHDNN.search(entries):
        return desc
    if entries == desc:
        return Descriptor.parse(entries).format(batch=False)
    return Descriptor.parse(entries, "deconv").format(batch=False) + DECONV
