"""Runs the portable kernels on any OpenCL device through pyopencl. It is a test rig, no back end.

`python -m benchmarks.gpu_rig [CASE...]` compares them with the reference on the first device.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import pyopencl as cl

from benchmarks.gpu_cases import CASES, require_reference_result
from dnnlpy import Arch
from dnnlpy._operations import plan
from dnnlpy._primitives import dispatch
from dnnlpy._primitives.arrays import host_empty
from dnnlpy._primitives.binding import Binding
from dnnlpy._primitives.calls import PreparedCall
from dnnlpy._primitives.runner import Runner
from dnnlpy._problems.epilogue import PREVIOUS
from dnnlpy._problems.problem import Operation
from dnnlpy.codegen import Target
from dnnlpy.codegen._emit import program
from dnnlpy.codegen._plan import Launch, Place, Plan
from dnnlpy.codegen._signature import KernelSignature
from dnnlpy.ir._stmt import Kernel

DEVICE = "rig"


class Rig:
    """An OpenCL device. `binding`, `plan` and `buffers` are those of the latest call on it."""

    binding: Binding
    plan: Plan
    buffers: dict[str, Any]

    def __init__(self) -> None:
        device = cl.get_platforms()[0].get_devices()[0]
        self.name: str = device.name
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(cl.Context([device]), properties=profiling)
        self.target = replace(
            Target.from_arch(Arch.unknown),
            compute_units=device.max_compute_units,
            max_work_group=device.max_work_group_size,
            local_memory=device.local_mem_size,
            max_allocation=device.max_mem_alloc_size,
        )
        self.built = functools.cache(self._build)

    def source(self, kernel: Kernel) -> str:
        return program([kernel], self.target)

    def _build(self, kernel: Kernel) -> Any:
        options = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
        compiled = cl.Program(self.queue.context, self.source(kernel)).build(options)
        return cl.Kernel(compiled, kernel.name)

    def allocate(self, size: int) -> Any:
        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def adopt(self, made: Plan) -> None:
        """Makes it the latest plan, and packs its weights."""
        self.plan = made
        sizes = {**made.packed, **made.scratch}
        self.buffers |= {name: self.allocate(size) for name, size in sizes.items()}
        self.enqueue(made.prepare)

    def enqueue(self, launches: Sequence[Launch]) -> list[Any]:
        events = []
        for launch in launches:
            kernel = launch.kernel
            local = launch.kernel.work_group
            whole = tuple(n * size for n, size in zip(launch.groups, local, strict=True))
            buffers = (self._buffer(launch, buffer.name) for buffer in kernel.buffers)
            scalars = KernelSignature.of(kernel).packed_scalars(launch.values)
            events.append(self.built(kernel)(self.queue, whole, local, *buffers, scalars))
        return events

    def _buffer(self, launch: Launch, name: str) -> Any:
        memory, offset = launch.places.get(name, Place(name))
        if offset:
            raise ValueError(f"the rig cannot start {name!r} inside another buffer")
        return self.buffers[str(memory)]

    def seconds(self, launches: Sequence[Launch], repeats: int = 10, rounds: int = 5) -> float:
        """The median over rounds of runs back to back, by the device's clock."""
        times = []
        for _ in range(rounds + 1):
            events = self.enqueue([*launches] * repeats)
            self.queue.finish()
            times.append((events[-1].profile.end - events[0].profile.start) * 1e-9 / repeats)
        return float(statistics.median(times[1:]))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Meanwhile dnnlpy's functions run here when they are given `device=DEVICE`."""
        usual = dispatch.runner_for

        def runner_for(operation: Operation, device: Any, context: Any) -> Runner:
            return _RigRunner(operation, self) if device else usual(operation, None, context)

        def locate(device: Any, data: Any) -> bool | None:
            return device == DEVICE or None

        with mock.patch.multiple(dispatch, locate=locate, runner_for=runner_for):
            yield


class _RigRunner(Runner):
    def __init__(self, operation: Operation, rig: Rig) -> None:
        super().__init__(operation, None)
        self.rig = rig
        self.target = rig.target

    def __call__(self, inputs: Mapping[str, Any], outs: tuple[Any, ...], place: Any) -> list[Any]:
        """A buffer starts at its first element, so only dense arrays can go in."""
        dense = {name: array.copy(order="K") for name, array in inputs.items()}
        results = super().__call__(dense, tuple(out.copy(order="K") for out in outs), place)
        for out, result in zip(outs, results, strict=False):
            out[...] = result
        return list(outs or results)

    def _compile(self, binding: Binding, names: list[str]) -> tuple[Any, ...]:
        schedule = binding.schedule(self.target, reused=True)
        return (plan(binding.problem, binding.tensors, self.target, schedule),)

    def _run(
        self, call: PreparedCall, inputs: Mapping[str, Any], outs: tuple[Any, ...], place: Any
    ) -> list[Any]:
        assert call.plan
        rig = self.rig
        specs = call.binding.results
        results = dict(zip(specs, outs or map(host_empty, specs.values()), strict=True))
        raw = {name: a.ravel(order="K").view(np.uint8) for name, a in {**inputs, **results}.items()}
        if not outs:
            for name in results:
                raw[name][...] = 0xFF  # NaN in every float type, which shows what is not written
        rig.binding = call.binding
        rig.buffers = {name: rig.allocate(data.size) for name, data in raw.items()}
        rig.buffers[PREVIOUS] = rig.buffers["dst"]
        for name, data in raw.items():
            if data.size:
                cl.enqueue_copy(rig.queue, rig.buffers[name], data)
        rig.adopt(call.plan)
        rig.enqueue(call.plan.launches)
        for name in results:
            if raw[name].size:
                cl.enqueue_copy(rig.queue, raw[name], rig.buffers[name])
        return list(results.values())


def disagreements(rig: Rig, names: Sequence[str]) -> list[str]:
    """Runs those cases, and tells of each whose result is not the reference's."""
    found = []
    with rig.installed():
        for name in names:
            try:
                require_reference_result(CASES[name], DEVICE)
            except AssertionError as difference:
                found.append(f"{name}: {difference}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    names = parser.parse_args().cases
    rig = Rig()
    failures = disagreements(rig, names)
    print(*failures, f"{rig.name}: {len(names) - len(failures)} of {len(names)} agree", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
