"""Elementwise chains, and concatenation."""

from collections.abc import Mapping

import numpy as np

from .._problems.concat import ConcatProblem, source_name
from .._problems.elementwise import MapProblem
from .epilogue import store_elements
from .rounding import Array
from .windows import blocks


def elementwise(problem: MapProblem, arrays: Mapping[str, Array]) -> None:
    for block in blocks(arrays["dst"].shape, 1):
        store_elements(problem.epilogue, np.asarray(arrays["src"][block]), arrays, block)


def concat(problem: ConcatProblem, arrays: Mapping[str, Array]) -> None:
    start = 0
    for i, epilogue in enumerate(problem.epilogues):
        src = arrays[source_name(i)]
        end = start + src.shape[problem.axis]
        part = (*[slice(None)] * problem.axis, slice(start, end))
        slices = {name: arrays[name][part] for name in ("dst", *epilogue.operands)}
        elementwise(MapProblem(epilogue), {**slices, "src": src})
        start = end
