"""The list of the passes, and the driver that runs it."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ._cse import merge_common_exprs
from ._hoist_exprs import hoist_exprs
from ._hoist_masks import hoist_send_masks
from ._simplify import simplify
from ._stmt import Kernel, Stmt
from ._unroll import unroll_loops
from ._walk import block

MASK_GROUP = "masks"  # generators give this label to the groups whose masks are to be hoisted
OPTIONAL_PASSES = ("hoist_exprs", "hoist_send_masks")


class RegisterBudget(NamedTuple):
    """The arguments of `hoist_exprs`, which describes them."""

    reserved_regs: int
    registers: int
    register_bytes: int


PASSES: dict[str, Callable[[Stmt, RegisterBudget], Stmt]] = {
    # First, because it turns loop counters into constants, which helps every other pass.
    "unroll_loops": lambda body, _: unroll_loops(body),
    # Before hoisting, so that no register is spent on dead code or on a loop that runs once.
    "simplify": lambda body, _: simplify(body),
    # Before any pass names a part of a mask, which would hide the mask's conjunctions.
    "hoist_send_masks": lambda body, _: hoist_send_masks(body, MASK_GROUP, split_by_and=True),
    # Before merging, which would cut sums apart. It also moves the masks further out.
    "hoist_exprs": lambda body, budget: hoist_exprs(body, *budget),
    # Last, because both hoisting passes duplicate subexpressions that were shared.
    "merge_common_exprs": lambda body, _: merge_common_exprs(body),
}
STAGES = ("generated", *PASSES)  # the first is the IR as its generator wrote it


def optimise(
    kernel: Kernel, registers: int, register_bytes: int, stage: str = STAGES[-1]
) -> Kernel:
    """The kernel after the passes up to and including `stage`, for a target's registers."""
    budget = RegisterBudget(kernel.reserved_regs, registers, register_bytes)
    body: Stmt = kernel.body
    for name in STAGES[1 : STAGES.index(stage) + 1]:
        if name not in disabled_passes():
            body = PASSES[name](body, budget)
    return replace(kernel, body=block(body))


@functools.cache
def disabled_passes() -> frozenset[str]:
    names = frozenset(os.environ.get("DNNLPY_DISABLE_PASSES", "").replace(",", " ").split())
    if unknown := sorted(names.difference(OPTIONAL_PASSES)):
        raise ValueError(
            f"DNNLPY_DISABLE_PASSES names {unknown[0]!r}; the passes that can be switched off are "
            + " and ".join(OPTIONAL_PASSES)
        )
    return names
