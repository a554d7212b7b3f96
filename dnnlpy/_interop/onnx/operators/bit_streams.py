"""Pack and Unpack. A row of words is one stream of bits, which starts at the lowest."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .... import _sizes as sizes
from ...._graph import ops
from ...._graph.graph import Value, constant, scalar
from ...._problems.types import S64, U8, U32, DType
from ..table import operator


@operator("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: DType | None = None,
) -> Value:
    powers, width = _code(bits, radix, group_size)
    word = _word_bits(output_type or U8)
    rows = _swapped(x, axis)
    groups = -(-rows.shape[-1] // powers.size)
    digits = ops.reshape(
        _extended(ops.cast(rows, S64), groups * powers.size),
        (*rows.shape[:-1], groups, powers.size),
    )
    numbers = ops.reduce(ops.step("mul", digits, powers), "sum", [-1])
    words = _recut(numbers, width, word, -(-groups * width // word))
    return _swapped(ops.cast(words, output_type or U8), axis)


@operator("Unpack")
def unpack(
    x: Value,
    count: int,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    powers, width = _code(bits, radix, group_size)
    word, rows = _word_bits(x.dtype), _swapped(x, axis)
    groups = -(-count // powers.size)
    if count < 0 or rows.shape[-1] != -(-groups * width // word):
        raise ValueError(f"{rows.shape[-1]} words are not those of {count} codes")
    codes = _recut(rows, word, width, groups)
    if powers.size > 1:
        digits = ops.step("floor_div", ops.reshape(codes, (*codes.shape, 1)), powers)
        codes = ops.step("mod", digits, radix or 1)
        codes = ops.reshape(codes, (*rows.shape[:-1], groups * powers.size))
    return _swapped(ops.cut(ops.cast(codes, U8), -1, slice(count)), axis)


def _code(bits: int | None, radix: int | None, group_size: int | None) -> tuple[Value, int]:
    """What each code of a group is multiplied by, and the bits of their sum."""
    if bits is not None and 1 <= bits <= 8 and radix is None and group_size is None:
        radix, group_size = 2**bits, 1
    elif bits is not None or radix is None or group_size is None:
        raise ValueError("it must have either bits, from 1 to 8, or radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size <= 63 and radix**group_size < 2**63):
        raise ValueError(f"{group_size} codes of radix {radix} cannot be a group")
    powers = np.array([radix**place for place in range(group_size)], S64)
    return constant(powers), (radix**group_size - 1).bit_length()


def _word_bits(dtype: DType) -> int:
    if dtype not in (U8, U32):
        raise ValueError(f"words have type {dtype}; it must be uint8 or uint32")
    return 8 * dtype.itemsize


def _swapped(x: Value, axis: int) -> Value:
    """That axis and the last change places."""
    order = list(range(x.rank))
    axis = normalize_axis_index(axis, x.rank)
    order[axis], order[-1] = order[-1], axis
    return ops.transpose(x, order)


def _extended(x: Value, length: int) -> Value:
    widths = [*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])]
    return ops.pad(x, widths, scalar(0, x.dtype))


def _recut(x: Value, width: int, new_width: int, count: int) -> Value:
    """The stream of fields of `width` bits, as `count` fields of `new_width`, in int64."""
    taps = (new_width + width - math.gcd(width, new_width) - 1) // width + 1
    starts = ops.reshape(ops.arange(count, 0, new_width), (count, 1))
    picks = ops.step("add", ops.step("floor_div", starts, width), ops.arange(taps))
    length = sizes.maximum(x.shape[-1], (count - 1) * new_width // width + taps)
    fields = ops.cast(ops.gather(_extended(x, length), picks, -1), S64)
    distances = ops.step("sub", ops.step("mul", picks, width), starts)
    # A shift by a negative distance gives 0.
    left = ops.step("shift_left", fields, distances)
    parts = ops.step("bit_or", left, ops.step("shift_right", fields, ops.step("neg", distances)))
    return ops.reduce(ops.step("bit_and", parts, 2**new_width - 1), "sum", [-1])
