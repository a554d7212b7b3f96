"""Opens a model's file, through the front end for its format."""

import os
from typing import Any

from ._graph.graph import Value
from ._graph.settings import Settings
from ._model.model import Model
from ._model.source import ModelSource


def load(
    source: Any, *, device: Any = None, precision: str = "float32", algorithm: str | None = None
) -> Model:
    """An ONNX model or a program of `torch.export` as a `Model`.

    `source` is an `onnx.ModelProto`, an `ExportedProgram`, or the path of an ONNX or .pt2 file.
    Raises `UnsupportedError`, with all that the file has and dnnlpy lacks.
    """
    # Each front end needs an extra of its own.
    if _is_exported_from_torch(source):
        from ._interop.torch_export import read
    else:
        from ._interop.onnx import read

    settings = Settings.parse(precision, algorithm)
    found = read(source)
    _check_if_sizes_are_fixed(found)
    return Model(found, device, settings)


def _is_exported_from_torch(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source).lower().endswith(".pt2")
    return type(source).__module__.startswith("torch.export")


def _check_if_sizes_are_fixed(source: ModelSource) -> None:
    """Writing the graph finds what depends on shapes and types, and so reports it at load."""
    inputs = {}
    for name, (shape, dtype) in source.inputs.items():
        extents = tuple(extent for extent in shape or () if isinstance(extent, int))
        if extents != shape or dtype is None or name in source.host_inputs:
            return
        inputs[name] = Value(extents, dtype)
    source.write(inputs)
