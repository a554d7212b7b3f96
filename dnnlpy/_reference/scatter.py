"""Scatters, with indices that may repeat or be out of range."""

from collections.abc import Mapping

import numpy as np

from .._problems.scatter import ScatterProblem
from .rounding import Array

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter(problem: ScatterProblem, arrays: Mapping[str, Array]) -> None:
    src, updates, axis = arrays["src"], arrays["updates"], problem.axis
    indices = arrays["indices"].astype(np.int64)
    extents = np.array(src.shape[axis : axis + problem.depth], np.int64)
    valid = np.all((indices >= -extents) & (indices < extents), axis=-1)
    if not valid.all():
        arrays["fault"][0] = 1
    coordinates = list(np.nonzero(valid))
    coordinates[axis : axis + 1] = (indices[valid] % extents).T
    targets = np.arange(src.size).reshape(src.shape)[tuple(coordinates)]
    values = updates[valid]
    targets = np.broadcast_to(targets, values.shape)
    result = src.flatten()
    if problem.combine:
        _UFUNCS[problem.combine.steps[0].op].at(result, targets, values)
    else:
        distinct, last = np.unique(targets[::-1], return_index=True)
        result[distinct] = values[::-1][last]
    arrays["dst"][...] = result.reshape(src.shape)
