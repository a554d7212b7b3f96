"""What an ONNX file says of its inputs, outputs and metadata, for `dnnlpy.onnxruntime`."""

from typing import Any, NamedTuple, Protocol


class Argument(NamedTuple):
    """A free size is a name or None. The shape is empty for a scalar, and where it is not known."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


class Interface(NamedTuple):
    inputs: list[Argument]  # with those that no node reads
    defaults: list[Argument]  # the inputs that have an initializer
    outputs: list[Argument]
    metadata: dict[str, Any]  # by the names of `ModelProto`'s fields


class Interfaces(Protocol):
    @property
    def stated(self) -> Interface: ...

    @property
    def inferred(self) -> Interface:
        """With more of the outputs' shapes. It may run ONNX's shape inference."""


class KnownInterfaces(NamedTuple):
    stated: Interface
    inferred: Interface
