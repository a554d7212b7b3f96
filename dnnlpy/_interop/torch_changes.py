"""Notices every change to a tensor's contents.

PyTorch's version counter misses fused optimisers, writes through `.data` or NumPy, and all writes
in inference mode. So the extension watches the memory itself (`cython/snapshot.pxi`).
"""

import os
from collections.abc import Sequence

from torch import Tensor

from .._problems import torch_views
from .._runtime import loader


class Fingerprint:
    """The state of some tensors, to which it holds no reference."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [torch_views.span_bytes(tensor) if tensor.numel() else 0 for tensor in tensors]
        tracks = os.environ.get("DNNLPY_TRACK_WRITES") != "0"
        # A GPU writes to pinned memory directly, and Linux does not see that.
        may_track = [tracks and not tensor.is_pinned() for tensor in tensors]
        self._snapshot = loader.native().Snapshot(tensors, spans, may_track)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors, which have the same shapes and strides, are still in that state."""
        return bool(self._snapshot.matches(tensors))
