"""Opens a model's file, through the front end for its format."""

import io
import os
from typing import Any

from . import _saved
from ._graph.graph import Value
from ._graph.settings import Settings
from ._model.extents import Extents
from ._model.model import Model
from ._model.segment import Segment
from ._model.source import ModelSource, Ports, writer_of
from ._model.steps import Step
from ._saved.unpickled import shared


def load(
    source: Any,
    *,
    device: Any = None,
    precision: str | None = None,
    algorithm: str | None = None,
    threads: int | None = None,
) -> Model:
    """An ONNX model, a program of `torch.export` or a saved model as a `Model`.

    `source` is an `onnx.ModelProto`, an `ExportedProgram`, or the path of an ONNX file, a .pt2
    file or a file of `Model.save`. `precision` is "float32" unless such a file records another.
    Raises `UnsupportedError`, with all that the file has and dnnlpy lacks.
    """
    _saved.settings_for(None, precision, algorithm, threads)  # checked before a long read
    ports, main = _read(source)
    return model_of(ports, main, device, _saved.settings_for(ports, precision, algorithm, threads))


def unpickled(content: bytes, device: str | None, threads: int | None) -> Model:
    """Pickles name this function, so its place and its parameters may never change."""

    def opened() -> Model:
        source = _saved.read_file(io.BytesIO(content), "the pickled model")
        settings = _saved.settings_for(source, None, None, threads)
        return model_of(source, source.main, device, settings)

    return shared(content, (device, threads), opened)


def model_of(ports: Ports, main: Step, device: Any, settings: Settings) -> Model:
    _check_if_sizes_are_fixed(ports, main)
    return Model(ports, main, device, settings)


def _read(source: Any) -> tuple[Ports, Step]:
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            if _saved.is_saved(file.read(len(_saved.MAGIC))):
                saved = _saved.read_file(file, os.fsdecode(source))
                return saved, saved.main
    # Each front end needs an extra of its own.
    if _is_exported_from_torch(source):
        from ._interop import torch_export

        program = torch_export.read(source)
        return program, _segment_of(program)
    from ._interop.onnx.source import read

    found = read(source)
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
