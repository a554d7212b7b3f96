"""Notices that a tensor has changed, without reading all of it.

PyTorch's version counter misses fused optimisers, writes through `.data` or NumPy, and batch norm's
updates. So optimiser steps are counted here, and the contents are compared or sampled.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._problems import torch_views, types
from .torch_release import explaining_missing_names

_COMPARED_WHOLE = 64 * 1024  # bytes; a larger tensor is sampled
_SAMPLES = 32
_SAMPLE_BYTES = 64
_FUSED_STEPS = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")

# How many optimiser steps have written each storage since `fingerprint` first saw it.
_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def fingerprint(tensor: Tensor) -> Hashable:
    """A value that differs once the tensor has changed. It holds no reference to the tensor.

    Compare only those of one storage: another may come to lie at the same address.
    """
    storage = tensor.untyped_storage()
    if not storage.nbytes():  # sharded training frees a parameter's memory between its uses
        return None
    version = 0 if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, _steps.setdefault(storage, 0), _contents(tensor)


def _contents(tensor: Tensor) -> bytes:
    size = torch_views.span_bytes(tensor)
    if size <= _COMPARED_WHOLE:
        return ctypes.string_at(tensor.data_ptr(), size)
    # The last sample is taken separately, so that it ends at the tensor's last byte.
    step = (size - _SAMPLE_BYTES) // (_SAMPLES - 1)
    memory = torch_views.memory_of(tensor)
    spaced = np.ndarray((_SAMPLES - 1, _SAMPLE_BYTES), types.U8, memory, 0, (step, 1))
    return spaced.tobytes() + bytes(memory[size - _SAMPLE_BYTES : size])


def _count_step(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        with contextlib.suppress(RuntimeError):  # a sparse or wrapped tensor has no storage
            if (storage := parameter.untyped_storage()) in _steps:
                _steps[storage] += 1


def _after_optimiser_step(optimiser: Any, *_arguments: Any) -> None:
    """Covers every `Optimizer`, also one that writes through `.data`."""
    for group in optimiser.param_groups:
        _count_step(group["params"])


def _fused_step(operator: Any, keys: Any, parameters: Any, *arguments: Any, **options: Any) -> None:
    """Covers the functional optimisers, which run no hook. The step itself is left as it is."""
    later_keys = keys & torch._C._after_ADInplaceOrView_keyset
    operator.redispatch(later_keys, parameters, *arguments, **options)
    _count_step(parameters)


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
