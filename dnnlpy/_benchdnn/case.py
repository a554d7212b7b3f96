"""One parsed problem: a shape and one value of each option."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, cast

from .._problems.descriptor import Descriptor, Kind
from .._problems.types import BY_NAME
from .options import Choice
from .tags import CHANNELS_LAST, PLAIN, AxisOrder, axis_order, batch_order, weights_order
from .values import INTEGERS, PostOpEntry

Shape = tuple[int, ...]


class MatrixSizes(NamedTuple):
    """The brgemm driver's descriptor, ``MxK:KxN``."""

    m: int
    k: int
    n: int
    name: str = ""

    def __str__(self) -> str:
        name = f'_n"{self.name}"' if self.name else ""
        return f"{self.m}x{self.k}:{self.k}x{self.n}{name}"


@lru_cache(maxsize=1 << 16)
def parse_shape(driver: str, text: str) -> Descriptor | MatrixSizes:
    if driver != "brgemm":
        return Descriptor.parse(text, cast(Kind, driver))
    match = re.fullmatch("{0}x{0}:{0}x{0}_?(?:n(.*))?".format("([0-9]{1,18})"), text)
    if not match:
        raise ValueError(f"descriptor {text!r}: it must read MxK:KxN")
    m, k, rows, n = map(int, match.groups()[:4])
    if k != rows:
        raise ValueError(f"descriptor {text!r}: K is {k} in the source and {rows} in the weights")
    return MatrixSizes(m, k, n, (match[5] or "").strip('"'))


@dataclass(frozen=True)
class Case:
    """A problem. `types` and `shapes` follow the forward pass's roles, in every direction.

    A tag of None is dnnlpy's choice. A scale or zero point of None is per channel.
    """

    driver: str
    words: tuple[str, ...]
    shape: Descriptor | MatrixSizes
    direction: str
    algorithm: str
    types: tuple[str, ...]
    bias_type: str | None = None
    src_tag: str | None = None
    weight_tag: str | None = None
    dst_tag: str | None = None
    scales: Mapping[str, float | None] = field(default_factory=dict)
    zero_points: Mapping[str, int | None] = field(default_factory=dict)
    post_ops: tuple[PostOpEntry, ...] = ()
    alpha: float = 1.0
    beta: float = 0.0
    batch_size: int = 1
    batch_kind: str = "addr"
    leading_dimensions: tuple[int, ...] = (0, 0, 0)
    unsupported_value: str = ""

    @classmethod
    def from_choices(
        cls, driver: str, shape: Descriptor | MatrixSizes, choices: Sequence[Choice]
    ) -> Case:
        given: dict[str, Any] = {
            "direction": "FWD_B" if driver in ("conv", "deconv") else "FWD_D",
            "algorithm": "max" if driver == "pool" else "direct",
            "types": ("f32",) * (2 if driver == "pool" else 3),
        }
        if driver == "pool":
            given["src_tag"] = PLAIN
        given |= {c.field: c.value for c in choices if c.word and not c.unsupported}
        if driver != "pool" and given["direction"] in ("FWD_B", "BWD_WB"):
            given["bias_type"] = "f64" if given["types"][1] == "f64" else "f32"
        reason = next((c.unsupported for c in choices if c.unsupported), "")
        words = (f"--{driver}", *(c.word for c in choices if c.word), str(shape))
        return cls(driver, words, shape, unsupported_value=reason, **given)

    def __str__(self) -> str:
        """The problem as the arguments of a shell command."""
        return shlex.join(self.words)

    @property
    def is_forward(self) -> bool:
        return self.direction.startswith("FWD")

    @property
    def unsupported(self) -> str:
        """Why dnnlpy cannot run the problem; empty if it can."""
        if self.unsupported_value:
            return self.unsupported_value
        is_pool = self.driver == "pool"
        quantised = bool(self.scales or self.zero_points)
        inputs = self.types[:-1] if self.is_forward else self.types
        widths = [shape[-1] for shape in self.shapes]
        rules = {
            f"--dir={self.direction} of --{self.driver}": self.direction == "BWD_DW"
            or (is_pool and self.direction.startswith("BWD_W")),
            "attributes on a backward pass": not self.is_forward and (quantised or self.post_ops),
            "scales or zero points on pooling": is_pool and quantised,
            "s32 source or weights": not is_pool and "s32" in inputs,
            "integers in a backward pass": not self.is_forward and set(inputs) & set(INTEGERS),
            "Winograd other than in a forward convolution": self.algorithm == "winograd"
            and not (self.driver == "conv" and self.is_forward),
            "a sum that reads the result as another type": any(
                op.name == "sum" and op.reads_as not in (None, self.types[-1])
                for op in self.post_ops
            ),
            "a leading dimension of a transposed matrix": any(
                ld and list(order) != sorted(order)
                for ld, order in zip(self.leading_dimensions, self.orders, strict=False)
            ),
            "a leading dimension shorter than its row": any(
                0 < ld < width for ld, width in zip(self.leading_dimensions, widths, strict=False)
            ),
        }
        return next((reason for reason, broken in rules.items() if broken), "")

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of source, weights (but for pooling) and result."""
        if isinstance(self.shape, MatrixSizes):
            m, k, n, _ = self.shape
            return (self.batch_size, m, k), (self.batch_size, k, n), (m, n)
        d = self.shape
        src = (d.batch, d.src_channels, *(axis.src for axis in d.axes))
        dst = (d.batch, d.dst_channels, *(axis.dst for axis in d.axes))
        if d.kind == "pool":
            return src, dst
        outer, inner = (dst[1], src[1]) if d.kind == "conv" else (src[1], dst[1])
        return src, (outer, inner // d.groups, *(axis.kernel for axis in d.axes)), dst

    @property
    def orders(self) -> tuple[AxisOrder, ...]:
        """For each of `shapes`, the order of its axes in memory."""
        if self.driver == "brgemm":
            result = weights_order(self.dst_tag, 2)  # its tag may name the batch too
            return batch_order(self.src_tag), batch_order(self.weight_tag), result
        rank = len(self.shapes[0])
        # With the tag `any`, a tensor follows the other one. Channels-last is the fastest.
        src = axis_order(self.src_tag or self.dst_tag or CHANNELS_LAST, rank)
        dst = axis_order(self.dst_tag, rank) if self.dst_tag else src
        if self.driver == "pool":
            return src, dst
        return src, weights_order(self.weight_tag, rank), dst

    @property
    def flops(self) -> int:
        """Two for each multiply-add of the direct method, padding included; 0 for pooling."""
        if self.driver == "pool":
            return 0
        src, weights, dst = self.shapes
        if self.driver == "brgemm":
            return 2 * math.prod(weights) * dst[0]
        strided = dst if self.driver == "conv" else src
        return 2 * math.prod(weights) * strided[0] * math.prod(strided[2:])

    @property
    def bytes(self) -> int:
        """The size of source, weights and result together."""
        pairs = zip(self.shapes, self.types, strict=True)
        return sum(math.prod(shape) * BY_NAME[name].itemsize for shape, name in pairs)

    @property
    def repeats(self) -> int:
        """How often the layer occurs in its network: N where its name ends in ``*N``."""
        match = re.search(r"\*([0-9]{1,9})$", self.shape.name)
        return int(match[1]) if match else 1
