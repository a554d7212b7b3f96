"""Makes a pixel shuffle write its result channels last.

Its last reshape has to copy. Into a plain array, that copy would move two or three elements at a
time. Channels last, it moves whole vectors, and the next convolution reads them in place.
"""

from ... import _sizes as sizes
from .. import ops
from ..graph import Graph, Value
from ..rewrite import IsPrivate, rewrite
from ..views import Reshape, Transpose

_VECTOR = 16  # elements


def shuffle_channels_last(graph: Graph) -> Graph:
    return rewrite(graph, _channels_last)


def _channels_last(value: Value, is_private: IsPrivate) -> Value | None:
    if not (isinstance(value.operation, Reshape) and isinstance(value["src"].operation, Transpose)):
        return None
    blocks = value["src"]
    if not (blocks.rank > value.rank > 2 and sizes.are_same(blocks.shape[:2], value.shape[:2])):
        return None
    if not 1 < sizes.typical(blocks.shape[-1]) < _VECTOR <= sizes.typical(value.shape[1]):
        return None
    batch, channels, *spatial = value.shape
    moved = ops.transpose(blocks, [0, *range(2, blocks.rank), 1])
    merged = ops.reshape(moved, (batch, *spatial, channels))
    return ops.transpose(merged, [0, -1, *range(1, value.rank - 1)])
