"""The child process that checks the AMX kernels on a machine. `_runtime/amx.py` starts it."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import dnnlpy as dn

from .._problems.types import BF16, S8, U8
from .._runtime import amx


def faults(device: str) -> Iterator[str]:
    """The sizes reach evenly spaced rows and others, and whole and short runs."""
    random = np.random.default_rng(0)

    def whole_numbers(dtype: Any, *shape: int) -> Any:
        """Small enough for every sum to be exact, and for bytes of the whole range."""
        low, high = (-4, 4) if dtype == BF16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return random.integers(low, high, shape, endpoint=True).astype(dtype)

    for src, weights in ((BF16, BF16), (U8, S8)):
        layers: list[tuple[Any, Any, Any]] = [
            (dn.conv, whole_numbers(src, 1, 40, 5, 42), whole_numbers(weights, 48, 40, 3, 3)),
            (dn.matmul, whole_numbers(src, 70, 200), whole_numbers(weights, 200, 64)),
        ]
        for function, x, w in layers:
            options = {"algorithm": "direct"} if function is dn.conv else {}
            expected = function(x, w, device="reference", **options)
            if not np.array_equal(function(x, w, device=device, **options), expected):
                yield f"{function.__name__} of {src} differs from the reference"
    q, k, v = (random.standard_normal((2, 70, 48)).astype(BF16) for _ in range(3))
    found, expected = (dn.attention(q, k, v, device=each) for each in (device, "reference"))
    if not np.allclose(found.astype(float), expected.astype(float), rtol=0, atol=0.02):
        yield "attention differs from the reference"


def main(device: str) -> None:
    amx.is_on_trial = True
    square = np.ones((64, 64), BF16)
    if (path := dn.Matmul(square, square, device=device).path) != "cpu:amx:brgemm":
        sys.exit(f"a product took the path {path}")
    if fault := next(faults(device), None):
        sys.exit(fault)
    print("passed")


if __name__ == "__main__":
    main(sys.argv[1])
