"""Products with a packed matrix, and its columns. The source is never rounded to bytes."""

from collections.abc import Mapping

import numpy as np

from .._problems.quantized import NORM_SCALE, QuantizedGemm, TakeColumns, second_matrix
from .._problems.types import F32, F64
from .epilogue import store
from .rounding import Array
from .windows import blocks

_COLUMNS = 512  # bounds the dequantised copy of the matrix


def multiply(problem: QuantizedGemm, arrays: Mapping[str, Array]) -> None:
    for first in range(0, problem.n, _COLUMNS):
        columns = slice(first, min(first + _COLUMNS, problem.n))
        numbers = np.arange(columns.start, columns.stop)
        b = problem.packing.dequantize(arrays, numbers, problem.k).astype(F64).T
        for rows in blocks(problem.rows, max(problem.k, _COLUMNS)):
            a = arrays["src"][rows].astype(F32).astype(F64)
            if problem.norm_eps is not None:
                a /= np.sqrt(np.mean(a * a, -1, keepdims=True) + problem.norm_eps)
                a *= arrays[NORM_SCALE].astype(F64) if NORM_SCALE in arrays else 1
            operands = dict(arrays)
            if problem.paired:
                second = problem.packing.dequantize(second_matrix(arrays), numbers, problem.k)
                operands[problem.paired] = np.empty(arrays["dst"].shape, F32)
                operands[problem.paired][..., columns] = a @ second.T
            store(problem.epilogue, a @ b, operands, (*rows, columns))


def take_columns(problem: TakeColumns, arrays: Mapping[str, Array]) -> None:
    depth, count = problem.shape
    numbers = arrays["src"].astype(np.int64)
    valid = (numbers >= -count) & (numbers < count)
    if not valid.all():
        arrays["fault"][0] = 1
        arrays["dst"][~valid] = 0
    taken = problem.packing.dequantize(arrays, numbers[valid] % max(count, 1), depth)
    arrays["dst"][valid] = taken.astype(problem.dtype)
