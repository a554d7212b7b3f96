"""Lets a kernel write its result over an input that nobody reads again.

The result then needs no memory of its own, and lands in cache lines that were just read.
"""

from collections.abc import Hashable, Iterator

from .. import _sizes as sizes
from .._problems.elementwise import Elementwise
from .._problems.norm import GroupNorm, LayerNorm, Softmax
from .graph import Value
from .layout import PlacedNode, Storage

# Each reads an element of its source for the last time before it writes the result at that place.
_OVERWRITES_SOURCE = (Elementwise, Softmax, LayerNorm, GroupNorm)


def overwrite_inputs(nodes: list[PlacedNode]) -> Iterator[PlacedNode]:
    last_use = {s.memory: i for i, node in enumerate(nodes) for s in node.inputs.values()}
    written: set[Hashable] = set()
    moved: dict[Hashable, Hashable] = {}

    def renamed(storages: dict[str, Storage]) -> dict[str, Storage]:
        return {n: s._replace(memory=moved.get(s.memory, s.memory)) for n, s in storages.items()}

    for i, original in enumerate(nodes):
        node = original._replace(inputs=renamed(original.inputs))
        dst = node.results["dst"]
        if len(node.results) == 1 and _is_whole_temporary(dst):
            for storage in node.inputs.values():
                is_dead = storage.memory in written and last_use[storage.memory] == i
                if is_dead and _may_overwrite(node, storage):
                    moved[dst.memory] = storage.memory
                    last_use[storage.memory] = last_use.get(dst.memory, i)
                    break
        written.update(storage.memory for storage in node.results.values())
        yield node._replace(results=renamed(node.results))


def _is_whole_temporary(storage: Storage) -> bool:
    memory, size = storage.memory, storage.tensor.size
    return isinstance(memory, Value) and sizes.are_same(memory.size, size) and size > 0


def _may_overwrite(node: PlacedNode, storage: Storage) -> bool:
    """Every input in that memory must lie exactly where the result will."""
    dst = node.results["dst"]
    if not _is_whole_temporary(storage) or storage.tensor.dtype != dst.tensor.dtype:
        return False
    if not sizes.are_same((*storage.tensor[:2], storage.offset), (*dst.tensor[:2], dst.offset)):
        return False
    own = ("operand", "src") if isinstance(node.operation, _OVERWRITES_SOURCE) else ("operand",)
    sharing = {name: each for name, each in node.inputs.items() if each.memory is storage.memory}
    return all(name.startswith(own) and each == storage for name, each in sharing.items())
