"""Sequences and optionals, which are lists and None on the host. No element is copied to enter."""

import itertools
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._primitives.arrays import require_room
from ...._problems.errors import IndexRangeError
from ...._problems.tensor import Spec
from ...._problems.types import S64, U8, DType
from ..host_steps import tensor
from ..table import Array, Tensors, operator


@operator("SequenceEmpty", since=11, is_host_step=True)
def empty(*, dtype: DType | None = None) -> Tensors:
    return []


@operator("SequenceConstruct", since=11, is_host_step=True)
def construct(*elements: Any) -> Tensors:
    return [_element(each) for each in elements]


@operator("SequenceInsert", since=11, is_host_step=True)
def insert(sequence: Tensors, element: Any, position: int | None = None) -> Tensors:
    if sequence and sequence[0].dtype != _element(element).dtype:
        raise ValueError(f"a sequence of {sequence[0].dtype} cannot hold {element.dtype}")
    at = len(sequence) if position in (None, len(sequence)) else _place(sequence, position)
    return [*sequence[:at], _element(element), *sequence[at:]]


@operator("SequenceAt", since=11, is_host_step=True)
def element_at(sequence: Tensors, position: int) -> Any:
    return sequence[_place(sequence, position)]


@operator("SequenceErase", since=11, is_host_step=True)
def erase(sequence: Tensors, position: int | None = None) -> Tensors:
    at = _place(sequence, position)
    return sequence[:at] + sequence[at + 1 :]


@operator("SequenceLength", since=11, is_host_step=True)
def length(sequence: Tensors) -> Array:
    return np.array(len(sequence), S64)


@operator("SplitToSequence", since=11, is_host_step=True)
def split_up(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: Literal[0, 1] = 1
) -> Tensors:
    """`split` is each part's length, or one length for all parts but perhaps the last."""
    axis = normalize_axis_index(axis, x.ndim)
    extent = x.shape[axis]
    if split is None or split.ndim == 0:
        longest = 1 if split is None else int(split)
        if longest < 1:
            raise ValueError(f"split is {longest}; it must be positive")
        require_room(Spec((extent // longest, 128), U8))  # about what a view of an array takes
        edges = [*range(0, extent, longest), extent]
    elif split.ndim > 1 or np.any(split < 0) or sum(split.tolist()) != extent:
        raise ValueError(f"an axis of {extent} elements cannot be split into {split.tolist()}")
    else:
        edges = list(itertools.accumulate(split.tolist(), initial=0))
    parts = [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise(edges)]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence", since=11, is_host_step=True)
def concatenated(sequence: Tensors, *, axis: int, new_axis: Literal[0, 1] = 0) -> Array:
    if not sequence:
        raise ValueError("the sequence is empty")
    parts = list(map(np.asarray, sequence))
    require_room(Spec((sum(part.size for part in parts),), parts[0].dtype))
    return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)


def _element(value: Any) -> Any:
    """An array stays on its device."""
    return value if hasattr(value, "dtype") else tensor("an element of a sequence", value)


def _place(sequence: Tensors, position: int | None) -> int:
    """With no position, that of the last element."""
    position = -1 if position is None else position
    if not -len(sequence) <= position < len(sequence):
        raise IndexRangeError(
            f"position {position} is out of range for a sequence of {len(sequence)} elements"
        )
    return position % len(sequence)


@operator("Optional", since=15, is_host_step=True)
def optional(element: Any = None, *, type: Any = None) -> Any:
    return element


@operator("OptionalHasElement", since=15, is_host_step=True)
def has_element(element: Any = None) -> Array:
    return np.array(element is not None)


@operator("OptionalGetElement", since=15, is_host_step=True)
def get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty")
    return element
