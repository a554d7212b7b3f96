"""Operators on weights of 2, 4 or 8 bits, which are quantised in blocks."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ....._graph import ops
from ....._graph.graph import Value, constant, scalar
from ....._problems import types
from ....._problems.result import require_shape
from ....._problems.types import F32, FLOATS, U8
from ...element_types import NIBBLES
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers
from ...table import operator
from ..common import repeated
from ..matrices import are_constant, matrix_of_blobs
from ..quantised import dequantize, packed_matrix

Bits = Literal[2, 4, 8]
_ROUNDS_TO_BYTES = 4  # an accuracy level


@operator("MatMulNBits", MICROSOFT)
def matmul_n_bits(
    a: Floats, b: Integers, scales: Floats, zero_points: Value | None = None,
    g_idx: Integers | None = None, bias: Floats | None = None, *, K: int, N: int, block_size: int,
    bits: Bits = 4, accuracy_level: int = 0, weight_prepacked: Literal[0] = 0,
) -> Value:  # fmt: skip
    if min(K, N, block_size) < 1 or block_size * bits % 8:
        raise ValueError(
            f"K={K}, N={N} and block_size={block_size} must be positive, and a block whole bytes"
        )
    require_shape("A", a.shape, (*a.shape[:-1], K))
    types.require("B", b.dtype, (U8,))
    if bias:
        require_shape("bias", bias.shape, (N,))
    if not b.size:  # a projection that the file leaves out
        return ops.expand(ops.cast(bias or scalar(0, F32), a.dtype), (*a.shape[:-1], N))
    blocks = -(-K // block_size)
    b = _as_rows("B", b, N, blocks * block_size * bits // 8)
    scales = _as_rows("scales", scales, N, blocks)
    if zero_points:
        types.require("zero_points", zero_points.dtype, (U8, *FLOATS))
        length = -(-blocks * bits // 8) if zero_points.dtype == U8 else blocks
        zero_points = _as_rows("zero_points", zero_points, N, length)
    if are_constant(b, scales, zero_points) and not g_idx:
        matrix = matrix_of_blobs(b, scales, zero_points, bits, block_size, (K, N))
        return matrix.product(a, "fast" if accuracy_level == _ROUNDS_TO_BYTES else "auto", bias)

    def spread(factors: Value) -> Value:
        if g_idx:  # the block of each row
            numbers = ops.cut(ops.reshape(g_idx, [-1]), 0, slice(K))
            return ops.gather(factors, numbers, 1, negative=False)
        return ops.cut(repeated(factors, 1, block_size), 1, slice(K))

    zeros = spread(_zeros(zero_points, bits, scales))
    weights = ops.dequantize(_split(b, bits, K), spread(scales), zeros)
    y = ops.matmul(ops.cast(a, F32), ops.swap_last_axes(weights))
    return ops.cast(ops.step("add", y, bias) if bias else y, a.dtype)


@operator("GatherBlockQuantized", MICROSOFT, takes_nibbles=True, limits="integer data")
def gather_block_quantized(
    data: Integers, indices: Integers, scales: Floats, zero_points: Integers | None = None, *,
    bits: Bits = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Value:  # fmt: skip
    types.require("data", data.dtype, (U8, *NIBBLES))
    gather_axis, axis = (normalize_axis_index(a, data.rank) for a in (gather_axis, quantize_axis))
    if block_size < 1 or block_size * bits % 8:
        raise ValueError(f"block_size is {block_size}; it must be positive, and whole bytes")
    if zero_points:
        types.require("zero_points", zero_points.dtype, (data.dtype,))
    takes_columns = data.rank == 2 and (gather_axis, axis) == (0, 1) and data.size > 0
    if data.dtype == U8:
        shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
        blocks = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
        require_shape("scales", scales.shape, blocks)
        if zero_points:
            packed = (*blocks[:-1], -(-blocks[-1] * bits // 8))
            require_shape("zero_points", zero_points.shape, packed)
        if takes_columns and are_constant(data, scales, zero_points):
            count, depth = shape
            found = matrix_of_blobs(data, scales, zero_points, bits, block_size, (depth, count))
            return found.columns(indices, scales.dtype)
        data, zero_points = _split(data, bits, shape[-1]), _zeros(zero_points, bits, scales)
    elif takes_columns and (matrix := packed_matrix(data, scales, zero_points, axis, block_size)):
        return matrix.columns(indices, scales.dtype)
    table = dequantize(data, scales, zero_points, axis=axis, block_size=block_size)
    return ops.gather(table, indices, gather_axis)


def _as_rows(name: str, x: Value, rows: int, length: int) -> Value:
    """Older files have these arrays flat."""
    if x.size != rows * length:
        raise ValueError(f"{name} has shape {x.shape}; it must hold {rows} rows of {length}")
    return ops.reshape(x, (rows, length))


def _split(packed: Value, bits: int, length: int) -> Value:
    """The first `length` codes along the last axis, a byte for each."""
    shifts = constant(np.arange(0, 8, bits, dtype=U8))
    fields = ops.step("shift_right", ops.reshape(packed, (*packed.shape, 1)), shifts)
    shape = (*packed.shape[:-1], packed.shape[-1] * shifts.size)
    return ops.cut(ops.reshape(ops.step("bit_and", fields, 2**bits - 1), shape), -1, slice(length))


def _zeros(given: Value | None, bits: int, scales: Value) -> Value:
    """A zero point for each scale."""
    if given is None:
        return ops.expand(scalar(2 ** (bits - 1), U8), scales.shape)
    return _split(given, bits, scales.shape[-1]) if given.dtype == U8 else given
