"""From a recipe to its kernel on a device. Where that is in memory or on disk, no IR is written."""

import functools
import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..codegen._emit import KERNELS, library, program
from ..codegen._recipe import KernelRecipe
from ..codegen._signature import KernelSignature
from ..codegen._target import Target
from ..ir._pipeline import disabled_passes
from . import cache, compiler, loader, threads
from .discovery import Device

MAX_KERNELS = 256  # in memory; one that is in use lives on after it is evicted
_LOADS_FOR_A_THREAD = 4

Progress = Callable[[int, int], None]


class LoadedKernel(NamedTuple):
    handle: Any  # dpctl's
    signature: KernelSignature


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
    found = {recipe: _in_memory(key) for recipe, key in keys.items()}
    missing = [recipe for recipe, kernel in found.items() if kernel is None]
    for recipe, kernel in zip(missing, _all_stored(device, target, missing), strict=True):
        found[recipe] = kernel and _remember(keys[recipe], kernel)
    loaded = {recipe: kernel for recipe, kernel in found.items() if kernel}
    missing = [recipe for recipe in missing if recipe not in loaded]
    for done, recipe in enumerate(missing, 1):
        with _lock:  # another thread may be building the same kernel
            key = keys[recipe]
            loaded[recipe] = _in_memory(key) or _remember(key, _built(device, target, recipe))
        if on_build:
            on_build(done, len(missing))
    return loaded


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


def _all_stored(
    device: Device, target: Target, recipes: list[KernelRecipe]
) -> list[LoadedKernel | None]:
    """The driver takes about 10 ms to load a binary, so a model's are loaded side by side."""
    load = functools.partial(_stored, device, target)
    workers = min(len(recipes) // _LOADS_FOR_A_THREAD, threads.get_num_threads())
    if workers < 2:
        return list(map(load, recipes))
    from concurrent.futures import ThreadPoolExecutor  # not needed at import

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(load, recipes))


def _stored(device: Device, target: Target, recipe: KernelRecipe) -> LoadedKernel | None:
    """A recipe's entry on disk holds its kernel's signature, and the key of its binary."""
    key = _disk_key(device, target, recipe)
    if not key or (entry := cache.read(key)) is None:
        return None
    binary_key, *fields = json.loads(entry)
    signature = KernelSignature(*fields)
    handle = compiler.stored_kernel(device, binary_key, signature.name)
    return None if handle is None else LoadedKernel(handle, signature)


def _built(device: Device, target: Target, recipe: KernelRecipe) -> LoadedKernel:
    source = program([recipe.kernel], target)
    signature = KernelSignature.of(recipe.kernel)
    handle = compiler.kernel_for(device, source, signature.name)
    if key := _disk_key(device, target, recipe):
        cache.write(key, json.dumps([compiler.key_of(device, source), *signature]).encode())
    return LoadedKernel(handle, signature)


def _disk_key(device: Device, target: Target, recipe: KernelRecipe) -> str | None:
    """None for a recipe whose text could stand for another kernel in another process."""
    text = repr(recipe)
    if not text.startswith("dnnlpy.") or " at 0x" in text or "<locals>" in text:
        return None
    identity = (sources_digest(), sorted(disabled_passes()), target, text)
    return cache.RECIPE_PREFIX + compiler.key_of(device, repr(identity))


@functools.cache
def sources_digest() -> str:
    """Of all the files that have a say in a kernel's text."""
    package = Path(__file__).parents[1]
    paths = [p for part in ("_problems", "ir", "codegen") for p in (package / part).rglob("*.py")]
    digest = hashlib.sha256()
    for file in (*sorted(paths), *sorted(KERNELS.glob("*.cl"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()
