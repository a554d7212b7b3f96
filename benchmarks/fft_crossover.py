"""Times `ndimage.convolve` and `scipy.signal.fftconvolve` on kernels of growing size."""

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.signal import fftconvolve

from dnnlpy import ndimage

KERNEL_SIDES = {
    (1_000_000,): (101, 301, 601, 1001, 2001),
    (1024, 1024): (11, 17, 21, 25, 31, 41),
    (128, 128, 128): (5, 7, 9, 11, 13),
}


def _milliseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=3)) * 1e3


def main() -> None:
    rng = np.random.default_rng(0)
    print("| Array | Kernel's side | Ours, ms | FFT, ms |\n|---|--:|--:|--:|")
    for shape, sides in KERNEL_SIDES.items():
        x = rng.random(shape, np.float32)
        for side in sides:
            weights = rng.random((side,) * x.ndim, np.float32)
            ours = partial(ndimage.convolve, x, weights, mode="constant")
            theirs = partial(fftconvolve, x, weights, mode="same")
            np.testing.assert_allclose(ours(), theirs(), rtol=1e-3)
            print(f"| {shape} | {side} | {_milliseconds(ours):.1f} | {_milliseconds(theirs):.1f} |")


if __name__ == "__main__":
    main()
