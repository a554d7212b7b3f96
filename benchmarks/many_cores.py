"""Models ResNet-50's layers at batch 1 on many cores, from a machine that has few.

python -m benchmarks.many_cores [THREADS]

Each layer is cut into jobs for that many threads. One core then runs the largest share of them
that a thread would get, and the whole layer as it is cut for one thread. The ratio leaves out the
time to wake the threads, and their competition for the shared cache and memory.
"""

import dataclasses
import sys
import time

import numpy as np

import dnnlpy as dn
from benchmarks.networks import alone, resnet50
from benchmarks.workloads import Layer, random_floats
from dnnlpy import _operations
from dnnlpy._primitives.binding import bind
from dnnlpy._problems import conv
from dnnlpy._problems.result import Result
from dnnlpy._problems.window import Window
from dnnlpy._runtime.array import geometry
from dnnlpy._runtime.linker import PlacedPlan, link, pack
from dnnlpy.codegen._plan import Place, ceil_div

REPEATS = 4  # in one submission
ROUNDS = 7


def one_share(layer: Layer, threads: int) -> tuple[int, float]:
    """The layer's jobs for so many threads, and the seconds that one thread's share takes."""
    src = dn.empty(layer.src_shape, "float32", layout="channels_last", device="cpu")
    np.asarray(src)[...] = random_floats(layer.src_shape)
    dst = dn.empty(layer.dst_shape, "float32", layout="channels_last", device="cpu")
    weights = random_floats(layer.weight_shape)
    window = Window.parse(layer.stride, layer.padding, 1)
    operation = conv.Forward(window, layer.groups, False, Result(None, None), (), "auto")
    binding = bind(operation, {"src": geometry(src), "weights": geometry(weights)}, [geometry(dst)])
    target = dataclasses.replace(src.device.target, compute_units=threads)
    schedule = binding.schedule(target, reused=True)
    plan = _operations.plan(binding.problem, binding.tensors, target, schedule)

    (launch,) = plan.launches
    jobs = int(launch.values["jobs"])
    values = {**launch.values, "jobs": ceil_div(jobs, threads), "workers": 1}
    share = dataclasses.replace(launch, values=values, groups=(1, 1, 1))
    places = {name: Place(name) for name in ("src", "weights", "dst")}
    constants = {"weights": weights} | pack(
        src.device, target, PlacedPlan(plan, places), {"weights": weights}
    )
    places |= {name: Place(name) for name in plan.packed}
    placed = PlacedPlan(dataclasses.replace(plan, launches=(share,) * REPEATS), places)
    program = link(src.device, target, [placed], ["src", "dst"], constants)

    def seconds() -> float:
        start = time.perf_counter()
        program.run([src, dst], wait=True)
        return (time.perf_counter() - start) / REPEATS

    return jobs, min(seconds() for _ in range(ROUNDS))


def main() -> None:
    threads = int(sys.argv[1]) if len(sys.argv) > 1 else 32
    one_core = many_cores = 0.0
    for work in alone(layer for layer in resnet50(1).layers if layer.op == "conv"):
        _, whole = one_share(work.layers[0], 1)
        jobs, share = one_share(work.layers[0], threads)
        one_core += work.count * whole
        many_cores += work.count * share
        print(f"{work.name:40} {jobs:4} jobs {whole * 1e6:6.0f} us {whole / share:5.1f}x")
    print(f"All layers, modelled on {threads} cores: {one_core / many_cores:.1f}x")


if __name__ == "__main__":
    main()
