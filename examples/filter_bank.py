"""Find the direction of stripes with a bank of Gabor filters. Needs no network and no files."""

import timeit

import numpy as np
from numpy.typing import NDArray

import dnnlpy as dn

ANGLES = np.arange(8) * 22.5
STRIPES = np.array([[0, 45, 90, 135], [22.5, 67.5, 112.5, 157.5]])
TILE, WAVELENGTH, RADIUS = 256, 6, 5


def wave(degrees: float, size: int) -> NDArray[np.float64]:
    """A square of stripes that run at this angle, anticlockwise from the horizontal."""
    y, x = np.indices((size, size)) - size // 2
    across = y * np.cos(np.radians(degrees)) + x * np.sin(np.radians(degrees))
    return np.asarray(np.cos(2 * np.pi * across / WAVELENGTH))


def main() -> None:
    image = np.block([[wave(angle, TILE) for angle in row] for row in STRIPES])
    image += np.random.default_rng(0).normal(0, 1, image.shape)
    window = np.exp(-0.5 * np.linspace(-2, 2, 2 * RADIUS + 1) ** 2)
    bank = np.stack([wave(angle, len(window)) * np.outer(window, window) for angle in ANGLES])

    x = dn.asarray(image[None, None].astype(np.float32))
    filters = dn.Convolution(
        x, bank[:, None], padding="same", post_ops=[dn.post.abs()], layout="channels_last"
    )
    responses = filters(x)
    average = dn.Pooling(responses, "avg", TILE)

    def strengths() -> NDArray[np.float32]:
        return np.asarray(average(filters(x, out=responses)))

    print("Device:", x.device.name if isinstance(x, dn.Array) else "none (the NumPy reference)")
    print(f"{len(bank)} filters on {STRIPES.size} noisy tiles of {TILE} x {TILE} pixels")
    found = ANGLES[strengths()[0].argmax(axis=0)]
    for drawn, strongest in zip(STRIPES.flat, found.flat, strict=True):
        print(f"  stripes at {drawn:5.1f} degrees: strongest filter at {strongest:5.1f}")
    print(f"Time per image: {min(timeit.repeat(strengths, number=1)) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
