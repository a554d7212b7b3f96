"""The child process that checks the AMX kernels on a machine. `_runtime/amx.py` starts it.

Each kernel costs a build, so the cases are few kernels, each at sizes that reach all its branches:
rows in place and staged, whole and short steps, whole and half tiles, and short and long panels.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn

from .._problems.types import BF16, F32, S8, U8
from .._runtime import amx


class _Case(NamedTuple):
    name: str
    run: Callable[..., Any]  # takes `device`
    tolerance: float = 0  # relative to the largest finite result


def faults(device: str, feature: str) -> Iterator[str]:
    for name, run, tolerance in _CASES[feature](np.random.default_rng(0)):
        found, expected = (np.asarray(run(device=d)).astype(float) for d in (device, "reference"))
        allowed = tolerance * np.abs(expected[np.isfinite(expected)]).max()
        if not np.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True):
            yield f"{name} differs from the reference"


def _halves_and_bytes(random: np.random.Generator) -> Iterator[_Case]:
    def whole(dtype: Any, *shape: int, most: int = 4) -> Any:
        """Small enough for every sum to be exact, and for bytes of the whole range."""
        low, high = (-most, most) if dtype == BF16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return random.integers(low, high, shape, endpoint=True).astype(dtype)

    def image(dtype: Any, channels: int, *extents: int) -> Any:
        return np.moveaxis(whole(dtype, 2, *extents, channels), -1, 1)

    in_bytes: dict[str, Any] = {"quant": dn.Quant(src_zero_point=3, dst_scale=2000), "dtype": S8}
    for src, weights, options in ((BF16, BF16, {}), (U8, S8, in_bytes)):
        for channels, taps, stride in ((64, 3, 1), (64, 1, 1), (48, 1, 1), (80, 3, 2)):
            x, w = image(src, channels, 5, 11), whole(weights, 48, channels, taps, taps)
            window: dict[str, Any] = {"stride": stride, "padding": taps // 2, "algorithm": "direct"}
            yield _Case(f"conv of {src}", functools.partial(dn.conv, x, w, **window, **options))
        for inner in (64, 2112):
            a, b = whole(src, 45, inner), whole(weights, inner, 40)
            packed = functools.partial(_packed_product, a, b, **options)
            yield _Case(f"Matmul of {src}", packed)
    a, b = whole(BF16, 3, 20, 40), whole(BF16, 3, 40, 40)
    yield _Case("brgemm", functools.partial(dn.brgemm, a, b))

    codes = dn.quantize_weights(random.standard_normal((96, 40)), bits=8)
    a = whole(S8, 45, 96).clip(-127).astype(F32)
    a[:, ::32] = 127  # so that rounding to bytes changes nothing
    rounding = functools.partial(dn.matmul, a, codes, algorithm="fast")
    yield _Case("a product with quantised weights", rounding, tolerance=1e-5)

    x, grad = image(BF16, 48, 5, 11), image(BF16, 48, 5, 11)
    gradient = functools.partial(dn.conv_backward_weights, x, grad, (48, 48, 3, 3), padding=1)
    yield _Case("a weight gradient", lambda device: gradient(device=device)[0])

    q, k, v = (random.standard_normal((2, 70, 64)).astype(BF16) for _ in range(3))
    yield _Case("attention", functools.partial(dn.attention, q, k, v), tolerance=0.02)

    shapes = (96, 16, 1, 1), (96, 1, 3, 3), (48, 96, 1, 1), (48, 48, 1, 1)
    layers = [whole(BF16, *shape, most=1) for shape in shapes]
    yield _Case("a model", functools.partial(_mobile_block, image(BF16, 16, 14, 14), layers))


def _parts(random: np.random.Generator) -> Iterator[_Case]:
    """Values of ordinary size, subnormal ones, and some that cannot be split."""
    x = random.standard_normal((1, 12, 12, 256), F32)
    w = random.standard_normal((256, 256), F32)
    unsplit = x.copy()
    unsplit[0, 1, 2, 3:5] = np.inf, 1e35
    model = functools.cache(lambda device: dn.compile(lambda a: a @ w, device=device))
    for values in (x, x * F32.type(2.0**-130), unsplit):
        layer = functools.partial(dn.conv, np.moveaxis(values, -1, 1), w[..., None, None])
        yield _Case("conv of float32", layer, tolerance=2e-6)
        product = functools.partial(lambda a, device: model(device)(a), values)
        yield _Case("a product of float32", product, tolerance=2e-6)


_CASES = {"amx": _halves_and_bytes, "amx_parts": _parts}


def _packed_product(a: Any, b: Any, **options: Any) -> Any:
    return dn.Matmul(a, b, **options)(a)


def _mobile_block(x: Any, layers: list[Any], device: str) -> Any:
    """Its kernels run in one launch, and its stages need the registers in three shapes."""

    def block(y: Any) -> Any:
        for w in layers:
            y = dn.conv(y, w, padding=w.shape[-1] // 2, groups=y.shape[1] // w.shape[1])
        return y

    return dn.compile(block, device=device)(x)


def main(feature: str, device: str) -> None:
    amx.is_on_trial = True
    dtype, wanted = (BF16, "direct") if feature == "amx" else (F32, "direct_bf16x6")
    x, w = np.ones((1, 256, 12, 12), dtype), np.full((256, 256, 1, 1), 2, dtype)
    x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
    if (path := dn.Convolution(x, w, device=device).path) != f"cpu:amx:{wanted}":
        sys.exit(f"a convolution took the path {path}")
    if fault := next(faults(device, feature), None):
        sys.exit(fault)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
