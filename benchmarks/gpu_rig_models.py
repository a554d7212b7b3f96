"""Runs a whole model on the rig. The graph is compiled as for a device, and then bound here."""

from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import dnnlpy as dn
from benchmarks.gpu_rig import Rig, RigLaunch
from dnnlpy._graph import compiled
from dnnlpy._graph.constants import has_constant_weights
from dnnlpy._graph.evaluate import data_of
from dnnlpy._primitives import arrays
from dnnlpy._runtime import kernels
from dnnlpy._runtime.linker import PlacedPlan
from dnnlpy.codegen._plan import Place


class RigProgram:
    """Stands in for a `Program` and its constants. `steps` are the latest run's, by path."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.steps: list[tuple[str, list[RigLaunch]]] = []
        self._packed_once: set[int] = set()
        self.tables: dict[Any, Any] = {}

    def with_packed(self, node: Any, binding: Any, placed: PlacedPlan) -> PlacedPlan:
        if has_constant_weights(node, binding, self.rig.target):
            self._packed_once.add(id(placed))
        return placed

    def take(
        self,
        device: Any,
        target: Any,
        plans: Sequence[PlacedPlan],
        arguments: Sequence[Hashable],
        constants: Any,
        temporaries: Mapping[Hashable, int],
        tape: Any,
        tables: Any,
    ) -> "RigProgram":
        if tape:
            raise ValueError("the rig runs only models whose sizes are fixed")
        self._plans = plans
        self._arguments = arguments
        self._memories = {name: self.rig.allocate(size) for name, size in temporaries.items()}
        return self

    def run_on(
        self, inputs: Sequence[NDArray[Any]], results: Sequence[NDArray[Any]], *_: Any, **__: Any
    ) -> None:
        """The inputs must be dense. Only the results come back from the card."""
        buffers = [self.rig.upload(array) for array in (*inputs, *results)]
        self._memories |= zip(self._arguments, buffers, strict=True)
        self.steps = [(placed.plan.path, self._bind(placed)) for placed in self._plans]
        self.rig.enqueue(self.launches)
        for buffer, result in zip(buffers[len(inputs) :], results, strict=True):
            self.rig.download(buffer, result)

    @property
    def launches(self) -> list[RigLaunch]:
        return [launch for _, launches in self.steps for launch in launches]

    def _bind(self, placed: PlacedPlan) -> list[RigLaunch]:
        rig = self.rig
        own = {name: rig.allocate(size) for name, size in placed.unplaced.items()}

        def locate(name: str) -> Place:
            if name in own:
                return Place(own[name])
            memory, offset = placed.places[name]
            if memory not in self._memories:
                self._memories[memory] = rig.upload(np.ascontiguousarray(data_of(memory)))
            return Place(self._memories[memory], offset)

        if id(placed) not in self._packed_once:
            return rig.bind(placed.launches, locate)
        rig.enqueue(rig.bind(placed.plan.prepare, locate))
        return rig.bind(placed.plan.launches, locate)


def run_model(rig: Rig, model: dn.Model, *inputs: NDArray[Any]) -> tuple[Any, RigProgram]:
    """The model's result on the rig, and the program that made it."""
    program = RigProgram(rig)
    facts = {"_takes_spirv": False, "_reads_host": False}
    device = SimpleNamespace(target=rig.target, arch=rig.target.arch, queue=program, **facts)
    stand_ins = {"link": program.take, "Constants": lambda *_: program, "load_all": mock.Mock()}
    with mock.patch.multiple(compiled, **stand_ins), mock.patch.object(kernels, "expect_builds"):
        with mock.patch.object(arrays, "locate", return_value=device):
            return model(*inputs), program
