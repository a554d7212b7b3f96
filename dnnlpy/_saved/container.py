"""A saved file's bytes: a header, a description in JSON, the tensors, and a checksum of it all.

docs/saving.md specifies the format. What version 1 means may never change.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes  # noqa: F401 - it gives NumPy the names of its types
import numpy as np
import xxhash
from numpy.typing import NDArray

from .._graph.evaluate import data_of, release
from .._graph.graph import SMALL, Value, constant
from .._primitives.arrays import aligned_allocator
from .._problems.packing import join_codes, split_bytes
from .._problems.types import BOOL, U8, DType
from .fields import counts, item, natural

MAGIC = b"\x89DNNLPY\n"
VERSION = 1

_ALIGNMENT = 64
# The magic, the version, and the lengths of the description and of the file.
_HEADER = struct.Struct("<8sQQQ")
_CHECKSUM = 16  # bytes
_NIBBLES = ("int4", "uint4")
TYPES: dict[str, DType] = {name: np.dtype(name) for name in (
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "float8_e8m0fnu", "int64", "int32", "int16", "int8", "uint64", "uint32",
    "uint16", "uint8", "bool", *_NIBBLES,
)}  # fmt: skip


class Tensors:
    """Numbers the constants that a description names."""

    def __init__(self) -> None:
        self.places: dict[Value, int] = {}

    def add(self, value: Value) -> int:
        return self.places.setdefault(value, len(self.places))


class Contents(NamedTuple):
    description: dict[str, Any]
    tensors: list[Value]


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    offset: int  # from the start of the first tensor

    @property
    def size(self) -> int:
        """In bytes."""
        count = math.prod(self.shape)
        return -(-count // 2) if self.dtype.name in _NIBBLES else count * self.dtype.itemsize


def write(contents: Contents, out: Callable[[Any], object]) -> str:
    """Passes the file to `out`, a piece at a time, and gives its checksum."""
    checksum = xxhash.xxh3_128()
    for piece in _pieces(*contents):
        checksum.update(piece)
        out(piece)
    out(checksum.digest())
    return checksum.hexdigest()


def _pieces(description: dict[str, Any], values: list[Value]) -> Iterator[Any]:
    # Opening a model reads its small tensors. Side by side, they take few pages of a mapping.
    placed, end = {}, 0
    for value in sorted(values, key=lambda value: value.size > SMALL):
        placed[value] = _Tensor(value.shape, value.dtype, end)
        end = _aligned(end + placed[value].size)
    table = [[value.dtype.name, value.shape, placed[value].offset] for value in values]
    whole = description | {"tensors": table}
    text = json.dumps(whole, separators=(",", ":"), allow_nan=False, default=_refuse).encode()
    length = _ALIGNMENT + _aligned(len(text)) + end + _CHECKSUM
    header = _HEADER.pack(MAGIC, VERSION, len(text), length)
    yield (header + xxhash.xxh3_128_digest(header + text)).ljust(_ALIGNMENT, b"\0")
    yield text.ljust(_aligned(len(text)), b"\0")
    for value, tensor in placed.items():
        raw = np.ascontiguousarray(data_of(value)).reshape(-1).view(U8)
        yield (join_codes(raw & 15, 4) if value.dtype.name in _NIBBLES else raw).data
        yield bytes(-tensor.size % _ALIGNMENT)


def _refuse(value: Any) -> Any:
    raise ValueError(f"the model holds {value!r}, which is no valid text or number")


def view(buffer: Any, verify: bool) -> Contents:
    """The large tensors are read-only views of the buffer. Without `verify`, none is touched."""
    data = np.frombuffer(memoryview(buffer).toreadonly(), U8)
    header = data[:_ALIGNMENT].tobytes()
    start = _ALIGNMENT + _aligned(_description_length(header, data.size))
    description, tensors = _parsed(header, data[_ALIGNMENT:start].tobytes(), data.size)
    if verify:
        _require_equal(xxhash.xxh3_128_digest(data[:-_CHECKSUM].data), data[-_CHECKSUM:].tobytes())
    values = [_lazy(each, data[start + each.offset :][: each.size]) for each in tensors]
    return Contents(description, values)


def copy(file: BinaryIO) -> Contents:
    """Each tensor has memory of its own, which is freed once the model has no more use for it."""
    length = file.seek(0, 2)
    file.seek(0)
    checksum = xxhash.xxh3_128()

    def take(size: int) -> NDArray[Any]:
        raw = aligned_allocator((size,), U8)()
        if file.readinto(raw.data) != size:  # type: ignore[attr-defined]
            raise ValueError("it is truncated")
        checksum.update(raw.data)
        return raw

    header = take(min(length, _ALIGNMENT)).tobytes()
    text = take(_aligned(_description_length(header, length))).tobytes()
    description, tensors = _parsed(header, text, length)
    raws = {}
    for place, tensor in sorted(enumerate(tensors), key=lambda pair: _span(pair[1])):
        raws[place] = take(_aligned(tensor.size))[: tensor.size]
    _require_equal(checksum.digest(), file.read())
    values = [constant(_array(tensor, raws.pop(place))) for place, tensor in enumerate(tensors)]
    return Contents(description, values)


def _description_length(header: bytes, length: int) -> int:
    if len(header) < _ALIGNMENT:
        raise ValueError(f"it is truncated, to {length} bytes")
    magic, version, size, stated = _HEADER.unpack_from(header)
    if magic != MAGIC or not version:
        raise ValueError("its header is damaged")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this dnnlpy reads up to version {VERSION}; "
            "it is from a newer dnnlpy, or damaged"
        )
    if length != stated or _ALIGNMENT + _aligned(size) + _CHECKSUM > length:
        raise ValueError(f"it is truncated or damaged: it has {length} bytes, and states {stated}")
    return int(size)


def _parsed(header: bytes, padded: bytes, length: int) -> tuple[dict[str, Any], list[_Tensor]]:
    text = padded[: _HEADER.unpack_from(header)[2]]
    found = xxhash.xxh3_128_digest(header[: _HEADER.size] + text)
    _require_equal(found, header[_HEADER.size :][:_CHECKSUM])
    description = json.loads(text)
    tensors = [
        _Tensor(counts(shape), item(TYPES, name), natural(offset))
        for name, shape, offset in description["tensors"]
    ]
    end = 0
    for start, stop in sorted(map(_span, tensors)):
        if start != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end = stop
    if _ALIGNMENT + len(padded) + end + _CHECKSUM != length:
        raise ValueError("its tensors do not fill it")
    return description, tensors


def _lazy(tensor: _Tensor, raw: NDArray[Any]) -> Value:
    if math.prod(tensor.shape) <= SMALL:  # other models may share it, and must not hold the buffer
        return constant(_array(tensor, raw.copy()))
    if tensor.dtype.name not in _NIBBLES:
        return constant(_array(tensor, raw))
    value = constant(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))
    release(value, lambda: _array(tensor, raw))
    return value


def _array(tensor: _Tensor, raw: NDArray[Any]) -> NDArray[Any]:
    if tensor.dtype.name in _NIBBLES:
        raw = split_bytes(raw, 4)[: math.prod(tensor.shape)]
    if tensor.dtype == BOOL and raw.max(initial=0) > 1:
        raw = np.minimum(raw, 1)
    return raw.view(tensor.dtype).reshape(tensor.shape)


def _require_equal(found: bytes, stated: bytes) -> None:
    if found != stated:
        raise ValueError("it is damaged or has been altered: its checksum does not match")


def _span(tensor: _Tensor) -> tuple[int, int]:
    return tensor.offset, tensor.offset + _aligned(tensor.size)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
