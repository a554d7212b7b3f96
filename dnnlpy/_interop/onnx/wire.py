"""Reads a model's file so that its large weights are copied only once.

Protobuf would copy them into its messages, and again on the way out. So the file is taken apart
just far enough to find those bytes, and protobuf parses the rest.
"""

from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from ..._primitives.arrays import require_room
from ..._problems.tensor import Spec
from ..._problems.types import U8
from .table import Array

# A field starts with a tag: its number times 8, plus one of these ways to encode its value.
_VARINT = 0
_WITH_LENGTH = 2
_FIXED_SIZES = {1: 8, 5: 4}
_GRAPH = ModelProto.GRAPH_FIELD_NUMBER * 8 + _WITH_LENGTH
_INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER * 8 + _WITH_LENGTH
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER * 8 + _WITH_LENGTH

_LARGE = 4096  # bytes of a tensor
_ALIGNMENT = 64


def read_file(path: Path) -> tuple[ModelProto, dict[int, Array]]:
    """The model without the raw data of its large initializers, and that data by their places."""
    with path.open("rb") as file:
        size = path.stat().st_size
        require_room(Spec((size,), U8))
        splitter = WeightSplitter(file, size)
        try:
            return ModelProto.FromString(splitter.message(size, _GRAPH)), splitter.raw_data
        except DecodeError as error:
            raise ValueError(f"{path} is truncated, or is not an ONNX model: {error}") from None


class WeightSplitter:
    def __init__(self, file: BufferedReader, size: int) -> None:
        self._file = file
        self._initializers = 0  # how many have been met
        # One allocation gets huge pages. Only those that are written take memory.
        self._free = np.empty(size + (size // _LARGE + 1) * _ALIGNMENT, U8)
        self.raw_data: dict[int, Array] = {}

    def message(self, end: int, wanted: int) -> bytes:
        """The message up to `end`, without the weights. The fields tagged `wanted` lead to them."""
        parts = []
        for tag, length in self._fields(end):
            self._initializers += tag == wanted == _INITIALIZER
            if tag == wanted == _RAW_DATA:
                self.raw_data[self._initializers - 1] = self._weights(length)
                continue
            if tag == wanted == _GRAPH:
                value = self.message(self._file.tell() + length, _INITIALIZER)
            elif tag == wanted and length >= _LARGE:
                value = self.message(self._file.tell() + length, _RAW_DATA)
            else:
                value = self._file.read(length)
            parts += [
                _encoded(tag),
                _encoded(len(value)) if tag % 8 == _WITH_LENGTH else b"",
                value,
            ]
        return b"".join(parts)

    def _fields(self, end: int) -> Iterator[tuple[int, int]]:
        """Each field's tag and the length of its value, which the caller must read."""
        while self._file.tell() < end:
            tag = self._varint()
            if tag % 8 == _VARINT:
                start = self._file.tell()
                self._varint()
                length = self._file.tell() - start
                self._file.seek(start)
            elif tag % 8 == _WITH_LENGTH:
                length = self._varint()
            elif tag % 8 in _FIXED_SIZES:
                length = _FIXED_SIZES[tag % 8]
            else:
                raise DecodeError("a field has an unknown encoding")
            if self._file.tell() + length > end:
                raise DecodeError("a field is longer than what holds it")
            yield tag, length

    def _varint(self) -> int:
        """Seven bits in each byte, lowest first. The eighth says that another byte follows."""
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= byte[0] % 128 << shift
            if byte[0] < 128:
                return number
        raise DecodeError("a number does not end")

    def _weights(self, length: int) -> Array:
        start = -self._free.ctypes.data % _ALIGNMENT
        array = self._free[start : start + length]
        self._free = self._free[start + length :]
        if self._file.readinto(array.data) != length:
            raise DecodeError("the data of a tensor ends early")
        return array


def _encoded(number: int) -> bytes:
    """As a varint."""
    digits = []
    while number >= 128:
        number, digit = divmod(number, 128)
        digits.append(digit + 128)
    return bytes([*digits, number])
