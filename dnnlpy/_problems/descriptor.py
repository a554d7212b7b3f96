"""benchdnn's short text for the shape of a convolution or pooling: ``ic64ih56oc64oh56kh3ph1``."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["conv", "deconv", "pool"]

DEFAULT_BATCH = 2
_KEY = "g|mb|[io]c|[ioksdp][dhw]"
_ENTRY = re.compile(rf"({_KEY})(-?[0-9]+)")
_ENTRIES = re.compile(rf"(?:_|(?:(?:{_KEY})|p[dhw]-)[0-9]{{1,18}}(?![0-9]))*+")
_NEUTRAL = {"i": 0, "o": 0, "k": 0, "s": 1, "p": 0, "d": 0}


class DescriptorAxis(NamedTuple):
    """One spatial axis. `padding` comes before the data. Dilation 1 is dense, and is written 0."""

    src: int
    dst: int
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Descriptor:
    """A problem's shape. Channels count all groups together; `axes` end with the width."""

    src_channels: int
    dst_channels: int
    axes: tuple[DescriptorAxis, ...]
    batch: int = DEFAULT_BATCH
    groups: int = 1
    kind: Kind = "conv"
    name: str = field(default="", compare=False)

    @classmethod
    def parse(cls, text: str, kind: Kind = "conv") -> Descriptor:
        """Read a descriptor, deducing what it leaves out. Raises ValueError with the cause."""
        try:
            return _parse(text, kind)
        except ValueError as error:
            raise ValueError(f"descriptor {text!r}: {error}") from None

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """(before, after) for each axis; the output's size settles the latter."""
        return tuple((a.padding, _total_padding(a, self.kind) - a.padding) for a in self.axes)

    def format(self, *, batch: bool = True) -> str:
        """The canonical short form, without the name. `parse` reads it back."""
        letters = "dhw"[-len(self.axes) :]
        if len(set(self.axes)) == 1:
            letters = letters[0]

        def spatial(key: str, values: list[int]) -> str:
            return "".join(f"{key}{x}{value}" for x, value in zip(letters, values, strict=False))

        src, dst, kernel, stride, padding, dilation = map(list, zip(*self.axes, strict=True))
        parts = [
            f"g{self.groups}" if self.groups != 1 else "",
            f"mb{self.batch}" if batch and self.batch != DEFAULT_BATCH else "",
            f"ic{self.src_channels}",
            spatial("i", src),
            f"oc{self.dst_channels}" if self.kind != "pool" else "",
            spatial("o", dst),
            spatial("k", kernel),
            spatial("s", stride) if max(stride) > 1 else "",
            spatial("p", padding),
            spatial("d", [d - 1 for d in dilation]) if max(dilation) > 1 else "",
        ]
        return "".join(parts)

    def __str__(self) -> str:
        return self.format() + (f'n"{self.name}"' if self.name else "")


def _parse(text: str, kind: Kind) -> Descriptor:
    body, _, name = text.partition("n")
    entries = _entries(body)
    if kind == "pool":
        if entries.keys() & {"g", "oc"}:
            raise ValueError("pooling has no g and no oc")
        entries["oc"] = entries.get("ic", 0)
    entries.setdefault("g", 1)
    _require(entries, "g", "ic", "oc")
    for key in ("ic", "oc"):
        if entries[key] % entries["g"]:
            raise ValueError(f"{key}{entries[key]} is not a multiple of g{entries['g']}")

    # An axis exists if an entry names it. In pooling, a dilation alone does not count.
    defining = "ioksp" if kind == "pool" else "iokspd"
    named = {key[1] for key, n in entries.items() if key[0] in defining and n != _NEUTRAL[key[0]]}
    given = "".join(letter for letter in "dhw" if letter in named)
    if not given:
        raise ValueError("it needs a spatial size and a kernel, such as ih and kh")
    if given in ("dh", "dw"):
        raise ValueError("a 3D problem gives the h and w entries both, or neither")
    axes = tuple(_axis(entries, letter, kind) for letter in given)
    axes *= {"d": 3, "h": 2}.get(given, 1)
    batch = entries.get("mb", DEFAULT_BATCH)
    return Descriptor(
        entries["ic"], entries["oc"], axes, batch, entries["g"], kind, name.strip('"')
    )


def _entries(body: str) -> dict[str, int]:
    if rest := _ENTRIES.sub("", body, count=1):
        if key := re.match(_KEY, rest):
            raise ValueError(f"{key[0]} needs a whole number of at most 18 digits, at {rest!r}")
        raise ValueError(f"{rest!r} does not start with an entry's name, such as ic, ih or kh")
    return {key: int(value) for key, value in _ENTRY.findall(body)}


def _require(entries: dict[str, int], *keys: str) -> None:
    for key in keys:
        if not entries.get(key):
            raise ValueError(f"{key} is missing or 0")


def _axis(entries: dict[str, int], letter: str, kind: Kind) -> DescriptorAxis:
    entries = {"s" + letter: 1, **entries}
    _require(entries, "i" + letter, "k" + letter, "s" + letter)
    src, dst, kernel, stride, padding, gaps = (entries.get(key + letter, 0) for key in "iokspd")
    axis = DescriptorAxis(src, dst, kernel, stride, padding, gaps + 1)
    if dst:
        if "p" + letter in entries:
            return axis
        return axis._replace(padding=_divide_as_c(_total_padding(axis, kind), 2))
    if kind == "deconv":
        dst = (src - 1) * stride + _extent(axis) - 2 * padding
    else:
        dst = _divide_as_c(src + 2 * padding - _extent(axis), stride) + 1
    if dst < 1:
        raise ValueError(f"the other entries give o{letter}{dst}, an empty output")
    return axis._replace(dst=dst)


def _extent(axis: DescriptorAxis) -> int:
    return (axis.kernel - 1) * axis.dilation + 1


def _total_padding(axis: DescriptorAxis, kind: Kind) -> int:
    strided, dense = (axis.src, axis.dst) if kind == "deconv" else (axis.dst, axis.src)
    return (strided - 1) * axis.stride + _extent(axis) - dense


def _divide_as_c(value: int, divisor: int) -> int:
    return value // divisor if value >= 0 else -(-value // divisor)
