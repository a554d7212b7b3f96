"""Inputs and outputs in a description."""

from collections.abc import Mapping
from typing import Any

from .._model.source import OptionalPort, OptionalSequencePort, Port, SequencePort
from .container import TYPES
from .fields import item, natural, text, typed

_KINDS: dict[str, type[Port]] = {
    "tensor": Port,
    "sequence": SequencePort,
    "optional": OptionalPort,
    "optional sequence": OptionalSequencePort,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


def port_field(port: Port) -> list[Any]:
    return [_KIND_NAMES[type(port)], None if port.dtype is None else port.dtype.name, port.shape]


def port_of(field: Any) -> Port:
    kind, dtype, shape = field
    return item(_KINDS, kind)(
        None if shape is None else shape_of(shape), None if dtype is None else item(TYPES, dtype)
    )


def shape_of(field: Any) -> tuple[int | str | None, ...]:
    return tuple(n if n is None or type(n) is str else natural(n) for n in typed(list, field))


def ports_field(ports: Mapping[str, Port]) -> list[Any]:
    return [[name, port_field(port)] for name, port in ports.items()]


def ports_of(field: Any) -> dict[str, Port]:
    ports = {text(name): port_of(port) for name, port in field}
    if len(ports) != len(field):
        raise ValueError("two of its inputs or outputs have one name")
    return ports
