"""The descriptors of the drivers that multiply matrices, and the choice among all descriptors."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, cast

from .._problems.descriptor import DEFAULT_BATCH, Descriptor, DescriptorAxis, Kind

Shape = tuple[int, ...]

_NUMBER = "[0-9]{1,18}"
_SIZES = f"{_NUMBER}(?:x{_NUMBER}){{1,11}}"
_NAME = "_?(?:n(.*))?"


class MatrixSizes(NamedTuple):
    """The brgemm driver's descriptor, ``MxK:KxN``."""

    m: int
    k: int
    n: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.m}x{self.k}:{self.k}x{self.n}{_name_text(self.name)}"


class MatmulSizes(NamedTuple):
    """The matmul driver's descriptor, such as ``2x1xMxK:1x3xKxN``."""

    src: Shape
    weights: Shape
    name: str = ""

    @property
    def dst(self) -> Shape:
        batch = (b if a == 1 else a for a, b in zip(self.src[:-2], self.weights, strict=False))
        return (*batch, self.src[-2], self.weights[-1])

    def __str__(self) -> str:
        sizes = ("x".join(map(str, shape)) for shape in (self.src, self.weights))
        return ":".join(sizes) + _name_text(self.name)


@dataclass(frozen=True)
class InnerProduct(Descriptor):
    """The ip driver's descriptor. It is the convolution whose window is the whole source.

    One that `is_flat` names no spatial axis, and is given an axis of one element.
    """

    is_flat: bool = False

    def format(self, *, batch: bool = True) -> str:
        sizes = [] if self.is_flat else [axis.src for axis in self.axes]
        letters = "dhw"[3 - len(sizes) :][: 1 if len(set(sizes)) == 1 else None]
        spatial = "".join(f"i{letter}{size}" for letter, size in zip(letters, sizes, strict=False))
        first = f"mb{self.batch}" if batch and self.batch != DEFAULT_BATCH else ""
        return f"{first}ic{self.src_channels}{spatial}oc{self.dst_channels}"


AnyDescriptor = Descriptor | MatrixSizes | MatmulSizes


@lru_cache(maxsize=1 << 16)
def parse_shape(driver: str, text: str) -> AnyDescriptor:
    parse = {"brgemm": _matrix_sizes, "matmul": _matmul_sizes, "ip": _inner_product}.get(driver)
    if parse is None:
        return Descriptor.parse(text, cast(Kind, driver))
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"descriptor {text!r}: {error}") from None


def _name_text(name: str) -> str:
    return f'_n"{name}"' if name else ""


def _require_inner(columns: int, rows: int) -> None:
    if columns != rows:
        raise ValueError(f"K is {columns} in the source and {rows} in the weights")


def _matrix_sizes(text: str) -> AnyDescriptor:
    match = re.fullmatch(f"({_NUMBER})x({_NUMBER}):({_NUMBER})x({_NUMBER}){_NAME}", text)
    if not match:
        raise ValueError("it must read MxK:KxN")
    m, k, rows, n = map(int, match.groups()[:4])
    _require_inner(k, rows)
    return MatrixSizes(m, k, n, (match[5] or "").strip('"'))


def _matmul_sizes(text: str) -> AnyDescriptor:
    match = re.fullmatch(f"({_SIZES}):({_SIZES})(?::({_SIZES}))?{_NAME}", text)
    if not match:
        raise ValueError("it must read MxK:KxN or MxK:KxN:MxN, after up to 10 batch sizes in each")
    src, weights, *dst = (tuple(map(int, part.split("x"))) for part in match.groups()[:3] if part)
    sizes = MatmulSizes(src, weights, (match[4] or "").strip('"'))
    _require_inner(src[-1], weights[-2])
    if any(a != b and 1 not in (a, b) for a, b in zip(src[:-2], weights[:-2], strict=False)):
        raise ValueError("the batch sizes of the source and the weights must broadcast")
    if dst and len(dst[0]) == len(src) and dst[0] != sizes.dst:
        raise ValueError(f"the result's sizes must be {'x'.join(map(str, sizes.dst))}")
    return sizes


def _inner_product(text: str) -> AnyDescriptor:
    body, _, name = text.partition("n")
    entry = f"(mb|ic|oc|id|ih|iw)({_NUMBER})"
    if not re.fullmatch(f"(?:_|{entry})*+", body):
        raise ValueError("it takes the entries mb, ic, id, ih, iw and oc, each with a whole number")
    entries = {key: int(value) for key, value in re.findall(entry, body)}
    for key in ("ic", "oc"):
        if not entries.get(key):
            raise ValueError(f"{key} is missing or 0")
    given = "".join(letter for letter in "dhw" if entries.get(f"i{letter}"))
    if given in ("dh", "dw"):
        raise ValueError("a 3D problem gives ih and iw both, or neither")
    sizes = [entries[f"i{letter}"] for letter in given] * {"d": 3, "h": 2}.get(given, 1)
    axes = tuple(DescriptorAxis(src=size, dst=1, kernel=size) for size in sizes or [1])
    batch = entries.get("mb", DEFAULT_BATCH)
    return InnerProduct(
        entries["ic"], entries["oc"], axes, batch, name=name.strip('"'), is_flat=not sizes
    )
