"""How a CPU kernel shares its work: one work-item for each core, and many small jobs.

Each worker owns a run of consecutive jobs, so that what it has staged and prefetched stays useful.
When its run is done it helps its neighbours, so a late or slow core costs little. No job depends
on another, and so no result depends on the number of workers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...ir import _dsl as ir
from .._plan import COUNTER, COUNTER_BYTES, Launch, Values, ceil_div
from .._recipe import KernelRecipe
from .._target import Target

JOB_CYCLES = 2**15  # taking a job costs about a hundred
_LINE = 16  # counters lie a cache line apart; the first counts the workers that have finished
_NEIGHBOURS = 4
_MAX_WORKERS = COUNTER_BYTES // (4 * _LINE) - 1


def worker(k: ir.Builder) -> ir.Expr:
    group = ir.call("(long)get_group_id", ir.index(0))
    return k.let("worker", group)


@contextmanager
def each_job(k: ir.Builder, me: ir.Expr) -> Iterator[ir.Expr]:
    counter = k.buffer(COUNTER, ir.Scalar.S32)
    jobs, workers = k.argument("jobs", low=1), k.argument("workers", low=1)

    def take(at: ir.Value) -> ir.Expr:
        taken = ir.call("atomic_inc", ir.address(counter, at), returns=_S32, pure=False)
        return ir.cast(taken, ir.Scalar.S64)

    with k.loop("turn", ir.minimum(workers, _NEIGHBOURS)) as turn:
        owner = k.let("owner", (me + turn) % workers)
        first, end = (k.let("run", jobs * i // workers) for i in (owner, owner + 1))
        job = k.mutable("next_job", first + take((owner + 1) * _LINE))
        with k.repeat_while(job < end):
            yield k.let("job", job)
            k.assign(job, first + take((owner + 1) * _LINE))
    finished = k.let("finished", take(0))
    with k.when(ir.equal(finished, workers - 1)):
        with k.loop("line", workers + 1) as line:
            k.store(counter, line * _LINE, ir.Const(0, _S32))


_S32 = ir.Type(ir.Scalar.S32)


def unflatten(k: ir.Builder, flat: ir.Expr, extents: Sequence[ir.Value]) -> list[ir.Expr]:
    """The coordinates of a row-major index."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(k.let("coordinate", flat % extent))
        flat = k.let("rest", flat // extent)
    return [flat, *reversed(coordinates)]


def finish(k: ir.Builder, lanes: int, reserved_regs: int = 0) -> ir.Kernel:
    return k.finish(
        vector_lanes=lanes, takes_addresses=True, reserved_regs=reserved_regs, libraries=("cpu.cl",)
    )


def workers_for(jobs: int, target: Target) -> int:
    return max(min(jobs, target.compute_units, _MAX_WORKERS), 1)


def launch(recipe: KernelRecipe, values: Values, jobs: int, target: Target) -> Launch:
    workers = workers_for(jobs, target)
    return Launch(recipe, {**values, "jobs": jobs, "workers": workers}, (workers, 1, 1))


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `total`."""
    units = max(ceil_div(total, multiple), 1)
    return ceil_div(units, ceil_div(units, max(most // multiple, 1))) * multiple


def box_of(extents: Sequence[int], budget: int) -> tuple[int, ...]:
    """A box of at most `budget` elements: whole inner axes, then an even part of the next."""
    box: list[int] = []
    for extent in reversed(extents):
        box.insert(0, even_part(extent, budget // math.prod(box)))
    return tuple(box)
