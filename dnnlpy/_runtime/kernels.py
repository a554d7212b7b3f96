"""From a recipe to its kernel on a device. Where that is in memory or on disk, no IR is written.

A warm start comes through `restored` and `dispatcher`, which import nothing that writes kernels.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..codegen._libraries import library
from ..codegen._signature import KernelSignature
from . import compiler, loader
from .compiler import Stored
from .discovery import Device

if TYPE_CHECKING:
    from ..codegen._recipe import KernelRecipe
    from ..codegen._target import Target

MAX_KERNELS = 256  # in memory; one that is in use lives on after it is evicted

Progress = Callable[[int, int], None]


class LoadedKernel(NamedTuple):
    handle: Any  # dpctl's
    signature: KernelSignature
    stored: Stored  # for `restored`


_kernels: OrderedDict[Hashable, LoadedKernel] = OrderedDict()
# Builds do not run faster side by side. A finalizer may call in while its thread holds this.
_lock = threading.RLock()


def load_all(
    device: Device,
    target: Target,
    recipes: Iterable[KernelRecipe],
    on_build: Progress | None = None,
) -> dict[KernelRecipe, LoadedKernel]:
    """`on_build(done, total)` counts the kernels that are neither in memory nor on disk."""
    loader.require_unforked()
    target = replace(target, compute_units=1)  # no kernel's text depends on their number
    keys = {recipe: (device._stream, device._takes_spirv, target, recipe) for recipe in recipes}
    loaded = {}
    for recipe, key in keys.items():
        if kernel := _in_memory(key) or _noted(device, target, recipe):
            loaded[recipe] = _remember(key, kernel)
    missing = [recipe for recipe in keys if recipe not in loaded]
    for done, recipe in enumerate(missing, 1):
        with _lock:  # another thread may be building the same kernel
            key = keys[recipe]
            loaded[recipe] = _in_memory(key) or _remember(key, _built(device, target, recipe))
        if on_build:
            on_build(done, len(missing))
    return loaded


def restored(device: Device, stored: Sequence[Stored]) -> list[LoadedKernel] | None:
    """The kernels that some process has loaded before. None if the disk lacks any of them."""
    loader.require_unforked()
    loaded = {}
    for each in dict.fromkeys(stored):
        key = (device._stream, device._takes_spirv, each)
        if (kernel := _in_memory(key) or _from_disk(device, each)) is None:
            return None
        loaded[each] = _remember(key, kernel)
    return [loaded[each] for each in stored]


def dispatcher(device: Device) -> Any:
    """The kernel that calls all of a program's CPU kernels in one launch, if the device has one."""
    return _dispatcher(device) if compiler.compiles_for_x86(device) else None


@functools.cache
def _dispatcher(device: Device) -> Any:
    source = "\n".join(map(library, ("cpu.cl", "cpu_dispatcher.cl")))
    return compiler.kernel_for(device, source, "dispatcher")


def _in_memory(key: Hashable) -> LoadedKernel | None:
    with _lock:
        if kernel := _kernels.get(key):
            compiler.counts["hits"] += 1
            _kernels.move_to_end(key)
        return kernel


def _remember(key: Hashable, kernel: LoadedKernel) -> LoadedKernel:
    with _lock:
        _kernels[key] = kernel
        if len(_kernels) > MAX_KERNELS:
            _kernels.popitem(last=False)
    return kernel


def _noted(device: Device, target: Target, recipe: KernelRecipe) -> LoadedKernel | None:
    from . import recipes

    stored = recipes.noted(device, target, recipe)
    return _from_disk(device, stored) if stored else None


def _from_disk(device: Device, stored: Stored) -> LoadedKernel | None:
    signature = KernelSignature(*stored[1:])
    handle = compiler.stored_kernel(device, stored[0], signature.name)
    return None if handle is None else LoadedKernel(handle, signature, stored)


def _built(device: Device, target: Target, recipe: KernelRecipe) -> LoadedKernel:
    from . import recipes

    source, stored = recipes.written(device, target, recipe)
    signature = KernelSignature(*stored[1:])
    return LoadedKernel(compiler.kernel_for(device, source, signature.name), signature, stored)
