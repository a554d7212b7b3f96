"""How a CPU kernel shares its work: one work-item for each core, and many small jobs.

Each worker has a run of consecutive jobs, so that what it has staged and prefetched stays useful.
When that is done it claims what is left of the other runs, so a late or slow core holds nobody up.
Whoever comes to a run first goes through it from the front. All others take jobs from its back,
which leaves that worker's sequence unbroken. No job depends on another, and so no result depends
on the number of workers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .... import _sizes as sizes
from ....ir import _dsl as ir
from ..._plan import COUNTER, COUNTER_BYTES, Launch, Values, ceil_div
from ..._recipe import KernelRecipe
from ..._target import Target

JOB_CYCLES = 2**15  # the work to aim for in one job; claiming it costs about a hundred cycles
_LINE = 16  # counters lie a cache line apart; the first counts the workers that have finished
_CLAIMED, _FROM_BACK = 0, 3  # words of a run's line; `rounds.py` has those between
_MAX_WORKERS = COUNTER_BYTES // (4 * _LINE) - 1
_S32 = ir.Type(ir.Scalar.S32)


def worker(k: ir.Builder) -> ir.Expr:
    return k.let("worker", ir.call("dn_worker"))


@contextmanager
def each_job(k: ir.Builder, me: ir.Expr) -> Iterator[ir.Expr]:
    """The loop over the jobs that worker `me` claims. Each run has a counter of claimed jobs."""
    counter = k.buffer(COUNTER, ir.Scalar.S32)
    jobs = k.argument("jobs", low=1)
    workers = k.argument("workers", low=1)

    def increment(at: ir.Value) -> ir.Expr:
        before = ir.call("atomic_inc", ir.address(counter, at), returns=_S32, pure=False)
        return ir.cast(before, ir.Scalar.S64)

    with k.loop("visit", workers) as visit:
        # The back of the run before lies next to this worker's own jobs.
        owner = k.let("owner", ir.select(visit <= me, me - visit, me - visit + workers))
        first, end = (k.let("run", jobs * i // workers) for i in (owner, owner + 1))
        line = k.let("line", (owner + 1) * _LINE)
        # A plain read passes a finished run without taking its cache line from the other cores.
        # Counters only grow, so a stale value costs no more than one needless increment.
        claimed = k.mutable("claimed", ir.cast(ir.load(counter, line + _CLAIMED), ir.Scalar.S64))
        with k.when(first + claimed < end):
            k.assign(claimed, increment(line + _CLAIMED))
        came_first = k.let("came_first", ir.equal(claimed, 0))
        job = k.mutable("next_job", first - 1)
        with k.repeat_while(first + claimed < end):
            with k.when(came_first):
                k.assign(job, job + 1)
            with k.otherwise():
                k.assign(job, end - 1 - increment(line + _FROM_BACK))
            yield k.let("job", job)
            k.assign(claimed, increment(line + _CLAIMED))
    finished = k.let("finished", increment(0))
    with k.when(ir.equal(finished, workers - 1)), k.loop("line", workers + 1) as line:
        for word in (_CLAIMED, _FROM_BACK):
            k.store(counter, line * _LINE + word, ir.Const(0, _S32))


def unflatten(k: ir.Builder, flat: ir.Expr, extents: Sequence[ir.Value]) -> list[ir.Expr]:
    """The coordinates of a row-major index. The first extent is not read."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(k.let("coordinate", flat % extent))
        flat = k.let("rest", flat // extent)
    return [flat, *reversed(coordinates)]


def flatten(coordinates: Sequence[ir.Value], extents: Sequence[ir.Value]) -> ir.Expr:
    """The row-major index of these coordinates."""
    return ir.dot(coordinates, [math.prod(extents[i + 1 :]) for i in range(len(extents))])


def finish(k: ir.Builder, lanes: int, reserved_regs: int = 0, feeds_amx: bool = False) -> ir.Kernel:
    libraries = ("cpu.cl", "cpu_lines.cl") if feeds_amx else ("cpu.cl",)
    return k.finish(
        vector_lanes=lanes, takes_addresses=True, reserved_regs=reserved_regs, libraries=libraries
    )


def workers_for(jobs: int, target: Target) -> int:
    return sizes.maximum(sizes.minimum(jobs, target.compute_units, _MAX_WORKERS), 1)


def launch(recipe: KernelRecipe, values: Values, jobs: int, target: Target) -> Launch:
    workers = workers_for(jobs, target)
    return Launch(recipe, {**values, "jobs": jobs, "workers": workers}, (workers, 1, 1))


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `total`."""
    units = sizes.maximum(ceil_div(total, multiple), 1)
    parts = ceil_div(units, sizes.maximum(most // multiple, 1))
    return ceil_div(units, parts) * multiple


def box_of(extents: Sequence[int], budget: int) -> tuple[int, ...]:
    """A box of at most `budget` elements: whole inner axes, then an even part of the next."""
    box: list[int] = []
    for extent in reversed(extents):
        box.insert(0, even_part(extent, budget // math.prod(box)))
    return tuple(box)
