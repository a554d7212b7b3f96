"""Elements that are picked by tensors of indices."""

import math
from functools import reduce
from typing import Any

from ...._graph import ops
from ...._graph.graph import Value
from .common import Expected, add, require, translates


@translates("embedding")
def _embedding(out: Expected, table: Value, indices: Value, *_: Any) -> Value:
    return ops.gather(table, indices, 0, negative=False)


@translates("index_select")
def _index_select(out: Expected, x: Value, dim: int, indices: Value) -> Value:
    return ops.gather(x, indices, dim, negative=False)


@translates("gather")
def _gather(out: Expected, x: Value, dim: int, indices: Value, _: bool) -> Value:
    return ops.gather(x, indices, dim, elements=True, negative=False)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(out: Expected, x: Value, indices: list[Value | None]) -> Value:
    """NumPy's advanced indexing: the indexed axes become one, which one gather then reads."""
    picks = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype.kind == "i" for each in picks.values()), "indices, and no mask")
    first = min(picks)
    if len(picks) == 1:
        return ops.gather(x, picks[first], first)
    offsets = []
    for axis, each in picks.items():
        stride = math.prod(x.shape[later] for later in picks if later > axis)
        # Looking an offset up also checks the index, and counts a negative one from the end.
        offsets.append(ops.gather(ops.arange(x.shape[axis], 0, stride), each, 0))
    are_adjacent = max(picks) - first + 1 == len(picks)
    before = list(range(first)) if are_adjacent else []
    after = [axis for axis in range(x.rank) if axis not in picks and axis not in before]
    merged = ops.reshape(
        ops.transpose(x, [*before, *picks, *after]),
        [*(x.shape[axis] for axis in before), -1, *(x.shape[axis] for axis in after)],
    )
    return ops.gather(merged, reduce(add, offsets), len(before))
