"""Constant matrices of few bits in a graph."""

from typing import NamedTuple

import numpy as np

from .._problems.packing import Packing
from .._problems.quantized import QuantizedMatmul, TakeColumns
from .._problems.types import S32, DType
from . import ops
from .evaluate import data_of
from .graph import FAULT, Value, apply, constant


class Matrix(NamedTuple):
    packing: Packing
    shape: tuple[int, int]
    arrays: dict[str, Value]  # by their names in `_problems/packing.py`

    def product(self, a: Value, algorithm: str = "auto", bias: Value | None = None) -> Value:
        operation = QuantizedMatmul(ops.DEFAULT, (), self.packing, self.shape, algorithm)
        return apply(operation, src=a, **self.arrays, **({"bias": bias} if bias else {}))

    def columns(self, indices: Value, dtype: DType) -> Value:
        """The columns with these numbers, dequantised. Each lies along the result's last axis."""
        depth, count = self.shape
        fault = FAULT
        if indices.is_constant:
            ops.require_in_range(data_of(indices), -count, count)
            fault = constant(np.zeros(1, S32))  # checked indices never write it
        operation = TakeColumns(self.packing, self.shape, dtype)
        taken = apply(
            operation, src=ops.reshape(indices, [indices.size]), fault=fault, **self.arrays
        )
        return ops.reshape(taken, (*indices.shape, depth))
