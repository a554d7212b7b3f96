"""A kernel that does nothing but multiply and add, to measure a device's peak."""

from ..ir import _dsl as ir
from ._arch import Arch
from ._plan import Launch
from ._recipe import kernel_writer
from ._target import Target

_CHAINS = 12  # independent sums: enough to hide the latency, few enough for the registers
_UNROLL = 8
_GPU_GROUP = 64


def launch(target: Target) -> tuple[Launch, int]:
    """The launch, which may write one float to "dst", and its number of operations."""
    on_cpu = target.arch is Arch.cpu
    lanes = target.vector_bytes // 4 if on_cpu else 1
    items = 1 if on_cpu else _GPU_GROUP
    groups = target.compute_units * (1 if on_cpu else 8)
    rounds = 2**16 if on_cpu else 2**10  # a few milliseconds either way
    operations = 2 * rounds * _UNROLL * _CHAINS * lanes * items * groups
    values = {"factor": 0.5, "rounds": rounds}
    return Launch(_kernel(lanes, items), values, (groups, 1, 1)), operations


@kernel_writer
def _kernel(lanes: int, items: int) -> ir.Kernel:
    k = ir.Builder("peak")
    factor = k.let("factor", ir.broadcast(k.argument("factor", ir.Scalar.F32), lanes))
    sums = [k.mutable("sum", factor + i) for i in range(_CHAINS)]
    with k.loop("step", k.argument("rounds", low=0) * _UNROLL, unroll=_UNROLL):
        for total in sums:
            k.assign(total, ir.fma(total, factor, factor))
    result = k.let("result", sum(sums[1:], start=sums[0] + 0))
    for lane in range(lanes):
        with k.when(ir.shuffle(result, lane) < 0):  # never, but the compiler cannot know
            k.store(k.buffer("dst", ir.Scalar.F32), 0, ir.shuffle(result, lane))
    return k.finish(work_group=(items, 1, 1), vector_lanes=lanes if lanes > 1 else 0)
