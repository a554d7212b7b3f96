"""A model's parameters as constants of the graph, for as long as they stay the same."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..._graph.graph import Value
from ..._graph.plans import Plans
from ..._primitives.shortcuts import MAX_SHORTCUTS, Shortcuts
from ..._problems import torch_views
from ..._runtime import loader
from ..torch_changes import Fingerprint

# Packing takes as long as many calls. So once several sets of weights in a row have lasted for
# fewer calls than this, the next set is not packed until it has lasted so long.
_CALLS_THAT_PAY = 8
_MAX_WASTED_PACKINGS = 3


class WeightSet:
    """One state of the weights of one instance of a model. It holds no tensor."""

    def __init__(self, tensors: Sequence[Tensor], unpacked_calls: int) -> None:
        views = [torch_views.view("a weight of the compiled model", tensor) for tensor in tensors]
        self.values = [Value(view.shape, view.dtype) for view in views]
        for value in self.values:
            value.is_constant = True
        self.fingerprint = Fingerprint(tensors)
        self.places = [(id(t.untyped_storage()), t.storage_offset()) for t in tensors]
        self.finalizers: list[Any] = []
        self.plans = Plans()
        self.shortcuts = Shortcuts(MAX_SHORTCUTS)
        self.calls = 0
        self._unpacked_calls = unpacked_calls

    @property
    def is_packed(self) -> bool:
        return self.calls > self._unpacked_calls

    @contextlib.contextmanager
    def readable(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Within this context, the constants are views of the tensors.

        They must not outlive the call, since PyTorch may then move the memory.
        """
        try:
            for value, tensor in zip(self.values, tensors, strict=True):
                value.data = torch_views.view("a weight of the compiled model", tensor)
            yield
        finally:
            for value in self.values:
                value.data = None


class WeightSets:
    """The `WeightSet`s of one piece of a graph.

    All instances of a module's class share the graph.
    """

    def __init__(self) -> None:
        self._sets: dict[bytes, WeightSet] = {}
        self._wasted_packings = 0

    def current(self, tensors: Sequence[Tensor]) -> WeightSet:
        key = loader.native().identities(tensors)
        found = self._sets.get(key)
        if found is None or not found.fingerprint.matches(tensors):
            found = self._renew(key, tensors)
        found.calls += 1
        return found

    def _renew(self, key: bytes, tensors: Sequence[Tensor]) -> WeightSet:
        self._drop(key)
        waits = self._wasted_packings >= _MAX_WASTED_PACKINGS
        new = WeightSet(tensors, _CALLS_THAT_PAY if waits else 0)
        for other_key, other in list(self._sets.items()):
            if other.places == new.places:  # new tensor objects on the same memory
                self._drop(other_key)
        new.finalizers += [
            weakref.ref(tensor.untyped_storage(), lambda _: self._drop(key)) for tensor in tensors
        ]
        self._sets[key] = new
        return new

    def _drop(self, key: bytes) -> None:
        if (old := self._sets.pop(key, None)) is not None:
            self._wasted_packings = self._wasted_packings + 1 if old.calls < _CALLS_THAT_PAY else 0
