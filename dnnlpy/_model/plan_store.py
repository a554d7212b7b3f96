"""A model's plans on disk, so that a later process neither plans nor packs."""

import functools
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from blake3 import blake3

from .._graph.plans import Numbers
from .._graph.runnable import Outline, RunnableGraph, values_within
from .._runtime import cache, compiler, discovery, kernels, loader
from .._runtime.discovery import Device
from .._runtime.program import Blueprint, Program
from ..codegen._libraries import KERNELS
from ..tuning._revision import chooser, user_stamp
from .stored_weights import StoredWeights

_CLASSES_OF_A_KIND = 16  # a call that is in none of them has to read them all

counts: Counter[str] = Counter()  # of the plans that were "found", "stored" or "lost"


class _Entry(NamedTuple):
    """It is a pickle, which is as safe as the kernels are: nobody else can write either."""

    numbers: Numbers  # of the call that it was planned for
    outline: Outline
    notes: Any
    blueprint: Blueprint  # with its kernels and constants as they are known on disk


class PlanStore:
    """Of one segment. `name` stands for the model's content, and the segment's place in it."""

    def __init__(self, name: str, weights: StoredWeights) -> None:
        self._name = name
        self.weights = weights

    def for_part(self, *description: Any) -> "PlanStore":
        """For a segment within this model, or for one that is derived from this segment."""
        return PlanStore(key_of(self._name, description), self.weights)

    def found_or_planned(
        self, kind: Any, numbers: Numbers, device: Device, plan: Callable[[], RunnableGraph]
    ) -> RunnableGraph:
        """Calls of one `kind` differ only in their `numbers`. Its classes lie in numbered slots."""
        if chooser.get():  # a search's schedules are for this process alone
            return plan()
        name = key_of(self._name, kind, _circumstances(device))
        for slot in range(_CLASSES_OF_A_KIND):
            key = key_of(name, slot)
            stored = cache.read(key, cache.MODELS)
            entry = stored and pickle.loads(stored)
            if entry and not _serves(entry, numbers):
                continue
            if entry and (found := self._restored(entry, device)):
                counts["found"] += 1
                return found
            planned = plan()
            counts["stored" if self._stored(key, numbers, planned) else "lost"] += 1
            return planned
        return plan()

    def _restored(self, entry: _Entry, device: Device) -> RunnableGraph | None:
        _, outline, notes, blueprint = entry
        if probed := outline.probed:
            from .._runtime import isa

            # The probes also ask Linux for AMX, without which its kernels would end the process.
            if isa.completed(device.target, device, probed.features) != probed:
                return None
        own = discovery.own_device(device._stream)
        if (constants := self.weights.restored(own, blueprint.constants)) is None:
            return None
        if (loaded := kernels.restored(device, blueprint.kernels)) is None:
            return None
        program = Program(device, blueprint._replace(kernels=loaded, constants=constants))
        restored = RunnableGraph(outline, program, device)
        restored.notes = notes
        return restored

    def _stored(self, key: str, numbers: Numbers, planned: RunnableGraph) -> bool:
        assert planned.program
        blueprint = planned.program.blueprint
        if (locations := self.weights.stored(blueprint.constants)) is None:
            return False
        names = [kernel.stored for kernel in blueprint.kernels]
        blueprint = blueprint._replace(kernels=names, constants=locations)
        try:
            entry = pickle.dumps(_Entry(numbers, planned.outline, planned.notes, blueprint))
        except (
            pickle.PicklingError,
            AttributeError,
            TypeError,
        ):  # a guard may need PyTorch's objects
            return False
        return cache.write(key, entry, cache.MODELS)


def key_of(*identity: Any) -> str:
    return blake3(repr(identity).encode()).hexdigest()


@functools.cache
def code_digest() -> str:
    """Of all our code, and of the versions of what folds constants and writes pickles."""
    digest = xxhash.xxh3_128(f"{sys.version} {np.__version__}".encode())
    paths = set()
    for root in (Path(__file__).parents[1], KERNELS):
        for folder, inner, names in os.walk(root):
            inner[:] = [name for name in inner if name != "__pycache__"]
            paths |= {f"{folder}/{n}" for n in names if n.endswith((".py", ".cl", ".table", ".so"))}
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.readall())
    return digest.hexdigest()


def _circumstances(device: Device) -> tuple[Any, ...]:
    """All that has a say in a plan, apart from the model, the call and our code."""
    table = (stamp := user_stamp()) and Path(stamp[0]).read_bytes()
    passes = os.environ.get("DNNLPY_DISABLE_PASSES")
    return compiler.key_of(device, ""), device.target, table, passes


def _serves(entry: _Entry, numbers: Numbers) -> bool:
    if (rules := entry.outline.rules) is None:
        return numbers == entry.numbers
    return values_within(rules, loader.native().SizeTape(*rules.tape), numbers) is not None
