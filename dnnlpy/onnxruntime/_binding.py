"""`OrtValue` and `IOBinding`, for arrays in the host's memory."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._interop.onnx import element_types
from .._problems.errors import UnsupportedError
from ._description import type_text_of


class OrtValue:
    """It shares the memory of the array that it was made from."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Any, /, device_type: str = "cpu", device_id: int = 0
    ) -> Any:
        _require_host(device_type)
        return cls(np.asarray(array))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Any:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Any:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_text_of(self._array.dtype)

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def has_value(self) -> bool:
        return self._array is not None

    def update_inplace(self, data: Any) -> None:
        _fill(self._array, np.asarray(data), "the value")


class IOBinding:
    """Arrays for `run_with_iobinding`. A result is copied into the array that is bound to it."""

    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None for one that each run allocates
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any,
        shape: Sequence[int], buffer_ptr: int,
    ) -> None:  # fmt: skip
        _require_host(device_type)
        self._inputs[name] = _at_address(buffer_ptr, shape, element_type)

    def bind_output(
        self, name: str, device_type: str = "cpu", device_id: int = 0, element_type: Any = None,
        shape: Sequence[int] | None = None, buffer_ptr: int | None = None,
    ) -> None:  # fmt: skip
        _require_host(device_type)
        if buffer_ptr is not None and (shape is None or element_type is None):
            raise ValueError("an output with a buffer_ptr needs its element_type and its shape")
        self._outputs[name] = (
            _at_address(buffer_ptr, shape or (), element_type) if buffer_ptr else None
        )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Every run has finished when it returns."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise ValueError("no output is bound")
        results = run(list(self._outputs), self._inputs)
        self._results = [
            result if bound is None else _fill(bound, result, f"the output {name!r}")
            for (name, bound), result in zip(self._outputs.items(), results, strict=True)
        ]


def _require_host(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f"the device type is {device_type!r}; it must be 'cpu'")


def _dtype(element_type: Any) -> np.dtype[Any]:
    is_code = isinstance(element_type, int)
    return np.dtype(element_types.element_type(element_type) if is_code else element_type)


def _at_address(address: int, shape: Sequence[int], element_type: Any) -> Any:
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _fill(bound: Any, data: Any, name: str) -> Any:
    if (bound.shape, bound.dtype) != (data.shape, data.dtype):
        raise ValueError(
            f"{name} holds {bound.dtype}{list(bound.shape)}, not {data.dtype}{list(data.shape)}"
        )
    bound[...] = data
    return bound
