"""ONNX's tensors as arrays that own their memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from ..._primitives.arrays import require_room
from ..._problems.errors import UnsupportedError
from ..._problems.packing import split_bytes
from ..._problems.tensor import Spec
from ..._problems.types import BOOL, S64, U8, DType
from .data_files import DataFiles
from .element_types import INT4, UINT4, element_type

_NIBBLE_TYPES: dict[int, DType] = {TensorProto.INT4: INT4, TensorProto.UINT4: UINT4}


def initializer_of(tensor: TensorProto | SparseTensorProto, files: DataFiles) -> NDArray[Any]:
    """As `array_of`. It also reads integers of 4 bits, of which a file holds two in a byte."""
    if isinstance(tensor, SparseTensorProto) or tensor.data_type not in _NIBBLE_TYPES:
        return array_of(tensor, files)
    if min(shape := tuple(tensor.dims), default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} of shape {shape} has a negative size")
    size, as_bytes = math.prod(shape), TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type = TensorProto.UINT8
    as_bytes.dims[:] = [-(-size // 2)]
    codes = split_bytes(array_of(as_bytes, files), 4)[:size]
    return codes.view(_NIBBLE_TYPES[tensor.data_type]).reshape(shape)


def array_of(tensor: TensorProto | SparseTensorProto, files: DataFiles) -> NDArray[Any]:
    if isinstance(tensor, SparseTensorProto):
        return _densified(tensor, files)
    dtype = element_type(tensor.data_type)
    shape = tuple(tensor.dims)
    label = f"tensor {tensor.name!r} of type {dtype} and shape {shape}"
    if min(shape, default=0) < 0:
        raise ValueError(f"{label} has a negative size")
    if tensor.HasField("segment"):
        raise UnsupportedError("a tensor in segments")
    size = math.prod(shape)
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = _external_bytes(tensor, size * dtype.itemsize, files, label)
    elif tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, U8)
    else:
        count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        if count != size:
            raise ValueError(f"{label} holds {count} elements")
        return numpy_helper.to_array(tensor)
    if raw.size != size * dtype.itemsize:
        raise ValueError(f"{label} holds {raw.size} bytes, not {size * dtype.itemsize}")
    return (raw != 0 if dtype == BOOL else raw.view(dtype)).reshape(shape)


def _external_bytes(tensor: TensorProto, size: int, files: DataFiles, label: str) -> NDArray[Any]:
    """They are read and not mapped, since the user may change the file afterwards."""
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"{label} has its external data in {location!r}"
    path = files.find(location, where)
    offset = entries.get("offset", "0")
    length = entries.get("length", "0")
    length = str(size) if length == "0" else length  # ONNX Runtime takes 0 for "not stated"
    if not (offset.isdecimal() and length.isdecimal() and int(length) == size):
        raise ValueError(f"{where} at offset {offset!r} with length {length!r}; it needs {size}")
    if int(offset) + size > path.stat().st_size:
        raise ValueError(f"{where}, which is too short for {size} bytes at offset {offset}")
    require_room(Spec((size,), U8))
    return np.fromfile(path, U8, size, offset=int(offset))


def _densified(tensor: SparseTensorProto, files: DataFiles) -> NDArray[Any]:
    values = array_of(tensor.values, files)
    indices = array_of(tensor.indices, files)
    shape = tuple(tensor.dims)
    require_room(Spec(shape, values.dtype))
    array = np.zeros(shape, values.dtype)
    target = array.reshape(-1) if indices.ndim == 1 else array  # a flat index, or one for each axis
    fits = values.ndim == 1 and indices.shape in (values.shape, (values.size, len(shape)))
    if not fits or indices.dtype != S64 or np.any((indices < 0) | (indices >= target.shape)):
        raise ValueError(f"sparse tensor {tensor.values.name!r} has invalid indices")
    target[tuple(np.atleast_2d(indices.T))] = values
    return array
