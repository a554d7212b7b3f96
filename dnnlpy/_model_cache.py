"""Models on disk, by their files' content. A later process then starts without reading them.

The cache keeps a summary of each model, and a saved copy. The copy is opened only to plan a new
class of shapes, or to cut the model into steps. So the user's file may change once it is loaded.
"""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from ._interop.onnx.data_files import DataFiles
from ._interop.onnx.interface import Interfaces, KnownInterfaces
from ._model.extents import Extents
from ._model.plan_store import PlanStore, code_digest, key_of
from ._model.segment import Segment
from ._model.source import Port
from ._model.stored_weights import StoredWeights
from ._runtime import cache, mapped
from ._runtime.digests import digest_of_file


class Origin(NamedTuple):
    """Where a model comes from. A *source* is what a front end makes of that."""

    path: Path
    files: DataFiles
    options: Any  # all else that decides the source
    read: Callable[[DataFiles], Any]


class _Summary(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    recorded: tuple[str, str | None]  # its precision and algorithm
    interfaces: KnownInterfaces | None
    is_inferred: bool  # whether ONNX's shape inference has run for `interfaces`
    segment: tuple[Sequence[Extents], list[int]] | None  # `inputs` and `on_host`, if it is just one
    copy_bytes: int


def source_of(origin: Origin, infers_shapes: bool = False) -> Any:
    """From the cache, or else read and put there. Its segments keep their plans there too."""
    if (first := _key_of(origin)) is None:
        return origin.read(origin.files)
    with contextlib.suppress(OSError, ValueError):  # reading the model reports a missing file
        if listed := cache.read(first, cache.MODELS):
            name = _name_of(first, origin, pickle.loads(listed))
            if found := _stored(name, origin, infers_shapes):
                return found
    return _read_and_stored(first, origin, infers_shapes)[1]


def with_stored_plans(origin: Origin) -> Any:
    """For a front end whose saved copy would serve fewer shapes than its file does."""
    name = _key_of(origin)
    source = origin.read(origin.files)
    if name and name == _key_of(origin):
        _keep_plans(name, [source.main])
    return source


class StoredModel:
    """A source that is one segment, and whose graph is read only if something needs it."""

    def __init__(self, summary: _Summary, whole: Callable[[], Any]) -> None:
        assert summary.segment
        self.inputs, self.outputs, self.recorded = summary[:3]
        self.interfaces: Interfaces | None = summary.interfaces
        self.whole = whole = functools.cache(whole)
        inputs, on_host = summary.segment
        self.main = Segment(lambda given: whole().main.write(given), inputs, (), on_host)


def _stored(name: str, origin: Origin, infers_shapes: bool) -> Any:
    if not (entry := cache.read(key_of(name, "summary"), cache.MODELS)):
        return None
    summary: _Summary = pickle.loads(entry)
    # Mapped now, the copy outlives its eviction. Checking it can wait until it is needed.
    copy = mapped.read(key_of(name, "copy"), is_checked=not summary.segment)
    if copy is None or copy.size != summary.copy_bytes or infers_shapes > summary.is_inferred:
        return None
    if summary.segment:
        model = StoredModel(summary, functools.partial(_opened, copy, name, origin))
        _keep_plans(name, [model.main])
        return model
    from . import _saved

    source = _saved.read(copy, verify=False)
    source.recorded, source.interfaces = summary.recorded, summary.interfaces
    _keep_plans(name, source.segments if source.main else [source])
    return source


def _opened(copy: Any, name: str, origin: Origin) -> Any:
    from . import _saved

    with contextlib.suppress(ValueError):
        return _saved.read(copy)
    with contextlib.suppress(OSError, ValueError):
        if first := _key_of(origin):
            found, source = _read_and_stored(first, origin, False)
            if found == name:
                return source
    raise ValueError(
        "the cache's copy of the model is damaged, and its file has changed; load it again"
    )


def _read_and_stored(first: str, origin: Origin, infers_shapes: bool) -> tuple[str | None, Any]:
    """The source, and its name unless a file changed while it was read."""
    from . import _saved

    digests: dict[str, bytes] = {}

    def note(location: str, path: Path) -> None:
        if location not in digests:
            digests[location] = _digest_of(path)

    source = origin.read(origin.files._replace(on_find=note))
    name = key_of(first, digests)
    if name != _name_of(_key_of(origin), origin, list(digests)):
        return None, source
    # A model that the saved format cannot hold still runs.
    with contextlib.suppress(ValueError):
        if size := mapped.write(key_of(name, "copy"), functools.partial(_saved.write, source)):
            summary = _summary_of(source, infers_shapes, size)
            cache.write(key_of(name, "summary"), pickle.dumps(summary), cache.MODELS)
            cache.write(first, pickle.dumps(list(digests)), cache.MODELS)
            if summary.segment:
                _keep_plans(name, [source.main])
            else:  # every process must number the segments alike
                source = _stored(name, origin, infers_shapes) or source
    return name, source


def _summary_of(source: Any, infers_shapes: bool, copy_bytes: int) -> _Summary:
    main, interfaces = source.main, None
    if given := getattr(source, "interfaces", None):
        interfaces = KnownInterfaces(
            given.stated, given.inferred if infers_shapes else given.stated
        )
    segment = (main.inputs, main.on_host) if type(main) is Segment else None
    recorded = getattr(source, "recorded", ("float32", None))
    ports = source.inputs, source.outputs
    return _Summary(*ports, recorded, interfaces, infers_shapes, segment, copy_bytes)


def _keep_plans(name: str, parts: Sequence[Any]) -> None:
    """Each part is a segment, or a saved function, which makes its segments as it is called."""
    store = PlanStore(name, StoredWeights(name))
    for place, part in enumerate(parts):
        part.store = store.for_part(place)


def _key_of(origin: Origin) -> str | None:
    """Of all but its external data. None for what the cache does not take."""
    if sys.platform != "linux" or not os.path.isfile(origin.path):
        return None
    if origin.path.stat().st_size >= mapped.largest_entry():
        return None
    return key_of(code_digest(), _digest_of(origin.path), origin.options)


def _name_of(first: str | None, origin: Origin, locations: list[str]) -> str:
    return key_of(first, {each: _digest_of(origin.files.find(each, each)) for each in locations})


def _digest_of(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return digest_of_file(file.fileno(), blake3)
