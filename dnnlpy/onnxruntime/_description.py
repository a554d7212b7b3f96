"""A model's inputs, outputs and metadata, in the words of ONNX Runtime."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._interop.onnx.element_types import TYPE_CODES, TYPE_NAMES
from .._interop.onnx.interface import Interfaces


@dataclass(frozen=True)
class NodeArg:
    """A free size is a name or None. The shape is empty for a scalar, and where it is not known."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class Description:
    def __init__(self, interfaces: Interfaces) -> None:
        self._interfaces = interfaces
        inputs, defaults, outputs, metadata = interfaces.stated
        self.inputs = [NodeArg(*each) for each in inputs]
        self.defaults = [NodeArg(*each) for each in defaults]
        self.output_names = [each.name for each in outputs]
        version = metadata["model_version"]
        self.metadata = ModelMetadata(
            dict(metadata["metadata_props"]),
            metadata["doc_string"],
            metadata["domain"],
            metadata["graph.doc_string"],
            metadata["graph.name"],
            metadata["producer_name"],
            2**63 - 1 if version is None else version,
        )

    @property
    def outputs(self) -> list[NodeArg]:
        return [NodeArg(*each) for each in self._interfaces.inferred.outputs]


def type_text_of(dtype: Any) -> str:
    if np.dtype(dtype).kind in "OUS":
        return "tensor(string)"
    code = TYPE_CODES.get(np.dtype(dtype))
    return f"tensor({TYPE_NAMES[code] if code else np.dtype(dtype).name})"
