"""Runs the portable kernels on any OpenCL device through pyopencl. It is a test rig, no back end.

`python -m benchmarks.gpu_rig [CASE...]` compares them with the reference on the first device.
"""

import argparse
import functools
import operator
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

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


class RigLaunch(NamedTuple):
    kernel: Any  # with its arguments set
    whole: tuple[int, ...]
    local: tuple[int, ...]
    arguments: list[Any]  # a kernel does not keep its buffers alive


class Rig:
    """An OpenCL device. `binding`, `plan` and `buffers` are those of the latest call on it."""

    binding: Binding
    plan: Plan
    buffers: dict[str, Any]

    def __init__(self) -> None:
        device = cl.get_platforms()[0].get_devices()[0]
        self.name: str = device.name
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context, properties=profiling)
        self.target = replace(
            Target.from_arch(Arch.unknown),
            compute_units=device.max_compute_units,
            max_work_group=device.max_work_group_size,
            local_memory=device.local_mem_size,
            max_allocation=device.max_mem_alloc_size,
        )
        self.built = functools.cache(self._build)

    def source(self, kernel: Kernel) -> str:
        """OpenCL's buffers cannot begin at any byte, so each argument gets an offset beside it."""
        text = program([kernel], self.target)
        library, start, rest = text.partition(f"kernel void {kernel.name}(")
        head, brace, body = rest.partition("{")
        head = re.sub(r"(\w+),", r"\1, long \1_start,", head)
        moves = "".join(f"{b.name} += {b.name}_start / sizeof(*{b.name});" for b in kernel.buffers)
        return library + start + head + brace + moves + body

    def _build(self, kernel: Kernel) -> Any:
        options = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
        return cl.Program(self.context, self.source(kernel)).build(options)

    def upload(self, array: NDArray[Any]) -> Any:
        """A dense array's bytes, in the order in which they lie."""
        buffer = self.allocate(array.nbytes)
        if array.size:
            cl.enqueue_copy(self.queue, buffer, _bytes_of(array))
        return buffer

    def download(self, buffer: Any, array: NDArray[Any]) -> None:
        if array.size:
            cl.enqueue_copy(self.queue, _bytes_of(array), buffer)

    def allocate(self, size: int) -> Any:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def adopt(self, made: Plan) -> None:
        """Makes it the latest plan, and packs its weights."""
        self.plan = made
        sizes = {**made.packed, **made.scratch}
        self.buffers |= {name: self.allocate(size) for name, size in sizes.items()}
        self.enqueue(self.bind(made.prepare))

    def bind(
        self, launches: Sequence[Launch], locate: Callable[[str], Place] | None = None
    ) -> list[RigLaunch]:
        """`locate` gives a named array's buffer and offset. By default it is one of `buffers`."""
        bound = []
        for launch in launches:
            kernel = launch.kernel
            arguments = []
            for buffer in kernel.buffers:
                array, offset = launch.places.get(buffer.name, Place(buffer.name))
                name = "dst" if array == PREVIOUS else str(array)
                memory, start = locate(name) if locate else Place(self.buffers[name])
                arguments += memory, np.int64(start + offset)
            handle = cl.Kernel(self.built(kernel), kernel.name)
            handle.set_args(*arguments, KernelSignature.of(kernel).packed_scalars(launch.values))
            whole = tuple(map(operator.mul, launch.groups, kernel.work_group))
            bound.append(RigLaunch(handle, whole, kernel.work_group, arguments))
        return bound

    def enqueue(self, launches: Sequence[RigLaunch]) -> list[Any]:
        return [cl.enqueue_nd_range_kernel(self.queue, *launch[:3]) for launch in launches]

    def seconds(self, launches: Sequence[RigLaunch], repeats: int = 10, rounds: int = 5) -> float:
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
        for result in () if outs else results.values():
            _bytes_of(result)[...] = (
                0xFF  # NaN in every float type, which shows what is not written
            )
        rig.binding = call.binding
        rig.buffers = {name: rig.upload(array) for name, array in {**inputs, **results}.items()}
        rig.adopt(call.plan)
        rig.enqueue(rig.bind(call.plan.launches))
        for name, result in results.items():
            rig.download(rig.buffers[name], result)
        return list(results.values())


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel(order="K").view(np.uint8)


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
