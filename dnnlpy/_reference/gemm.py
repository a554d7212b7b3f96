"""Matrix products, batched or summed."""

from collections.abc import Mapping

import numpy as np

from .._problems.problem import Gemm
from .epilogue import store
from .rounding import Array, widen, wrap
from .windows import Block, blocks, shape_of

# Bounds the float64 copies of both operands, however long their rows are.
_PANEL = 1024


def multiply(problem: Gemm, arrays: Mapping[str, Array]) -> None:
    m, n, k = (min(size, _PANEL) for size in (problem.m, problem.n, problem.k))
    for batch in blocks(problem.batch, max(m * n, m * k, k * n)):
        for rows in _panels(problem.m):
            for columns in _panels(problem.n):
                block = (*batch, rows, columns)
                sums = wrap(_sums(problem, arrays, block), problem.sum_type)
                store(problem.epilogue, sums, arrays, block)


def _sums(problem: Gemm, arrays: Mapping[str, Array], block: Block) -> Array:
    batch, (rows, columns) = block[:-2], block[-2:]
    sums = np.zeros(shape_of(block))
    for term in [None] if problem.terms is None else range(problem.terms):
        src, weights = (
            arrays[name][batch if term is None else _matrix(arrays, name, term)]
            for name in ("src", "weights")
        )
        for depth in _panels(problem.k):
            a = widen(src[..., rows, depth], problem.sum_type)
            b = widen(weights[..., depth, columns], problem.sum_type)
            if "src_zero_point" in arrays:
                a -= arrays["src_zero_point"][depth]
            if "weight_zero_point" in arrays:
                b -= arrays["weight_zero_point"][columns]
            sums += a @ b
    return sums


def _matrix(arrays: Mapping[str, Array], name: str, term: int) -> int:
    offsets = arrays.get(f"{name}_offsets")
    return term if offsets is None else int(offsets[term])


def _panels(size: int) -> list[slice]:
    return [slice(at, min(at + _PANEL, size)) for at in range(0, size, _PANEL)]
