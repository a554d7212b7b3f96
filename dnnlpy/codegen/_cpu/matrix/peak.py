"""A kernel that does nothing but multiply tiles, to measure AMX's peak."""

from ....ir import _dsl as ir
from ..._instructions import Instruction
from ..._plan import Launch
from ..._recipe import kernel_writer
from ..._target import Target
from .registers import QUARTERS, ROW_BYTES, SIDE, TileRegisters

_STEPS = 2**14  # half a millisecond; an emulation takes far fewer
_EMULATED_STEPS = 2**4


def launch(target: Target, instruction: Instruction) -> tuple[Launch, int]:
    """The launch, which may write one float to "dst", and its number of operations."""
    steps = _EMULATED_STEPS if target.emulated else _STEPS
    operations = 2 * len(QUARTERS) * SIDE * SIDE * instruction.depth * steps * target.compute_units
    return Launch(_kernel(instruction), {"steps": steps}, (target.compute_units, 1, 1)), operations


@kernel_writer
def _kernel(instruction: Instruction) -> ir.Kernel:
    k = ir.Builder("matrix_peak")
    registers = TileRegisters(k)
    registers.configure(SIDE)  # which also clears them
    with k.loop("step", k.argument("steps")):
        for lower, right in QUARTERS:
            registers.multiply_add(instruction, lower, right)
    sums = k.allocate("sums", ir.Scalar.F32, SIDE * SIDE)
    registers.store_sums(0, 0, ir.address(sums, 0), ROW_BYTES)
    registers.release()
    with k.when(ir.load(sums, 0) > 0):  # never, but the compiler cannot know
        k.store(k.buffer("dst", ir.Scalar.F32), 0, ir.load(sums, 0))
    return k.finish(work_group=(1, 1, 1), vector_lanes=SIDE)
