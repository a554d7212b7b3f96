"""The child process that checks AVX-VNNI on a machine. `_runtime/avx_vnni.py` starts it.

Each kernel costs a build, so there is one layer for each of the two instructions.
"""

import sys
from collections.abc import Iterator

import numpy as np

import dnnlpy as dn

from .._runtime import avx_vnni
from ..codegen._schedule import Schedule
from ..tuning._choose import forcing

# The end of each instruction's name, and the taps and schedule of a layer that takes it.
_LAYERS = (
    ("_dot(", 1, Schedule.of("direct", rows=6, vectors=2, block=56)),
    ("_pair_dot(", 3, Schedule.of("exact_winograd", tile=4, block=12)),
)


def faults(device: str) -> Iterator[str]:
    """Both operands take their whole range, so swapped operands or a saturated sum would show."""
    random = np.random.default_rng(0)
    x = np.moveaxis(random.integers(0, 256, (1, 12, 12, 32), np.uint8), -1, 1)
    quant = dn.Quant(src_zero_point=3)
    for function, taps, schedule in _LAYERS:
        w = random.integers(-128, 128, (32, 32, taps, taps), np.int8)
        with forcing(schedule):
            layer = dn.Convolution(x, w, quant=quant, device=device)
        if not any(f"= dn_{encoding}{function}" in layer.source for encoding in ("vex", "evex")):
            yield f"a convolution took the path {layer.path}"
        elif not np.array_equal(layer(x), dn.conv(x, w, quant=quant, device="reference")):
            yield f"{layer.path} differs from the reference"


def main(device: str) -> None:
    avx_vnni.is_on_trial = True
    if fault := next(faults(device), None):
        sys.exit(fault)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
