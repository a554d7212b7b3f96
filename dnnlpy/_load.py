"""Opens a model's file, through the cache or the front end for its format.

A warm start needs no front end, and each needs an extra of its own, so they are imported late.
"""

import functools
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _model_cache
from ._graph.settings import Settings
from ._interop.onnx.data_files import DataFiles
from ._model.extents import Extents
from ._model.model import Model
from ._model.segment import Segment
from ._model.source import writer_of
from ._model_cache import Origin
from ._runtime import discovery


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
    _settings_for(None, precision, algorithm, threads)  # checked before a long read
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source)).absolute()
        found = source_of(path, DataFiles.beside(path), device)
    elif isinstance(source, bytes):
        raise TypeError("source is bytes; it must be a path or a ModelProto")
    else:
        found = read(source, {}, DataFiles())
    return _model_of(found, device, _settings_for(found, precision, algorithm, threads))


def unpickled(content: bytes, device: str | None, threads: int | None) -> Model:
    """Pickles name this function, so its place and its parameters may never change."""
    from ._saved.pickles import shared

    def opened() -> Model:
        source = source_of(content, DataFiles(), device)
        return _model_of(source, device, _settings_for(source, None, None, threads))

    return shared(content, (device, threads), opened)


def source_of(
    content: Path | bytes,
    files: DataFiles,
    device: Any,
    sizes: Mapping[Any, int] | None = None,
    infers_shapes: bool = False,
) -> Any:
    """What a front end gives: a model's `inputs`, its `outputs`, and its `main` step."""
    sizes = sizes or {}
    # A model in memory may have been decrypted, and must not reach the disk.
    if isinstance(content, bytes) or discovery.names_reference(device):
        return read(content, sizes, files)
    origin = Origin(content, files, sorted(sizes.items()), functools.partial(read, content, sizes))
    if _is_exported_from_torch(content) and not _is_saved(content):
        from ._interop.torch_export import RELEASE

        return _model_cache.with_stored_plans(origin._replace(options=RELEASE))
    return _model_cache.source_of(origin, infers_shapes)


def read(content: Any, sizes: Mapping[Any, int], files: DataFiles) -> Any:
    """As `source_of`, without the cache."""
    source: Any
    if _is_saved(content):
        from . import _saved

        is_file = isinstance(content, Path)
        with content.open("rb") if is_file else io.BytesIO(content) as file:
            source = _saved.read_file(file, str(content) if is_file else "the pickled model")
    elif _is_exported_from_torch(content):
        from ._interop import torch_export

        source = torch_export.read(content)
        extents = [Extents(port.shape, are_free=True) for port in source.inputs.values()]
        source.main = Segment(writer_of(source, source.inputs), extents)
    else:
        from ._interop.onnx import source as onnx_source

        source = onnx_source.read(content, files, sizes)
    _check_if_sizes_are_fixed(source)
    return source


def _model_of(source: Any, device: Any, settings: Settings) -> Model:
    if source.main is None:  # a saved function, which has a step for each kind of call
        from ._model.function import FunctionModel

        return FunctionModel(source, device, settings)
    return Model(source, source.main, device, settings)


def _settings_for(source: Any, precision: Any, algorithm: Any, threads: Any) -> Settings:
    """What is None is as the source's file records it, or else the default."""
    recorded = getattr(source, "recorded", ("float32", None))
    return Settings.parse(
        recorded[0] if precision is None else precision,
        recorded[1] if algorithm is None else algorithm,
        threads,
    )


def _is_saved(content: Any) -> bool:
    from ._saved import MAGIC, is_saved

    if isinstance(content, Path):
        with content.open("rb") as file:
            return is_saved(file.read(len(MAGIC)))
    return isinstance(content, bytes) and is_saved(content[: len(MAGIC)])


def _is_exported_from_torch(content: Any) -> bool:
    if isinstance(content, Path):
        return content.name.lower().endswith(".pt2")
    return type(content).__module__.startswith("torch.export")


def _check_if_sizes_are_fixed(source: Any) -> None:
    """Writing the graph finds what depends on shapes and types, and so reports it at load."""
    from ._graph.graph import Value

    if not isinstance(source.main, Segment) or source.main.on_host:
        return
    inputs = []
    for shape, dtype in source.inputs.values():
        extents = tuple(extent for extent in shape or () if isinstance(extent, int))
        if extents != shape or dtype is None:
            return
        inputs.append(Value(extents, dtype))
    source.main.write(inputs)
