"""Saved models: one file that opens with neither `onnx` nor `torch`, and runs no code.

A *source* is what a front end gives: it has the `inputs` and `outputs` of a model, and its `main`
step. Each kind of source is imported only when a file needs it.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from .._graph.settings import Settings
from .._problems.errors import UnsupportedError
from . import container
from .container import MAGIC as MAGIC
from .container import Contents
from .fields import MALFORMED, item

_DEFAULTS = Settings()


def is_saved(first_bytes: bytes) -> bool:
    """From a file's first 8 bytes. One that is cut or damaged there counts, to get its error."""
    matches = sum(a == b for a, b in zip(first_bytes, MAGIC, strict=False))
    return matches >= len(MAGIC) - 2 or 0 < matches == len(first_bytes)


def write(
    source: Any, file: BinaryIO, settings: Settings = _DEFAULTS, *, infers_shapes: bool = False
) -> str:
    """Gives the file's checksum. One model always gives the same bytes, and no weight is copied.

    `infers_shapes` runs ONNX's shape inference, for what `InferenceSession.get_outputs` reports.
    """
    return _written(source, settings, infers_shapes, file.write)


def checksum_of(source: Any, settings: Settings) -> str:
    """That of the file which `write` would give."""
    return _written(source, settings, False, lambda _: None)


def _written(source: Any, settings: Settings, infers: bool, out: Callable[[Any], object]) -> str:
    if hasattr(source, "described"):
        from . import traced

        description, tensors = traced.describe(source)
    else:
        from . import onnx_nodes

        description, tensors = onnx_nodes.describe(source, infers)
    is_default = settings.algorithm == Settings.parse(settings.precision, None).algorithm
    algorithm = None if is_default else settings.algorithm
    recorded = {"precision": settings.precision, "algorithm": algorithm}
    return container.write(Contents(description | recorded, tensors), out)


def save(source: Any, path: str | os.PathLike[str], settings: Settings) -> None:
    """Replaces the file only once the new one is whole, and on the disk."""
    target = os.path.realpath(os.fsdecode(path))
    folder, name = os.path.split(target)
    old = os.stat(target) if os.path.exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):  # a pipe or a device must not be replaced
        with open(target, "wb") as file:
            write(source, file, settings)
        return
    temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if old:
                os.chmod(temporary, stat.S_IMODE(old.st_mode))
            write(source, file, settings)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = os.fspath(path)
        raise


def read(buffer: Any, *, verify: bool = True, name: str = "the saved model") -> Any:
    """The source, whose large tensors are read-only views of the buffer.

    Without `verify`, only the description is checked against its checksum, and no weight is read.
    """
    with _explaining(name):
        return _source_of(container.view(buffer, verify))


def read_file(file: BinaryIO, name: str = "the saved model") -> Any:
    """The source, which does not depend on the file afterwards."""
    with _explaining(name):
        return _source_of(container.copy(file))


def _source_of(contents: Contents) -> Any:
    description = contents.description
    recorded = description["precision"], description["algorithm"]
    Settings.parse(*recorded)
    source: Any
    if description["kind"] == "onnx":
        from . import onnx_nodes

        source = onnx_nodes.opened(contents)
    else:
        from . import traced

        source = item(traced.SOURCES, description["kind"])(contents)
    source.recorded = recorded
    return source


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} cannot be opened: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name} cannot be opened: {error}") from None
    except MALFORMED as error:
        raise ValueError(f"{name} cannot be opened: its description is malformed") from error
