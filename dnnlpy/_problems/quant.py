"""Scales and zero points."""

import reprlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import torch_views
from .arguments import MAX_ZERO_POINT


@dataclass(frozen=True, eq=False)
class Quant:
    """The quantisation of a product: a real value is `scale * (stored - zero_point)`.

    `src_scale` is a scalar, `src_zero_point` a scalar or one value for each input channel, and
    the others scalars or one value for each output channel. The values are copied.
    """

    src_scale: Any = 1
    weight_scale: Any = 1
    dst_scale: Any = 1
    src_zero_point: Any = 0
    weight_zero_point: Any = 0
    dst_zero_point: Any = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            values = _checked(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, values if values.ndim else values.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return Quant, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def _key_parts(self) -> dict[str, NDArray[Any]]:
        return self._arrays

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        """What a problem reads, by name. Scalars that change nothing are left out."""
        arrays = {}
        if not (_is(self.src_scale, 1) and _is(self.weight_scale, 1)):
            arrays["scale"] = np.asarray(self.src_scale * self.weight_scale, np.float32)
        if not _is(self.dst_scale, 1):
            arrays["dst_scale"] = np.asarray(self.dst_scale, np.float32)
        for name in ("src_zero_point", "weight_zero_point", "dst_zero_point"):
            if not _is(getattr(self, name), 0):
                arrays[name] = np.asarray(getattr(self, name), np.int32)
        for byte in map(np.iinfo, (np.uint8, np.int8)):  # to pad with, where bytes stay bytes
            zero = self.src_zero_point
            if isinstance(zero, int) and zero and byte.min <= zero <= byte.max:
                arrays[f"src_zero_{byte.dtype}"] = np.asarray(zero, byte.dtype)
        return arrays


Quant.__module__ = "dnnlpy"  # pickles name the public place


def _is(value: Any, scalar: int) -> bool:
    return not isinstance(value, np.ndarray) and value == scalar


def _checked(name: str, value: Any) -> NDArray[Any]:
    viewed = torch_views.with_views(name, value)
    try:
        values = np.asarray(viewed)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if not np.can_cast(values.dtype, np.float64):
        raise TypeError(f"{name} must hold real numbers, not {reprlib.repr(value)}")
    values = values.astype(np.float64)
    if values.ndim > 1 or (name == "src_scale" and values.size != 1):
        allowed = "a scalar" if name == "src_scale" else "a scalar or one value for each channel"
        raise ValueError(f"{name} has shape {values.shape}; it must be {allowed}")
    if name.endswith("scale"):
        finite = (np.abs(values) <= np.finfo(np.float32).max).all()
        if not finite or (name == "dst_scale" and not values.astype(np.float32).all()):
            raise ValueError(
                f"{name} is {values}; in float32 scales must be finite, and dst_scale not 0"
            )
    else:
        limit = 2**31 - 1 if name == "dst_zero_point" else MAX_ZERO_POINT
        if not ((values == np.rint(values)) & (np.abs(values) <= limit)).all():
            raise ValueError(f"{name} is {values}; it must hold integers within ±{limit}")
        values = values.astype(np.int32)
    values.flags.writeable = False
    return values
