"""Matrices of 4 or 8 bits, as the user holds them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems import arguments, types
from .._problems.packing import Packing, join_codes
from .._problems.types import F32, U8
from . import arrays

_BITS = (4, 8)
_STEP_ELEMENTS = 2**20  # bounds the temporaries, however large the matrix is


class QuantizedWeights:
    """A matrix (K, N) in blocks of small integers, as `quantize_weights` makes it.

    `matmul`, `Matmul` and `@` in a traced function take it as `b`. It never changes.
    """

    __module__ = "dnnlpy"  # pickles name the public place
    __array_ufunc__ = None  # so that NumPy never takes it for a scalar

    def __init__(
        self, packing: Packing, shape: tuple[int, int], packed: dict[str, NDArray[Any]]
    ) -> None:
        self._packing = packing
        self._shape = shape
        self._arrays = packed

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def bits(self) -> int:
        return self._packing.bits

    @property
    def block(self) -> int:
        return self._packing.block

    @property
    def nbytes(self) -> int:
        """The memory that its codes, scales and zero points take."""
        return sum(array.nbytes for array in self._arrays.values())

    @property
    def _key_parts(self) -> tuple[Any, ...]:
        return self.bits, self.block, self._shape, self._arrays

    def dequantize(self) -> NDArray[np.float32]:
        """The float32 matrix that it stands for."""
        depth, count = self._shape
        matrix = np.empty(self._shape, F32)
        for part in _steps(depth, count):
            columns = np.arange(part.start, part.stop)
            matrix[:, part] = self._packing.dequantize(self._arrays, columns, depth).T
        return matrix

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "QuantizedWeights can only be the b of a matmul; dequantize() gives an array"
        )

    def __repr__(self) -> str:
        return f"<dnnlpy.QuantizedWeights {list(self.shape)} bits={self.bits} block={self.block}>"

    def __getstate__(self) -> dict[str, Any]:
        """Column by column, so that a pickle does not depend on the panels."""
        columns = self._packing.unpack(self._arrays, np.arange(self._shape[1]))
        return {"bits": self.bits, "block": self.block, "shape": self._shape, "columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._packing = Packing(state["bits"], state["block"])
        self._shape = state["shape"]
        self._arrays = self._packing.pack(*state["columns"])


def quantize_weights(
    b: Any, *, bits: int = 4, block: int = 32, symmetric: bool = True
) -> QuantizedWeights:
    """Rounds the matrix `b` (K, N) to integers of 4 or 8 `bits`.

    Each `block` elements of a column share a scale and, unless `symmetric`, a zero point.
    """
    if (bits := arguments.integer("bits", bits)) not in _BITS:
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    block = arguments.integer("block", block, 1)
    symmetric = arguments.flag("symmetric", symmetric)
    matrix = np.asarray(arrays.readable("b", b))
    types.require("b", matrix.dtype, types.READABLE)
    if matrix.ndim != 2:
        raise ValueError(f"b has shape {matrix.shape}; it must be a matrix")
    depth, count = matrix.shape
    packing = Packing.of(bits, block, depth)
    blocks = packing.blocks(depth)
    codes = np.empty((count, blocks, -(-packing.block * bits // 8)), U8)
    scales, zeros = np.empty((2, count, blocks), F32)
    for part in _steps(depth, count):
        values = np.zeros((part.stop - part.start, blocks * packing.block))
        values[:, :depth] = matrix[:, part].T
        values = values.reshape(len(values), blocks, packing.block)
        rounded, scales[part], zeros[part] = _rounded(values, packing, symmetric)
        codes[part] = join_codes(rounded, bits)
    return QuantizedWeights(packing, (depth, count), packing.pack(codes, scales, zeros))


def _rounded(values: NDArray[Any], packing: Packing, symmetric: bool) -> tuple[Any, Any, Any]:
    """The codes, scales and zero points of blocks that lie along the last axis. 0 stays exact."""
    low, high = values.min(-1, initial=0), values.max(-1, initial=0)
    if not np.all(np.maximum(high, -low) <= np.finfo(F32).max):
        raise ValueError("b holds a NaN, an infinity, or a number too large for float32")
    middle, top = packing.middle, 2**packing.bits - 1
    if symmetric:  # there is one more code below the middle, which goes to the longer side
        longer, shorter = np.maximum(high, -low), np.minimum(high, -low)
        steps = np.maximum(longer / middle, shorter / (top - middle))
        scales = np.where(high > -low, -steps, steps).astype(F32)
    else:
        scales = ((high - low) / top).astype(F32)
    divisors = np.where(scales == 0, 1, scales)
    zeros = np.full(low.shape, middle) if symmetric else np.clip(np.rint(-low / divisors), 0, top)
    codes = np.clip(np.rint(values / divisors[..., None]) + zeros[..., None], 0, top)
    return codes.astype(U8), scales, zeros


def _steps(depth: int, count: int) -> list[slice]:
    step = max(_STEP_ELEMENTS // max(depth, 1), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]
