"""An ONNX model as the source of a `Model`."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from ..._model.source import Port
from ..._primitives.arrays import require_room
from ..._problems.errors import UnsupportedError
from ..._problems.tensor import Spec
from ..._problems.types import U8
from .assembly import input_symbol
from .checked import CheckedModel
from .data_files import DataFiles
from .nodes import Symbol
from .order import needed, require_finite
from .outline import Outline, fix_sizes
from .ports import port_of
from .reader import ModelReader, Namespace, opsets_of


def read(
    content: Path | bytes | ModelProto, files: DataFiles, sizes: Mapping[Any, int]
) -> "OnnxSource":
    """The result depends on neither the message nor the files afterwards.

    `sizes` fixes some of a file's free sizes, as `fix_sizes` explains.
    """
    if isinstance(content, ModelProto):
        return OnnxSource(content, files)
    if not isinstance(content, Path | bytes):
        raise TypeError(f"source is {type(content).__name__}; it must be a path or a ModelProto")
    return OnnxSource(message_of(content, sizes), files)


def message_of(content: Path | bytes, sizes: Mapping[Any, int]) -> ModelProto:
    if isinstance(content, bytes):
        model = _parsed(content, "the model")
    else:
        require_room(Spec((size := content.stat().st_size,), U8))
        # Mapping the file spares a copy of the weights. An empty file cannot be mapped.
        model = _parsed(np.memmap(content, U8, "r").data if size else b"", str(content))
    fix_sizes(model.graph, sizes)
    return model


def _parsed(content: Any, name: str) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(content)
        return model
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{name} is truncated, or is not an ONNX model: {error}") from None


class OnnxSource(CheckedModel):
    def __init__(self, model: ModelProto, files: DataFiles) -> None:
        graph = model.graph
        if not graph.output:
            raise ValueError("the model has no outputs; it may be truncated, or not be ONNX")
        functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        if len(functions) < len(model.functions):
            raise ValueError("the model defines a function twice")
        require_finite(graph, functions)
        reader = ModelReader(functions, files)
        names = Namespace(ChainMap(), opsets_of(model.opset_import), {})

        constants = {each.name for each in graph.initializer}
        constants |= {each.values.name for each in graph.sparse_initializer}
        input_names = []
        symbols: dict[Symbol, Port] = {}
        _, read = needed(graph.node, [port.name for port in graph.output])
        for info in graph.input:
            if info.name in constants or not (info.name in read or _is_supported(info)):
                continue
            port = Port(None, None)
            with reader.noting():
                port = port_of(info)
            names.define(info.name, symbol := input_symbol(port))
            input_names.append(info.name)
            symbols[symbol] = port

        body = reader.graph(graph, names)
        body = body._replace(inputs=tuple(symbols), ports=tuple(symbols.values()))

        outputs: dict[str, Port] = {}
        for info, symbol in zip(graph.output, body.outputs, strict=True):
            name = info.name
            while name in outputs:  # a file may list one output twice
                name = f"{name}.{len(outputs)}"
            with reader.noting():
                outputs[name] = port_of(info, symbol.dtype)
        reader.raise_unsupported()
        super().__init__(body, input_names, outputs, Outline(model))


def _is_supported(info: ValueInfoProto) -> bool:
    try:
        port_of(info)
    except UnsupportedError:
        return False
    return True
