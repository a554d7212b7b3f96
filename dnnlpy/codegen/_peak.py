"""A kernel that does nothing but multiply and add, to measure a device's peak."""

from ..ir import _dsl as ir
from ._arch import Arch
from ._plan import Launch
from ._target import Target

_CHAINS = 12  # independent sums: enough to hide the latency, few enough for the registers
_UNROLL = 8
_GPU_GROUP = 64


def launch(target: Target) -> tuple[Launch, int]:
    """The launch, which may write one float to "dst", and its number of operations."""
    on_cpu = target.arch is Arch.cpu
    vector = ir.Type(ir.Scalar.F32, target.vector_bytes // 4 if on_cpu else 1)
    k = ir.Builder("peak")
    factor = k.let("factor", ir.broadcast(k.argument("factor", vector.scalar), vector.lanes))
    sums = [k.mutable("sum", factor + i) for i in range(_CHAINS)]
    with k.loop("turn", k.argument("rounds", low=0) * _UNROLL, unroll=_UNROLL):
        for total in sums:
            k.assign(total, ir.fma(total, factor, factor))
    result = k.let("result", sum(sums[1:], start=sums[0] + 0))
    for lane in range(vector.lanes):
        with k.when(ir.shuffle(result, lane) < 0):  # never, but the compiler cannot know
            k.store(k.buffer("dst", vector.scalar), 0, ir.shuffle(result, lane))
    size, groups = (1, target.compute_units) if on_cpu else (_GPU_GROUP, 8 * target.compute_units)
    kernel = k.finish(work_group=(size, 1, 1), vector_lanes=vector.lanes * on_cpu)
    rounds = 2**16 if on_cpu else 2**10  # a few milliseconds either way
    operations = 2 * rounds * _UNROLL * _CHAINS * vector.lanes * size * groups
    return Launch(kernel, {"factor": 0.5, "rounds": rounds}, (groups, 1, 1)), operations
