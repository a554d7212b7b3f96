"""One parsed problem: a shape and one value of each option."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._problems.tensor import tensor_of
from .._problems.types import BY_NAME
from .options import Choice
from .shapes import AnyDescriptor, MatmulSizes, MatrixSizes, Shape
from .tags import CHANNELS_LAST, PLAIN, AxisOrder, axis_order, batch_order, weights_order
from .values import INTEGERS, LAST_AXIS, AxisMask, PostOpEntry


@dataclass(frozen=True)
class Case:
    """A problem. `types` and `shapes` follow the forward pass's roles, in every direction.

    A tag of None is dnnlpy's choice. A scale or zero point of None is per channel.
    """

    driver: str
    words: tuple[str, ...]
    shape: AnyDescriptor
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
    strides: tuple[Shape, ...] = ((), (), ())  # if empty, the strides follow from the tag
    bias_mask: int = 2
    unsupported_value: str = ""

    @classmethod
    def from_choices(cls, driver: str, shape: AnyDescriptor, choices: Sequence[Choice]) -> Case:
        given: dict[str, Any] = {
            "direction": "FWD_B" if driver in ("conv", "deconv", "ip") else "FWD_D",
            "algorithm": "max" if driver == "pool" else "direct",
            "types": ("f32",) * (2 if driver == "pool" else 3),
        }
        if driver == "pool":
            given["src_tag"] = PLAIN
        given |= {c.field: c.value for c in choices if c.word and not c.unsupported}
        if driver != "pool" and given["direction"] in ("FWD_B", "BWD_WB"):
            given["bias_type"] = "f64" if given["types"][1] == "f64" else "f32"
        reason = next((c.unsupported for c in choices if c.unsupported), "")
        if isinstance(shape, MatmulSizes):
            reason = reason or _resolve_masks(given, len(shape.src))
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
        if isinstance(self.shape, MatmulSizes) and len(self.shape.src) != len(self.shape.weights):
            return "source and weights of different ranks"
        is_pool = self.driver == "pool"
        strided = [pair for pair in zip(self.shapes, self.strides, strict=False) if pair[1]]
        if any(len(shape) != len(strides) for shape, strides in strided):
            return "strides of another rank than their array"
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
            "strides under which elements overlap": any(
                tensor_of(*pair, BY_NAME["u8"]).overlaps_itself() for pair in strided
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
        if isinstance(self.shape, MatmulSizes):
            return self.shape.src, self.shape.weights, self.shape.dst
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
        if self.driver == "matmul":
            return tuple(axis_order(t, rank) for t in (self.src_tag, self.weight_tag, self.dst_tag))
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
        if self.driver == "matmul":
            return 2 * math.prod(dst) * src[-1]
        strided = src if self.driver == "deconv" else dst
        return 2 * math.prod(weights) * strided[0] * math.prod(strided[2:])

    @property
    def bytes(self) -> int:
        """The size of source, weights and result together."""
        pairs = zip(self.shapes, self.types, strict=True)
        return sum(math.prod(shape) * BY_NAME[name].itemsize for shape, name in pairs)

    @property
    def gap_bytes(self) -> int:
        """An upper bound on the memory that the gaps in strided arrays add."""
        arrays = zip(self.shapes, self.strides, self.types, strict=False)
        return sum(
            tensor_of(shape, steps, BY_NAME[name]).span[1] for shape, steps, name in arrays if steps
        )

    @property
    def repeats(self) -> int:
        """How often the layer occurs in its network: N where its name ends in ``*N``."""
        match = re.search(r"\*([0-9]{1,9})$", self.shape.name)
        return int(match[1]) if match else 1


def _resolve_masks(given: dict[str, Any], rank: int) -> str:
    """Turns a matmul's masks into None, for a value per channel. Gives the reason if it cannot."""
    for kind in ("scales", "zero_points"):
        entries = given[kind] = dict(given.get(kind, {}))
        for name, value in entries.items():
            if isinstance(value, AxisMask):
                if value.bits not in (LAST_AXIS, 1 << (rank - 1)):
                    return (
                        f"a {name.replace('_', ' ')} that varies along another axis than the last"
                    )
                entries[name] = None
    return ""
