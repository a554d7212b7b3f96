"""From a recipe to its kernel on a device. Where that is in memory or on disk, no IR is written.

A warm start comes through `restored` and `dispatcher`, which import nothing that writes kernels.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..codegen._libraries import library
from ..codegen._signature import KernelSignature
from . import cache, compiler, loader, threads, work_function
from .compiler import Stored
from .discovery import Device

if TYPE_CHECKING:
    from ..codegen._recipe import KernelRecipe
    from ..codegen._target import Target

MAX_KERNELS = 256  # in memory; one that is in use lives on after it is evicted
_BUILDS_FOR_A_BUILDER = 3
_BUILDS_OF_A_MODEL = 12  # a guess, for when it has not been planned yet

Progress = Callable[[int, int], None]


class LoadedKernel(NamedTuple):
    handle: Any  # a `WorkFunction`, or else dpctl's kernel
    signature: KernelSignature
    stored: Stored  # for `restored`


_kernels: OrderedDict[Hashable, LoadedKernel] = OrderedDict()
# It keeps two threads from building the same kernel. A finalizer may call in while it is held.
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
    if missing := {recipe: key for recipe, key in keys.items() if recipe not in loaded}:
        with _lock, contextlib.closing(_built(device, target, missing)) as built:
            for done, (recipe, kernel) in enumerate(built, 1):
                loaded[recipe] = _remember(keys[recipe], kernel)
                if on_build:
                    on_build(done, len(missing))
    return loaded


def expect_builds(device: Device) -> None:
    """For a caller that is about to plan a model. If the cache is empty, builders start now."""
    if _dispatcher.cache_info().currsize:
        return
    # Every program needs the dispatcher, so a cache without it has nothing for this device.
    if cache.read(compiler.key_of(device, compiler.digest_of(_dispatcher_source()))) is None:
        compiler.hire_builders(device, _builders_for(_BUILDS_OF_A_MODEL))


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
    return compiler.kernel_for(device, _dispatcher_source(), "dispatcher")


def _dispatcher_source() -> str:
    return "\n".join(map(library, ("cpu.cl", "cpu_dispatcher.cl")))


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
    return compiler.from_disk(device, stored[0], functools.partial(_loaded, device, stored))


def _loaded(device: Device, stored: Stored, binary: bytes) -> LoadedKernel:
    signature = KernelSignature(*stored[1:])
    handle = None
    if signature.takes_addresses and compiler.compiles_for_x86(device):
        handle = work_function.mapped(binary, f"{signature.name}_work")
    return LoadedKernel(handle or compiler.load(device, signature.name, binary), signature, stored)


def _built(
    device: Device, target: Target, keys: Mapping[KernelRecipe, Hashable]
) -> Generator[tuple[KernelRecipe, LoadedKernel]]:
    """Writes each recipe's text, and builds those that the disk lacks, in any order."""
    from . import recipes

    found: list[tuple[KernelRecipe, LoadedKernel]] = []
    writers: dict[str, list[KernelRecipe]] = {}  # two recipes may give the same text
    finished: dict[str, LoadedKernel] = {}

    def jobs() -> Iterator[compiler.Job]:
        for number, (recipe, key) in enumerate(keys.items()):
            if kernel := _in_memory(key):  # another thread has just built it
                found.append((recipe, kernel))
                continue
            source, stored = recipes.written(device, target, recipe)
            if kernel := _from_disk(device, stored):
                found.append((recipe, kernel))
            elif source in writers:
                writers[source].append(recipe)
            else:
                writers[source] = [recipe]
                compiler.hire_builders(device, _builders_for(len(keys) - number))
                yield compiler.Job(source, stored[1], functools.partial(_loaded, device, stored))

    for job, kernel in compiler.built(device, jobs()):
        finished[job.source] = kernel
        yield writers[job.source][0], kernel
    yield from found
    yield from ((recipe, finished[text]) for text, same in writers.items() for recipe in same[1:])


def _builders_for(builds: int) -> int:
    """The caller compiles too. Starting a builder costs about as much as one build."""
    if builds < 2 * _BUILDS_FOR_A_BUILDER:
        return 0
    return min(threads.core_limit() - 1, builds // _BUILDS_FOR_A_BUILDER)
