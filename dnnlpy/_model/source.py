"""What a front end gives to `Model`, and how a call's arguments are checked against it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from .._primitives import arrays
from .._problems import types
from .._problems.types import DType
from .._runtime.array import AnyArray, Array

if TYPE_CHECKING:
    from .._graph.graph import Value


class Port(NamedTuple):
    """An input or an output. A free size is a name or None, and so is what is not known at all."""

    shape: tuple[int | str | None, ...] | None
    dtype: DType | None


class SequencePort(Port):
    """A list of arrays, each of which has this shape and type."""


class OptionalPort(Port):
    """An array, or None."""


class OptionalSequencePort(SequencePort):
    """A list of arrays, or None."""


OPTIONAL_PORTS = OptionalPort, OptionalSequencePort


class Ports(Protocol):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class ModelSource(Ports, Protocol):
    """A model that is one graph."""

    def write(self, inputs: dict[str, Any]) -> "dict[str, Value]":
        """The graph's outputs, for a `Value` of each input."""


def writer_of(source: ModelSource, names: Collection[str]) -> Callable[[list[Any]], "list[Value]"]:
    """The source's `write` as a segment takes it, for inputs in the order of these names."""
    return lambda given: list(source.write(dict(zip(names, given, strict=True))).values())


def by_name(
    ports: Mapping[str, Port], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments in the order of the ports."""
    if len(positional) == len(ports) and not named:
        return dict(zip(ports, positional, strict=True))
    if not positional and named.keys() == ports.keys():
        return {name: named[name] for name in ports}
    listed = ", ".join(map(repr, ports)) or "none"
    if len(positional) > len(ports):
        raise TypeError(f"{len(positional)} arguments were given; the model's inputs are {listed}")
    given = dict(zip(ports, positional, strict=False))
    for name in named:
        if name not in ports:
            raise TypeError(f"the model has no input {name!r}; its inputs are {listed}")
        if name in given:
            raise TypeError(f"the input {name!r} is given both by position and by name")
    given = {name: None for name in ports if isinstance(ports[name], OPTIONAL_PORTS)} | given
    given |= named
    if missing := [name for name in ports if name not in given]:
        raise TypeError(f"the input {missing[0]!r} is missing; the model's inputs are {listed}")
    return {name: given[name] for name in ports}


def take(name: str, obj: Any, dtype: DType | None) -> AnyArray:
    """An array that kernels can read. Only lists and numbers are converted to the port's type."""
    if type(obj) is np.ndarray and obj.dtype is dtype and obj.flags.aligned:
        return obj
    label = f"the input {name!r}"
    array = arrays.view(label, obj)
    is_untyped = type(obj) in (list, tuple, bool, int, float)
    if is_untyped and dtype is not None and np.can_cast(array.dtype, dtype, "same_kind"):
        return np.array(obj, dtype)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    types.require(label, native, types.STORED if dtype is None else (dtype,))
    if isinstance(array, Array) or (array.dtype.isnative and array.flags.aligned):
        return array
    return array.astype(native)


def take_for(name: str, obj: Any, port: Port) -> Any:
    """As `take`, for what the port holds, and with its shape checked."""
    if obj is None and isinstance(port, OPTIONAL_PORTS):
        return None
    if isinstance(port, SequencePort):
        if not isinstance(obj, list | tuple):
            raise TypeError(f"the input {name!r} is {type(obj).__name__}; it must be a list")
        return [take(name, each, port.dtype) for each in obj]
    array = take(name, obj, port.dtype)
    if port.shape is not None and not _fits(array.shape, port.shape):
        raise ValueError(
            f"the input {name!r} has shape {array.shape}; the model takes {port.shape}"
        )
    return array


def _fits(shape: tuple[int, ...], wanted: tuple[int | str | None, ...]) -> bool:
    """Exporters reuse a size's name for sizes that may differ, so names bind nothing."""
    if shape == wanted:
        return True
    pairs = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(a == b for a, b in pairs if isinstance(a, int))
