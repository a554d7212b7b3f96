"""Gathers, with indices that may be out of range."""

from collections.abc import Mapping

import numpy as np

from .._problems.gather import GatherProblem
from .rounding import Array


def gather(problem: GatherProblem, arrays: Mapping[str, Array]) -> None:
    src, dst, axis = arrays["src"], arrays["dst"], problem.axis
    extent = src.shape[axis]
    indices = arrays["indices"].astype(np.int64)
    valid = (indices >= (-extent if problem.negative else 0)) & (indices < extent)
    if not valid.all():  # those indices pick from a slice of zeros after the end
        arrays["fault"][0] = 1
        zeros = np.zeros((*src.shape[:axis], 1, *src.shape[axis + 1 :]), src.dtype)
        src = np.concatenate([src, zeros], axis)
    indices = np.where(valid, np.where(indices < 0, indices + extent, indices), extent)
    if problem.elements:
        used = tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))
        dst[...] = np.take_along_axis(src[used], indices, axis)
    else:
        dst[...] = np.take(src, indices, axis)
