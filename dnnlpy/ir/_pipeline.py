"""The order of the passes."""

import functools
import os
from dataclasses import replace

from ._cse import merge_common_exprs
from ._hoist_exprs import hoist_exprs
from ._hoist_masks import hoist_send_masks
from ._simplify import simplify
from ._stmt import Kernel
from ._unroll import unroll_loops
from ._walk import block

MASK_GROUP = "masks"  # generators give this label to the groups whose masks are to be hoisted
OPTIONAL_PASSES = ("hoist_exprs", "hoist_send_masks")


def optimise(kernel: Kernel, registers: int, register_bytes: int) -> Kernel:
    """The kernel after all passes, for a target with so many registers to keep values in."""
    # First, since the constants that it puts in place of counters feed all the others.
    body = unroll_loops(kernel.body)
    # Before hoisting, so that no register goes to dead code or to a loop of one turn.
    body = simplify(body)
    # Before anything names a part of a mask, which would hide its conjunctions.
    if "hoist_send_masks" not in disabled_passes():
        body = hoist_send_masks(body, MASK_GROUP, split_by_and=True)
    # Before merging, which would cut sums apart. It also moves the masks further out.
    if "hoist_exprs" not in disabled_passes():
        body = hoist_exprs(body, kernel.reserved_regs, registers, register_bytes)
    # Last, since both hoisting passes write out values that shared their parts.
    return replace(kernel, body=block(merge_common_exprs(body)))


@functools.cache
def disabled_passes() -> frozenset[str]:
    names = frozenset(os.environ.get("DNNLPY_DISABLE_PASSES", "").replace(",", " ").split())
    if unknown := sorted(names.difference(OPTIONAL_PASSES)):
        raise ValueError(
            f"DNNLPY_DISABLE_PASSES names {unknown[0]!r}; the passes that can be switched off are "
            + " and ".join(OPTIONAL_PASSES)
        )
    return names
