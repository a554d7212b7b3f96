"""Cases for sharing grouped heads, and for the layout of a cache."""

import numpy as np
from pass_cases import KINDS, NO_YES, Case, family

from dnnlpy._graph import ops
from dnnlpy._graph.graph import FAULT, apply, constant
from dnnlpy._problems.append import Append
from dnnlpy._problems.attention import Attention

KINDS["share_grouped_heads"] = set()
BATCH, GROUPS, TIMES, KEYS, DEPTH = 2, 2, 3, 5, 4
HEADS = (BATCH, GROUPS * TIMES, KEYS, DEPTH)


def repeated(x, axis=2):
    """With axis 1, all the heads are repeated together, and not each in turn."""
    shape = [*x.shape[:axis], 1, *x.shape[axis:]]
    spread = ops.expand(ops.reshape(x, shape), [*shape[:axis], TIMES, *shape[axis + 1 :]])
    return ops.reshape(spread, HEADS)


def swapped_twice(x):
    once = ops.swap_last_axes(ops.reshape(x, (-1, KEYS, DEPTH)))
    return ops.swap_last_axes(ops.reshape(once, (*HEADS[:2], DEPTH, KEYS)))


def attention_case(draw, keys, values, mask_shape=(KEYS,), fires=True):
    def write(q, k, v, mask):
        operation = Attention(ops.DEFAULT, (), 0.5, False)
        return apply(operation, src=q, keys=keys(k), values=values(v), mask=mask)

    shapes = (*HEADS[:2], 3, DEPTH), *[(BATCH, GROUPS, KEYS, DEPTH)] * 2, mask_shape
    return Case(write, [draw.array(shape) for shape in shapes], fires=fires)


@family("share_grouped_heads", is_swapped=NO_YES, mask=((KEYS,), (2, 1, 3, KEYS), (6, 1, KEYS)))
def repeated_heads(draw, is_swapped, mask):
    keys = (lambda k: swapped_twice(repeated(k))) if is_swapped else repeated
    return attention_case(draw, keys, repeated, mask)


@family("share_grouped_heads", tiled=("keys", "values"))
def tiled_heads(draw, tiled):
    ways = [repeated, lambda x: repeated(x, 1)]
    return attention_case(draw, *(ways if tiled == "values" else ways[::-1]), fires=False)


@family("lay_out", end=(4, KEYS, KEYS + 2))
def rows_for_a_cache(draw, end):
    def write(past, rows):
        starts = constant(np.int32([end - 2, 1]))
        return apply(Append(end), src=past, rows=ops.step("neg", rows), starts=starts, fault=FAULT)

    return Case(write, [draw.array((BATCH, GROUPS, n, DEPTH)) for n in (KEYS, 2)], fires=False)
