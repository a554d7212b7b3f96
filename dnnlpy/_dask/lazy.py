"""Dask arrays made of our own tasks, with Dask's query planning on or off.

The tasks are written only when Dask needs them, so making an array costs nothing for each chunk.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.array
import dask.base
import dask.highlevelgraph
import numpy as np

from .._runtime import discovery

# Dask is only partly annotated.
da: Any = dask.array
tokenize: Any = dask.base.tokenize
_graphs: Any = dask.highlevelgraph

Tasks = dict[Any, Any]
Chunks = tuple[tuple[int, ...], ...]
# Takes the names of the new array and of its inputs. It must be picklable.
TaskWriter = Callable[..., Tasks]


def sized_array(name: str, obj: Any) -> Any:
    """A Dask collection as an array whose chunks have known sizes."""
    array = da.asanyarray(obj)
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return array


def device_name(device: Any) -> str | None:
    """Only a name can travel to another process, whose devices may differ from ours."""
    if isinstance(device, str) and dask.config.get("scheduler", None) == "dask.distributed":
        return device
    found = None if device is None else discovery.resolve(device)
    return found.filter if found and not isinstance(device, str) else device


def lazy_array(
    label: str, options: Any, write: TaskWriter, inputs: Sequence[Any], chunks: Chunks, dtype: Any
) -> Any:
    """The array whose chunks `write` computes. `options` must hold all that `write` depends on."""
    meta = np.empty((0,) * len(chunks), dtype)
    token = tokenize(options, chunks, meta.dtype.name, [array.name for array in inputs])
    if hasattr(inputs[0], "expr"):
        from .expression import planned_array

        return planned_array(label, token, write, inputs, chunks, meta)
    name = f"{label}-{token}"
    layer = _DeferredLayer(functools.partial(write, name, *(array.name for array in inputs)))
    graph = _graphs.HighLevelGraph.from_collections(name, layer, dependencies=inputs)
    return da.Array(graph, name, chunks, meta=meta)


class _DeferredLayer(dask.highlevelgraph.Layer):
    def __init__(self, write: Callable[[], Tasks]) -> None:
        super().__init__()
        self._write = write

    @functools.cached_property
    def _tasks(self) -> Tasks:
        return self._write()

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> Any:
        return self._tasks.keys()

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)
