"""What an ONNX file says of its inputs, outputs and metadata, for `dnnlpy.onnxruntime`."""

from typing import Any, NamedTuple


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
