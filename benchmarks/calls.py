"""Single calls on awkward shapes, as plain data: two fixed tables, and a seeded sweep."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

# A swept problem is large enough to time, and small enough to time often.
_LEAST_ELEMENTS = 2**17
_MOST_ELEMENTS = 2**22
_MOST_TERMS = 2**27
SWEEP_SEED = 4711  # for reporting only. Tune on other seeds, so that it stays a fair sample


@dataclass(frozen=True)
class FunctionCall:
    """One of dnnlpy's functions on float32 arrays, with its keywords. "gram" is `x.T @ x`.

    If it is `compiled`, dnnlpy runs PyTorch's form of it, through `torch.compile`.
    """

    function: str
    shapes: tuple[Shape, ...]
    options: tuple[tuple[str, Any], ...]
    compiled: bool = False
    count: int = 1
    flops: int = 0  # these are bound by memory, so a share of the FMA peak would say nothing

    @property
    def name(self) -> str:
        sizes = ":".join("x".join(map(str, shape)) for shape in self.shapes)
        options = (f"{key}={value}".replace(" ", "") for key, value in self.options)
        return " ".join([self.function, sizes, *options])

    def arrays(self) -> list[NDArray[np.float32]]:
        rng = np.random.default_rng(0)
        arrays = [rng.random(shape, np.float32) - np.float32(0.25) for shape in self.shapes]
        return [arrays[0].T, arrays[0]] if self.function == "gram" else arrays


def call(function: str, *shapes: Shape, compiled: bool = False, **options: Any) -> FunctionCall:
    return FunctionCall(function, shapes, tuple(options.items()), compiled)


THIN = (
    call("matmul", (4096, 4096), (4096,)),
    call("matmul", (4096,), (4096, 4096)),
    call("matmul", (10_000_000,), (10_000_000,)),
    call("matmul", (200_000, 3, 3), (200_000, 3, 3)),
    call("matmul", (3, 3), (200_000, 3, 3)),
    call("matmul", (1_000_000, 3), (3, 3)),
    call("matmul", (4096, 1, 64), (4096, 64, 64)),
    call("gram", (500_000, 8)),
    call("gram", (100_000, 64)),
    call("avg_pool", (1, 1, 2048, 2048), kernel=8),
    call("avg_pool", (1, 1, 2048, 2048), kernel=8, compiled=True, stride=8),
    call("avg_pool", (1, 3, 1024, 1024), kernel=1024),
    call("reduce", (32, 64, 56, 56), kind="mean", axis=(2, 3), compiled=True),
    call("adaptive_avg_pool", (8, 64, 56, 56), size=(5, 5), compiled=True),
    call("resize", (1, 3, 1080, 1920), size=(224, 224), mode="area", compiled=True),
    call("conv_transpose", (4, 514, 200), (514, 1, 512), stride=128),
    call("conv", (1, 128, 56, 56), (128, 1, 13, 13), padding=6, groups=128),
    call("conv_transpose", (1, 128, 8192), (128, 1, 12), stride=2, groups=128),
)


@dataclass(frozen=True)
class ObjectCall:
    """A repeated call of one of dnnlpy's objects on a tiny array of one `kind`."""

    layer: str
    shapes: tuple[Shape, ...]  # of the source, the weights and the bias
    kind: str
    has_out: bool
    count: int = 1
    flops: int = 0

    @property
    def name(self) -> str:
        return f"{self.layer} {'x'.join(map(str, self.shapes[0]))} {self.kind}" + (
            " out=" * self.has_out
        )

    def arrays(self) -> list[NDArray[np.float32]]:
        return call(self.layer, *self.shapes).arrays()


POOLING_WINDOW = 2
_TINY_LAYERS = {
    "Convolution": ((1, 8, 4, 4), (8, 8, 3, 3), (8,)),
    "Pooling": ((1, 8, 4, 4),),
    "Matmul": ((4, 8), (8, 8), (8,)),
    "Brgemm": ((2, 4, 8), (2, 8, 8), (8,)),
}
TINY = tuple(
    ObjectCall(layer, shapes, kind, has_out)
    for layer, shapes in _TINY_LAYERS.items()
    for kind in ("numpy", "usm", "tensor")
    for has_out in (False, True)
)


def sweep(seed: int = SWEEP_SEED, each: int = 10) -> tuple[FunctionCall, ...]:
    """`each` problems of every kind. Half of all their extents are below 8."""
    rng = random.Random(seed)
    kinds = (_product, _convolution, _transposed, _pooling, _reduction, _rows, _resize, _attention)
    return tuple(dict.fromkeys(_drawn(kind, rng) for kind in kinds for _ in range(each)))


# A call, its result's elements, and the terms that are summed into each.
_Draw = tuple[FunctionCall, int, int]


def _drawn(kind: Callable[[random.Random], _Draw], rng: random.Random) -> FunctionCall:
    while True:
        work, results, terms = kind(rng)
        largest = max(results, *map(math.prod, work.shapes))
        fits = _LEAST_ELEMENTS <= largest <= _MOST_ELEMENTS
        if fits and 0 < results * terms <= _MOST_TERMS:
            return work


def _extents(rng: random.Random, count: int, most: int = 2**20) -> Iterator[int]:
    for _ in range(count):
        is_thin = rng.random() < 0.5
        yield rng.choice((1, 1, 2, 3, 3, 5, 7)) if is_thin else int(8 * (most / 8) ** rng.random())


def _product(rng: random.Random) -> _Draw:
    batch, m, k, n = _extents(rng, 4)
    b = (k, n) if rng.random() < 0.5 else (batch, k, n)
    return call("matmul", (batch, m, k), b), batch * m * n, k


def _layer(rng: random.Random) -> tuple[Shape, int, int, int, int]:
    """A source's shape, the result's channels, the groups, the kernel and the stride."""
    batch, channels, results = _extents(rng, 3, 512)
    kernel = rng.choice((1, 2, 3, 3, 5, 7, 11, 16))
    spatial = (extent + kernel for extent in _extents(rng, rng.choice((1, 2, 2, 3))))
    groups = channels if rng.random() < 0.3 else 1
    stride = min(rng.choice((1, 1, 2, 3, kernel)), kernel)
    return (batch, channels, *spatial), results if groups == 1 else groups, groups, kernel, stride


def _convolution(rng: random.Random) -> _Draw:
    x, channels, groups, kernel, stride = _layer(rng)
    w = (channels, x[1] // groups, *(kernel for _ in x[2:]))
    work = call("conv", x, w, stride=stride, padding=kernel // 2, groups=groups)
    return work, x[0] * channels * math.prod(n // stride + 1 for n in x[2:]), math.prod(w[1:])


def _transposed(rng: random.Random) -> _Draw:
    x, channels, groups, kernel, stride = _layer(rng)
    w = (x[1], channels // groups, *(kernel for _ in x[2:]))
    work = call("conv_transpose", x, w, stride=stride, groups=groups)
    results = x[0] * channels * math.prod(n * stride + kernel for n in x[2:])
    return work, results, x[1] // groups * (kernel // stride) ** len(x[2:])


def _pooling(rng: random.Random) -> _Draw:
    x, _, _, kernel, stride = _layer(rng)
    kernel = max(kernel, 2)
    work = call(rng.choice(("avg_pool", "max_pool")), x, kernel=kernel, stride=stride)
    return work, math.prod(x) // stride ** len(x[2:]), kernel ** len(x[2:])


def _reduction(rng: random.Random) -> _Draw:
    x = tuple(_extents(rng, 3))
    axis = rng.choice(((0,), (1,), (2,), (0, 2), (1, 2)))
    return call("reduce", x, kind=rng.choice(("sum", "mean", "max")), axis=axis), 1, 1


def _rows(rng: random.Random) -> _Draw:
    x = tuple(extent + 1 for extent in _extents(rng, 3))
    works = (
        call("softmax", x, axis=rng.randrange(3)),
        call("layer_norm", x),
        call("group_norm", x, groups=rng.choice((1, x[1]))),
        call("add", x, tuple(rng.choice((1, extent)) for extent in x)),
        call("concat", x, x, axis=rng.randrange(3)),
    )
    return rng.choice(works), 1, 1


def _resize(rng: random.Random) -> _Draw:
    x = tuple(_extents(rng, 4, 4096))
    size = tuple(_extents(rng, 2, 4096))
    work = call("resize", x, size=size, mode=rng.choice(("nearest", "linear", "cubic", "area")))
    return work, math.prod(x[:2] + size), 1


def _attention(rng: random.Random) -> _Draw:
    heads, queries, keys = _extents(rng, 3, 2**14)
    (depth,) = _extents(rng, 1, 256)
    q = (1, heads, queries, depth)
    kv = (1, heads, keys, depth)
    return call("attention", q, kv, kv), math.prod(q[:-1]), keys * max(depth, 16)
