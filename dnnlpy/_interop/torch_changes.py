"""Notices that a tensor has changed, without reading all of it.

PyTorch's version counter misses fused optimisers, writes through `.data` or NumPy, and batch norm's
updates. So optimiser steps are noted here, and the extension compares or samples the contents.
"""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._problems import torch_views
from .._runtime import loader
from .torch_release import explaining_missing_names

_FUSED_STEPS = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")


class Fingerprint:
    """The state of some tensors, to which it holds no reference.

    Drop it with any of their storages: another may come to lie at the same address.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [torch_views.span_bytes(tensor) if tensor.numel() else 0 for tensor in tensors]
        self._snapshot = loader.native().Snapshot(tensors, spans)
        self.was_stepped = False
        for tensor in tensors:
            _watchers.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(self)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors, which have the same shapes and strides, are still in that state."""
        return not self.was_stepped and self._snapshot.matches(tensors)


# The fingerprints of each storage.
_watchers: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Fingerprint]] = (
    weakref.WeakKeyDictionary()
)


def _note_step(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        with contextlib.suppress(RuntimeError):  # a sparse or wrapped tensor has no storage
            for fingerprint in _watchers.get(parameter.untyped_storage(), ()):
                fingerprint.was_stepped = True


def _after_optimiser_step(optimiser: Any, *_arguments: Any) -> None:
    """Covers every `Optimizer`, also one that writes through `.data`."""
    for group in optimiser.param_groups:
        _note_step(group["params"])


def _fused_step(operator: Any, keys: Any, parameters: Any, *arguments: Any, **options: Any) -> None:
    """Covers the functional optimisers, which run no hook. The step itself is left as it is."""
    later_keys = keys & torch._C._after_ADInplaceOrView_keyset
    operator.redispatch(later_keys, parameters, *arguments, **options)
    _note_step(parameters)


@explaining_missing_names()
def _watch_optimisers() -> torch.library.Library:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    # Look up what is needed later, so that a missing name cannot break the user's training.
    _ = Tensor._version, torch._C._after_ADInplaceOrView_keyset
    untraced: Any = torch.compiler.disable
    register_optimizer_step_post_hook(untraced(_after_optimiser_step))
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in _FUSED_STEPS:
        overloads = getattr(torch.ops.aten, name)
        for operator in (overloads.default, overloads.tensor_lr):
            kernel = partial(untraced(_fused_step), operator)
            library.impl(operator, kernel, "ADInplaceOrView", with_keyset=True)
    return library  # type: ignore[no-any-return]


_library = _watch_optimisers()  # its kernels stay registered as long as it lives
