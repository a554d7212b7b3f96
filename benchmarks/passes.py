"""What each hoisting pass does to real kernels: operations left in their loops, and time.

python -m benchmarks.passes
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn
from dnnlpy._operations import plan
from dnnlpy._primitives.dispatch import capture_source
from dnnlpy._timing.workload import seconds_per_run
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.ir._expr import Call, Op
from dnnlpy.ir._pipeline import optimise
from dnnlpy.ir._stmt import For, Stmt, While
from dnnlpy.ir._walk import expressions, statements, walk
from dnnlpy.tuning._choose import Request, choosing_by, tuned_or_modelled


class Layer(NamedTuple):
    """A padded 3x3 convolution of 64 channels on 56x56."""

    arch: str
    algorithm: str = "direct"
    groups: int = 1
    dtype: str = "float32"

    def __str__(self) -> str:
        kind = "depthwise" if self.groups > 1 else self.algorithm
        return f"`{self.arch}` {kind} {self.dtype}"


LAYERS = (
    Layer("cpu"),
    Layer("cpu", "winograd"),
    Layer("cpu", groups=64),
    Layer("unknown"),
    Layer("gen9"),
    Layer("xe_hpg", dtype="int8"),
)
SETTINGS = {
    "Neither": "hoist_exprs,hoist_send_masks",
    "`hoist_exprs`": "hoist_send_masks",
    "`hoist_send_masks`": "hoist_exprs",
    "Both": "",
}


def operations(body: Stmt) -> tuple[int, int]:
    """The integer and boolean operations in innermost loops, and in all loops."""
    innermost = total = 0
    for loop in statements(body):
        if isinstance(loop, For | While):
            own = list(statements(loop.body, into_loops=False))
            nodes = {node for stmt in own for expr in expressions(stmt) for node in walk(expr)}
            count = sum(isinstance(n, Op | Call) and not n.type.scalar.is_float for n in nodes)
            total += count
            innermost += 0 if any(isinstance(stmt, For | While) for stmt in own) else count
    return innermost, total


def measure(layer: Layer, seconds: float) -> list[float]:
    """The two counts, and for the CPU the milliseconds of a run."""
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 5, (1, 56, 56, 64)).astype(layer.dtype).transpose(0, 3, 1, 2)
    w = rng.integers(-4, 5, (64, 64 // layer.groups, 3, 3)).astype(layer.dtype)
    options: dict[str, Any] = {"padding": 1, "groups": layer.groups, "algorithm": layer.algorithm}
    counts: list[tuple[int, int]] = []

    def count(request: Request) -> Schedule:
        problem, tensors, target, _ = request
        schedule = tuned_or_modelled(request)
        launches = plan(problem, tensors, target, schedule).launches
        for kernel in {launch.kernel for launch in launches}:
            counts.append(
                operations(optimise(kernel, target.registers, target.register_bytes).body)
            )
        return schedule

    with capture_source(layer.arch), choosing_by(count):
        dn.conv(x, w, **options)
    figures: list[float] = list(map(sum, zip(*counts, strict=True)))
    if layer.arch == "cpu":
        src = dn.asarray(x, device="cpu")
        op = dn.Convolution(src, w, **options)
        figures.append(seconds_per_run(partial(op, src, out=op(src)), seconds) * 1e3)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.passes", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps([measure(layer, args.seconds) for layer in LAYERS]))
        return
    # The switch is read once, so each setting has a process.
    command = [sys.executable, "-m", "benchmarks.passes", "--worker", f"--seconds={args.seconds}"]
    columns = [
        json.loads(
            subprocess.check_output(command, env=os.environ | {"DNNLPY_DISABLE_PASSES": off})
        )
        for off in SETTINGS.values()
    ]
    print(f"| Kernel | {' | '.join(SETTINGS)} |\n|---|{'---:|' * len(SETTINGS)}")
    for layer, *row in zip(LAYERS, *columns, strict=True):
        cells = (f"{a} / {b}" + "".join(f", {t:.3f} ms" for t in ms) for a, b, *ms in row)
        print(f"| {layer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
