"""Walks an array of any rank row by row. A job is a box, and a row is its part of the last axis."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....ir import _dsl as ir
from ..._maps import Places
from ..._plan import Launch, Values, ceil_div, numbered
from ..._recipe import KernelRecipe
from ..._target import Target
from . import jobs
from .source import lanes_below

JOB_ELEMENTS = 2**14  # enough to hide the divisions that find a job's box


class Interval(NamedTuple):
    start: ir.Expr
    end: ir.Expr


def lanes_for(scalar: ir.Scalar, target: Target) -> int:
    return target.vector_bytes // max(scalar.size, 4)


def box_for(shape: Sequence[int], lanes: int, elements: int = JOB_ELEMENTS) -> tuple[int, ...]:
    """A box of about the given number of elements. It cuts rows only between vectors."""
    width = jobs.even_part(shape[-1], elements, lanes)
    return (*jobs.box_of(shape[:-1], elements // width), width)


def launch(
    recipe: KernelRecipe,
    values: Values,
    shape: Sequence[int],
    box: Sequence[int],
    target: Target,
    places: Places,
) -> Launch:
    counts = list(map(ceil_div, shape, box))
    geometry = numbered("extent", shape) | numbered("box", box) | numbered("boxes", counts)
    made = jobs.launch(recipe, {**values, **geometry}, math.prod(counts), target)
    return Launch(made.recipe, made.values, made.groups, places)


@contextmanager
def each_box(k: ir.Builder, rank: int) -> Iterator[list[Interval]]:
    with jobs.each_job(k, jobs.worker(k)) as job:
        yield box_of_job(k, rank, job)


def box_of_job(k: ir.Builder, rank: int, job: ir.Expr) -> list[Interval]:
    corner = jobs.unflatten(k, job, k.arguments("boxes", rank, low=1))
    box = []
    sizes = zip(k.arguments("box", rank), k.arguments("extent", rank), strict=True)
    for index, (size, extent) in zip(corner, sizes, strict=True):
        start = k.let("start", index * size)
        box.append(Interval(start, k.let("end", ir.minimum(start + size, extent))))
    return box


@contextmanager
def each_position(k: ir.Builder, box: Sequence[Interval]) -> Iterator[list[ir.Expr]]:
    with ExitStack() as nest:
        yield [nest.enter_context(k.loop("at", end, start)) for start, end in box]


def each_vector(k: ir.Builder, length: ir.Expr, lanes: int) -> Iterator[tuple[ir.Expr, ir.Expr]]:
    """Writes the caller's body twice, with a vector's start and mask.

    The first loop takes the whole vectors of a row, and its mask is TRUE. The second takes
    whatever is left.
    """
    whole = k.let("whole", length & -lanes)
    with k.loop("x", whole, step=lanes) as x:
        yield x, ir.TRUE
    with k.loop("x", length, whole, lanes) as x:
        yield x, lanes_below(x, lanes, length)


def load(
    k: ir.Builder, buffer: ir.Buffer, at: ir.Expr, lanes: int, stride: ir.Expr, mask: ir.Expr
) -> ir.Expr:
    """A vector whose stride is only known at run time. With no mask, it must be 0 or 1."""
    repeated = ir.broadcast(ir.load(buffer, at), lanes)
    if mask == ir.TRUE:
        return k.let("loaded", ir.select(ir.equal(stride, 0), repeated, ir.load(buffer, at, lanes)))
    loaded = k.mutable("loaded", repeated)
    with k.when(ir.equal(stride, 1)):
        k.assign(loaded, ir.load(buffer, at, lanes, 1, mask))
    with k.otherwise(), k.when(ir.unequal(stride, 0)):
        k.assign(loaded, ir.load(buffer, at, lanes, stride, mask))
    return loaded


def store(
    k: ir.Builder, buffer: ir.Buffer, at: ir.Expr, value: ir.Expr, stride: ir.Expr, mask: ir.Expr
) -> None:
    """As `load`. With no mask, the stride must be 1."""
    if mask == ir.TRUE:
        k.store(buffer, at, value)
        return
    value = k.let("result", value)
    with k.when(ir.equal(stride, 1)):
        k.store(buffer, at, value, 1, mask)
    with k.otherwise():
        k.store(buffer, at, value, stride, mask)
