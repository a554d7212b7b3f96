"""An ONNX model as the source of a `Model`."""

import os
from collections import ChainMap
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from ..._graph.graph import SMALL, Value
from ..._model.source import ModelSource, Port
from ..._primitives.arrays import require_room
from ..._problems.errors import UnsupportedError
from ..._problems.tensor import Spec
from ..._problems.types import U8, DType
from .host import ancestors, origin_of_input
from .nodes import Symbol
from .order import needed, require_finite
from .reader import ModelReader, Namespace, opsets_of
from .tensors import Folders, element_type
from .writer import write_body


def read(source: str | os.PathLike[str] | ModelProto) -> ModelSource:
    """The result depends on neither the message nor the files afterwards."""
    if isinstance(source, ModelProto):
        return OnnxSource(source, ())
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is {type(source).__name__}; it must be a path or a ModelProto")
    path = Path(source)
    require_room(Spec((path.stat().st_size,), U8))
    try:
        # Mapping the file spares a copy of the weights.
        model = ModelProto.FromString(np.memmap(path, U8, "r").data)
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{path} is truncated, or is not an ONNX model: {error}") from None
    return OnnxSource(model, (path.parent.resolve(), path.resolve().parent))


class OnnxSource:
    def __init__(self, model: ModelProto, folders: Folders) -> None:
        graph = model.graph
        if not graph.output:
            raise ValueError("the model has no outputs; it may be truncated, or not be ONNX")
        functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        if len(functions) < len(model.functions):
            raise ValueError("the model defines a function twice")
        require_finite(graph, functions)
        reader = ModelReader(functions, folders)
        names = Namespace(ChainMap(), opsets_of(model.opset_import), {})

        constants = {each.name for each in graph.initializer}
        constants |= {each.values.name for each in graph.sparse_initializer}
        self.inputs: dict[str, Port] = {}
        self._symbols: dict[str, Symbol] = {}
        _, read = needed(graph.node, [port.name for port in graph.output])
        for info in graph.input:
            if info.name in constants or not (info.name in read or _is_supported(info)):
                continue
            symbol = self._symbols[info.name] = Symbol()
            names.define(info.name, symbol)
            with reader.noting():
                port = self.inputs[info.name] = _port(info, None)
                symbol.dtype = port.dtype
                symbol.origin = origin_of_input(port.shape)

        self._body = reader.graph(graph, names)

        self.outputs: dict[str, Port] = {}
        for info, symbol in zip(graph.output, self._body.outputs, strict=True):
            name = info.name
            while name in self.outputs:  # a file may list one output twice
                name = f"{name}.{len(self.outputs)}"
            with reader.noting():
                self.outputs[name] = _port(info, symbol.dtype)
        reader.raise_unsupported()
        on_host = ancestors(reader.on_host)
        self.host_inputs = frozenset(name for name in self.inputs if self._symbols[name] in on_host)

    def write(self, inputs: dict[str, Value]) -> dict[str, Value]:
        for name in self.host_inputs:
            if inputs[name].size > SMALL:
                raise UnsupportedError(f"a shape depends on the data in the input {name!r}")
        values = {symbol: inputs[name] for name, symbol in self._symbols.items()}
        return dict(zip(self.outputs, write_body(self._body, values), strict=True))


def _is_supported(info: ValueInfoProto) -> bool:
    try:
        _port(info, None)
    except UnsupportedError:
        return False
    return True


def _port(info: ValueInfoProto, inferred: DType | None) -> Port:
    """The type that follows from the nodes wins over one that the file states."""
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"an input or output of {kind.replace('_', ' ')}")
    tensor = info.type.tensor_type
    stated = element_type(tensor.elem_type) if tensor.elem_type else None
    dtype = inferred or stated
    if not info.name:
        raise ValueError("an input or an output of the model has no name")
    if not tensor.HasField("shape"):
        return Port(None, dtype)
    # Some exporters write -1 or "?" for a free size that has no name.
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in ("", "?") else None)
        for dim in tensor.shape.dim
    )
    return Port(shape, dtype)
