"""A file's constants as packed matrices. Each is packed once, and its own bytes are then freed."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ...._graph.evaluate import data_of, release
from ...._graph.graph import Value, constant
from ...._graph.quantized import Matrix
from ...._graph.views import Reshape
from ...._problems.packing import Packing, join_codes, split_bytes
from ...._problems.types import F32, S8, U8
from ..element_types import INT4, NIBBLES
from ..table import Array

_T = TypeVar("_T")

# What has been made of a constant. Every class of shapes, and every reader, gets the same.
_made: WeakKeyDictionary[Value, dict[Any, Any]] = WeakKeyDictionary()


def are_constant(*values: Value | None) -> bool:
    return all(each.is_constant for each in values if each)


def widened(x: Value) -> Value:
    """Integers of 4 bits, which are always constants, as bytes."""
    if x.dtype not in NIBBLES:
        return x
    return _once(x, None, lambda: constant(data_of(x).astype(S8 if x.dtype == INT4 else U8)))


def matrix_of_blobs(
    blobs: Value, scales: Value, zeros: Value | None, bits: int, block: int, shape: tuple[int, int]
) -> Matrix:
    """A column has its codes packed into bytes, and its zero points too unless they are floats."""
    depth, count = shape
    packing = Packing.of(bits, block, depth)
    blocks = packing.blocks(depth)

    def pack() -> Matrix:
        given = data_of(blobs).reshape(count, -1)
        size = block * bits // 8 if blocks > 1 else given.shape[1]
        missing = blocks * size - given.shape[1]
        codes = np.pad(given, ((0, 0), (0, missing))) if missing else given
        points = None if zeros is None else data_of(zeros).reshape(count, -1)
        if points is not None and points.dtype == U8:
            points = split_bytes(points, bits)[:, :blocks]
        factors = data_of(scales).reshape(count, blocks)
        arrays = packing.pack(codes.reshape(count, blocks, size), factors, points)
        if size == 4 * packing.block_words and not missing:
            release(_unshaped(blobs), lambda: packing.unpack(arrays, np.arange(count))[0])
        release(_unshaped(scales), lambda: packing.unpack(arrays, np.arange(count))[1])
        return _matrix(packing, shape, arrays)

    return _once(blobs, (bits, block, shape, *_serials(scales, zeros)), pack)


def matrix_of_integers(
    x: Value, scales: Value, zeros: Value | None, axis: int, block: int
) -> Matrix:
    """From a matrix with an element for each code. The `axis` of its blocks becomes the first."""
    count, depth = x.shape[::-1] if axis == 0 else x.shape
    packing = Packing.of(4 if x.dtype in NIBBLES else 8, block, depth)
    blocks = packing.blocks(depth)
    offset = packing.middle if x.dtype in (INT4, S8) else 0  # makes the codes unsigned

    def turned(array: Array) -> Array:
        return array.T if axis == 0 else array

    def pack() -> Matrix:
        codes = np.zeros((count, blocks * packing.block), U8)
        codes[:, :depth] = turned(data_of(x)).astype(S8).view(U8) + offset
        joined = join_codes(codes.reshape(count, blocks, packing.block), packing.bits)
        points = np.zeros((count, blocks)) if zeros is None else turned(data_of(zeros)).astype(F32)
        arrays = packing.pack(joined, turned(data_of(scales)), points + offset)

        def integers() -> Array:
            packed = packing.unpack(arrays, np.arange(count))[0]
            found = split_bytes(packed, packing.bits)[..., : packing.block].reshape(count, -1)
            return turned((found[:, :depth] - offset).view(S8))

        release(_unshaped(x), integers)
        return _matrix(packing, (depth, count), arrays)

    return _once(x, (axis, block, x.shape, *_serials(scales, zeros)), pack)


def _matrix(packing: Packing, shape: tuple[int, int], arrays: dict[str, Array]) -> Matrix:
    return Matrix(packing, shape, {name: constant(array) for name, array in arrays.items()})


def _once(source: Value, key: Any, make: Callable[[], _T]) -> _T:
    made = _made.setdefault(_unshaped(source), {})
    found: _T = made.get(key) or made.setdefault(key, make())
    return found


def _unshaped(value: Value) -> Value:
    return value["src"] if isinstance(value.operation, Reshape) else value


def _serials(*values: Value | None) -> list[int | None]:
    return [None if each is None else _unshaped(each).serial for each in values]
