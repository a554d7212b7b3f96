"""A model without its weights: enough to describe its interface, and to infer its shapes."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, shape_inference

from ..._graph.graph import SMALL
from .interface import Argument, Interface

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input


class Outline:
    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        stored = {each.name for each in graph.initializer}
        stored |= {each.values.name for each in graph.sparse_initializer}
        has_defaults = model.ir_version >= _FIRST_IR_WITH_DEFAULTS
        self.stated = Interface(
            [_argument(info) for info in graph.input if info.name not in stored],
            [_argument(info) for info in graph.input if info.name in stored and has_defaults],
            [_argument(info) for info in graph.output],
            _metadata(model),
        )
        self._message: bytes = _without_weights(model).SerializeToString()

    @functools.cached_property
    def inferred(self) -> Interface:
        """With what ONNX's shape inference adds to the file's own statement of its outputs."""
        stated = ModelProto.FromString(self._message).graph
        try:
            inferred = shape_inference.infer_shapes(self._message).graph
        except shape_inference.InferenceError:
            inferred = stated
        infos = (*stated.input, *stated.output, *stated.value_info)
        names = {size for info in infos for size in _shape(info.type)}
        outputs = [
            each._replace(shape=[_named(size, names) for size in each.shape])
            for each in map(_argument, inferred.output)
        ]
        return self.stated._replace(outputs=outputs)


def fix_sizes(graph: GraphProto, sizes: Mapping[tuple[str, str], int]) -> None:
    """Each key is a field of an input's dimension, and the text that it must have."""
    for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
        for (field, text), size in sizes.items():
            if not dim.HasField("dim_value") and getattr(dim, field) == text:
                dim.dim_value = size


def text_of(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not valid UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _metadata(model: ModelProto) -> dict[str, Any]:
    return {
        "metadata_props": {text_of(e.key): text_of(e.value) for e in model.metadata_props},
        "model_version": model.model_version if model.HasField("model_version") else None,
        "doc_string": text_of(model.doc_string),
        "domain": text_of(model.domain),
        "producer_name": text_of(model.producer_name),
        "graph.doc_string": text_of(model.graph.doc_string),
        "graph.name": text_of(model.graph.name),
    }


def _without_weights(model: ModelProto) -> ModelProto:
    outline = ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for field in ("input", "output", "value_info", "node", "sparse_initializer"):
        getattr(outline.graph, field).extend(getattr(model.graph, field))
    for tensor in _tensors(outline.graph):
        for name in _DATA_FIELDS if math.prod(tensor.dims) > SMALL else ():
            tensor.ClearField(name)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > SMALL:
            name = text_of(tensor.name)
            tensor = TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
        outline.graph.initializer.append(tensor)
    return outline


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _named(size: int | str | None, names: set[Any]) -> int | str | None:
    """Shape inference invents names, which ONNX Runtime does not show."""
    return size if isinstance(size, int) or size in names else None


def _argument(info: ValueInfoProto) -> Argument:
    return Argument(text_of(info.name), _type(info.type), _shape(info.type))


def _type(stated: TypeProto) -> str:
    if stated.HasField("sequence_type"):
        return f"seq({_type(stated.sequence_type.elem_type)})"
    if stated.HasField("optional_type"):
        return f"optional({_type(stated.optional_type.elem_type)})"
    code = stated.tensor_type.elem_type
    is_known = code in TensorProto.DataType.values()
    return f"tensor({TensorProto.DataType.Name(code).lower() if is_known else code})"


def _shape(stated: TypeProto) -> list[int | str | None]:
    held = stated.optional_type.elem_type if stated.HasField("optional_type") else stated
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else text_of(dim.dim_param) or None
        for dim in held.tensor_type.shape.dim
    ]
