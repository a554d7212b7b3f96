"""A model's inputs, outputs and metadata, in the words of ONNX Runtime."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import (
    GraphProto,
    ModelProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    shape_inference,
)

from .._graph.graph import SMALL

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input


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
    def __init__(self, model: ModelProto) -> None:
        """It takes the large weights out of `model`, and keeps the rest to infer shapes from."""
        graph = model.graph
        stored = {each.name for each in graph.initializer}
        stored |= {each.values.name for each in graph.sparse_initializer}
        self.inputs = [_argument(info) for info in graph.input if info.name not in stored]
        self.defaults = [
            _argument(info)
            for info in graph.input
            if info.name in stored and model.ir_version >= _FIRST_IR_WITH_DEFAULTS
        ]
        self.output_names = [info.name for info in graph.output]
        self.metadata = ModelMetadata(
            {entry.key: entry.value for entry in model.metadata_props},
            model.doc_string,
            model.domain,
            graph.doc_string,
            graph.name,
            model.producer_name,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
        )
        for tensor in _tensors(graph):
            for name in _DATA_FIELDS if math.prod(tensor.dims) > SMALL else ():
                tensor.ClearField(name)
        self._outline: bytes = model.SerializeToString()

    @functools.cached_property
    def outputs(self) -> list[NodeArg]:
        """With what ONNX's shape inference adds to the file's own statement."""
        stated = ModelProto.FromString(self._outline).graph
        try:
            inferred = shape_inference.infer_shapes(self._outline).graph
        except shape_inference.InferenceError:
            inferred = stated
        infos = (*stated.input, *stated.output, *stated.value_info)
        names = {size for info in infos for size in _shape(info.type)}
        return [
            NodeArg(each.name, each.type, [_named(size, names) for size in each.shape])
            for each in map(_argument, inferred.output)
        ]


def fix_sizes(graph: GraphProto, sizes: Mapping[tuple[str, str], int]) -> None:
    """Each key is a field of an input's dimension, and the text that it must have."""
    for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
        for (field, text), size in sizes.items():
            if not dim.HasField("dim_value") and getattr(dim, field) == text:
                dim.dim_value = size


def type_text(element_type: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element_type).lower()})"


def type_text_of(dtype: Any) -> str:
    return type_text(helper.np_dtype_to_tensor_dtype(dtype))


def _named(size: int | str | None, names: set[Any]) -> int | str | None:
    """Shape inference invents names, which ONNX Runtime does not show."""
    return size if isinstance(size, int) or size in names else None


def _argument(info: ValueInfoProto) -> NodeArg:
    return NodeArg(info.name, _type(info.type), _shape(info.type))


def _type(stated: TypeProto) -> str:
    if stated.HasField("sequence_type"):
        return f"seq({_type(stated.sequence_type.elem_type)})"
    if stated.HasField("optional_type"):
        return f"optional({_type(stated.optional_type.elem_type)})"
    return type_text(stated.tensor_type.elem_type)


def _shape(stated: TypeProto) -> list[int | str | None]:
    held = stated.optional_type.elem_type if stated.HasField("optional_type") else stated
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in held.tensor_type.shape.dim
    ]


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)
