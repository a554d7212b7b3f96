"""The ranges, densities and tolerances of the test data, by type."""

from __future__ import annotations

from dataclasses import dataclass

from .._benchdnn.values import pool_types

Range = tuple[int, int]

_DIGITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8, "s32": 31, "s8": 7, "u8": 8}


def _ranges(**limits: int) -> dict[str, Range]:
    return {name: (0 if name == "u8" else -limit, limit) for name, limit in limits.items()}


SOURCE = _ranges(f64=64, f32=64, bf16=4, f16=4, s8=4, u8=8)
WEIGHTS = _ranges(f64=128, f32=128, bf16=8, f16=2, s8=4, u8=8)
BIAS = _ranges(f64=8, f32=8, bf16=8, f16=8, s8=8, u8=8, s32=8)
RESULT = _ranges(f64=8, f32=8, bf16=8, f16=4, s8=4, u8=8, s32=128)
_POOL_FILL = _ranges(f64=2048, f32=2048, bf16=32, f16=32, u8=255, s32=2048) | {"s8": (-128, 127)}
# Weights that are all -1, 0 or 1 get the direct sum, which would leave Winograd untested.
_LEAST_WEIGHT_RANGE = 2
_POOL_TOLERANCE = {"f64": 1e-15, "f32": 5e-7, "bf16": 5e-2, "f16": 2e-2}


def narrowed(limits: Range, halvings: int, least: int = 1) -> Range:
    """A range halved so many times, but never to less than ±`least`."""
    low, high = limits
    return (-max(-low >> halvings, least) if low else 0, max(high >> halvings, least))


def product_fill(
    src_type: str, weight_type: str, dst_type: str, n_acc: int, halvings: int = 0
) -> tuple[Range, Range, float]:
    """The source's range, the weights' range and the source's density for a sum of products."""
    for role, name, known in (
        ("src_type", src_type, SOURCE),
        ("weight_type", weight_type, WEIGHTS),
        ("dst_type", dst_type, _DIGITS),
    ):
        if name not in known:
            raise ValueError(f"{role} is {name!r}; it must be one of {', '.join(known)}")
    if n_acc < 1:
        raise ValueError(f"n_acc is {n_acc}; it must be at least 1")
    src = narrowed(SOURCE[src_type], halvings)
    weights = narrowed(WEIGHTS[weight_type], halvings, _LEAST_WEIGHT_RANGE)
    while not (safe := (1 << _DIGITS[dst_type]) // (src[1] * weights[1])):
        src = narrowed(src, 1)
        weights = narrowed(weights, 1, _LEAST_WEIGHT_RANGE)
    return src, weights, 1 / -(-n_acc // safe)


def density(src_type: str, weight_type: str, dst_type: str, n_acc: int) -> float:
    """The share of non-zero source elements at which a sum of `n_acc` products stays exact.

    It is ``1 / ceil(n_acc / safe)``, where `safe` products of the largest source and weight
    fit in the digits of `dst_type`. Where not even one fits, the ranges are halved until it does.
    Types are named ``f32, f16, bf16, s32, s8, u8``.
    """
    return product_fill(src_type, weight_type, dst_type, n_acc)[2]


@dataclass(frozen=True)
class PoolConfig:
    """The source and result types of a pooling, with their fill and tolerance."""

    src_type: str
    dst_type: str

    @classmethod
    def parse(cls, name: str) -> PoolConfig:
        """Read one of the 16 configurations, such as ``f32`` or ``S8U8``."""
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}; it must be a string")
        return cls(*pool_types(name))

    @property
    def fill(self) -> Range:
        """The least and the greatest source value."""
        return _POOL_FILL[self.src_type]

    @property
    def tolerance(self) -> float:
        """The relative error allowed in an average whose division is inexact."""
        return _POOL_TOLERANCE.get(self.dst_type, 0.0)

    def __str__(self) -> str:
        return self.src_type if self.src_type == self.dst_type else self.src_type + self.dst_type
