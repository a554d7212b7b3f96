"""An ONNX model that has been checked, as the source of a `Model`."""

from ..._model.source import Port
from .interface import Interfaces
from .nodes import Body
from .partition import steps_of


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
        self.main, self.segments = steps_of(body, dict(zip(body.inputs, body.ports, strict=True)))
