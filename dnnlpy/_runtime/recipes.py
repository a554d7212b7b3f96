"""Writes a recipe's kernel as OpenCL C, and notes on disk which text that gave."""

import contextlib
import functools
import gc
import json
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from ..codegen._emit import program
from ..codegen._libraries import KERNELS
from ..codegen._recipe import KernelRecipe
from ..codegen._signature import KernelSignature
from ..codegen._target import Target
from ..ir._pipeline import disabled_passes
from . import cache, compiler
from .compiler import Stored
from .discovery import Device


def noted(device: Device, target: Target, recipe: KernelRecipe) -> Stored | None:
    """The recipe's kernel, if some process has written it before."""
    key = _key(device, target, recipe)
    if not key or (entry := cache.read(key)) is None:
        return None
    return _plain(json.loads(entry))


def written(device: Device, target: Target, recipe: KernelRecipe) -> tuple[str, Stored]:
    """The kernel's text, and the name that its binary has once it is built."""
    with _without_collections():
        source = program([recipe.kernel], target)
    stored = _plain([compiler.digest_of(source), *KernelSignature.of(recipe.kernel)])
    if key := _key(device, target, recipe):
        cache.write(key, json.dumps(stored).encode())
    return source, stored


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The passes make many nodes that soon go again. Looking for cycles in them costs a fifth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _plain(fields: list[object]) -> Stored:
    return tuple(tuple(field) if isinstance(field, list) else field for field in fields)


def _key(device: Device, target: Target, recipe: KernelRecipe) -> str | None:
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
    digest = blake3()
    for file in (*sorted(paths), *sorted(KERNELS.glob("*.cl"))):
        digest.update(file.read_bytes())
    return digest.hexdigest()
