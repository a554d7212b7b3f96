"""Opens a model's file, through the front end for its format."""

import os
from typing import Any

from ._graph.graph import Value
from ._graph.settings import Settings
from ._model.extents import Extents
from ._model.model import Model
from ._model.segment import Segment
from ._model.source import ModelSource, Ports, writer_of
from ._model.steps import Step


def load(
    source: Any,
    *,
    device: Any = None,
    precision: str = "float32",
    algorithm: str | None = None,
    threads: int | None = None,
) -> Model:
    """An ONNX model or a program of `torch.export` as a `Model`.

    `source` is an `onnx.ModelProto`, an `ExportedProgram`, or the path of an ONNX or .pt2 file.
    Raises `UnsupportedError`, with all that the file has and dnnlpy lacks.
    """
    settings = Settings.parse(precision, algorithm, threads)
    return model_of(*_read(source), device, settings)


def model_of(ports: Ports, main: Step, device: Any, settings: Settings) -> Model:
    _check_if_sizes_are_fixed(ports, main)
    return Model(ports, main, device, settings)


def _read(source: Any) -> tuple[Ports, Step]:
    # Each front end needs an extra of its own.
    if _is_exported_from_torch(source):
        from ._interop import torch_export

        program = torch_export.read(source)
        return program, _segment_of(program)
    from ._interop import onnx

    found = onnx.read(source)
    return found, found.main


def _segment_of(source: ModelSource) -> Segment:
    extents = [Extents(port.shape, are_free=True) for port in source.inputs.values()]
    return Segment(writer_of(source, source.inputs), extents)


def _is_exported_from_torch(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source).lower().endswith(".pt2")
    return type(source).__module__.startswith("torch.export")


def _check_if_sizes_are_fixed(ports: Ports, main: Step) -> None:
    """Writing the graph finds what depends on shapes and types, and so reports it at load."""
    if not isinstance(main, Segment) or main.on_host:
        return
    inputs = []
    for shape, dtype in ports.inputs.values():
        extents = tuple(extent for extent in shape or () if isinstance(extent, int))
        if extents != shape or dtype is None:
            return
        inputs.append(Value(extents, dtype))
    main.write(inputs)
