"""Filters of images and volumes, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FilterKind = Literal["gaussian", "sobel", "box", "dense", "maximum", "minimum"]


@dataclass(frozen=True)
class ImageFilter:
    """Filters the first `axes` axes, with reflected borders. A Gaussian's `size` is its sigma."""

    name: str
    kind: FilterKind
    size: int
    shape: tuple[int, ...]
    dtype: str
    axes: int
    count: int = 1
    flops: int = 0  # these are bound by loads, so a share of the FMA peak would say nothing

    def image(self) -> NDArray[Any]:
        rng = np.random.default_rng(0)
        if self.dtype == "float32":
            return rng.random(self.shape, np.float32)
        return rng.integers(0, np.iinfo(self.dtype).max, self.shape, self.dtype, endpoint=True)

    def weights(self) -> NDArray[np.float32]:
        weights = np.random.default_rng(1).random((self.size,) * self.axes, np.float32)
        return np.asarray(weights / weights.sum())


def _filters(
    label: str, shape: tuple[int, ...], dtype: str, axes: int, sizes: list[tuple[FilterKind, int]]
) -> tuple[ImageFilter, ...]:
    return tuple(
        ImageFilter(f"{kind} {size}, {label}", kind, size, shape, dtype, axes)
        for kind, size in sizes
    )


_COMMON: list[tuple[FilterKind, int]] = [
    ("gaussian", 2),
    ("sobel", 3),
    ("box", 5),
    ("maximum", 5),
    ("minimum", 15),
]
_IN_2D: list[tuple[FilterKind, int]] = [
    *_COMMON,
    ("dense", 7),
    ("gaussian", 1),
    ("box", 31),
    ("maximum", 3),
]
IMAGES = (
    *_filters("uint8", (2048, 2048), "uint8", 2, _IN_2D),
    *_filters("RGB", (1080, 1920, 3), "uint8", 2, _IN_2D),
    *_filters("uint16", (2048, 2048), "uint16", 2, _IN_2D),
    *_filters("float32", (1500, 2000), "float32", 2, _IN_2D),
)
VOLUMES = (
    *_filters("uint16", (64, 256, 256), "uint16", 3, _COMMON),
    *_filters("float32", (160, 160, 160), "float32", 3, _COMMON),
    *_filters("uint16", (64, 96, 96), "uint16", 3, [("dense", 7)]),  # SciPy is slow at this
    *_filters("float32", (80, 80, 80), "float32", 3, [("dense", 7)]),
)
