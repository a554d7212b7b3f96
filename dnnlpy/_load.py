"""Opens a model's file, through the front end for its format."""

from typing import Any

from ._graph.graph import Value
from ._graph.settings import Settings
from ._model.model import Model
from ._model.source import ModelSource


def load(
    source: Any, *, device: Any = None, precision: str = "float32", algorithm: str | None = None
) -> Model:
    """An ONNX file, given by its path or as an `onnx.ModelProto`, as a `Model`.

    Raises `UnsupportedError`, with all that the file has and dnnlpy lacks.
    """
    from ._interop.onnx import read  # it needs the `onnx` extra

    settings = Settings.parse(precision, algorithm)
    found = read(source)
    _check_if_sizes_are_fixed(found)
    return Model(found, device, settings)


def _check_if_sizes_are_fixed(source: ModelSource) -> None:
    """Writing the graph finds what depends on shapes and types, and so reports it at load."""
    inputs = {}
    for name, (shape, dtype) in source.inputs.items():
        extents = tuple(extent for extent in shape or () if isinstance(extent, int))
        if extents != shape or dtype is None or name in source.host_inputs:
            return
        inputs[name] = Value(extents, dtype)
    source.write(inputs)
