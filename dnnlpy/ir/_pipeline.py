"""The order of the passes."""

from dataclasses import replace

from ._stmt import Block, Kernel
from ._unroll import unroll_loops

MASK_GROUP = "masks"  # generators give this label to the groups whose masks are to be hoisted


def optimise(kernel: Kernel, registers: int, register_bytes: int) -> Kernel:
    """The kernel after all passes, for a target with so many registers to keep values in."""
    return replace(kernel, body=Block((unroll_loops(kernel.body),)))
