"""An ONNX model that has been checked, as the source of a `Model`."""

from typing import Protocol

from ..._model.source import Port
from .interface import Interface
from .nodes import Body
from .partition import steps_of


class Interfaces(Protocol):
    @property
    def stated(self) -> Interface: ...

    @property
    def inferred(self) -> Interface:
        """With more of the outputs' shapes. It may run ONNX's shape inference."""


class CheckedModel:
    """`main` is the step that takes the inputs, and gives the outputs."""

    def __init__(
        self, body: Body, names: list[str], outputs: dict[str, Port], interfaces: Interfaces
    ) -> None:
        """`names` are those of the body's inputs."""
        self.body = body
        self.inputs = dict(zip(names, body.ports, strict=True))
        self.outputs = outputs
        self.interfaces = interfaces
        self.main = steps_of(body, dict(zip(body.inputs, body.ports, strict=True)))
