"""The largest or smallest elements, by a stable sort."""

from collections.abc import Mapping

import numpy as np

from .._problems.top_k import TopKProblem
from .._problems.types import FLOATS
from .rounding import Array


def top_k(problem: TopKProblem, arrays: Mapping[str, Array]) -> None:
    src, dst = arrays["src"], arrays["dst"]
    keys = src.astype(np.float64) if src.dtype in FLOATS else src
    if problem.largest:  # reversed twice, so that the earlier of equal elements stays first
        order = src.shape[1] - 1 - np.argsort(keys[:, ::-1], 1, kind="stable")[:, ::-1]
    else:
        order = np.argsort(keys, 1, kind="stable")
    arrays["indices"][...] = chosen = order[:, : dst.shape[1]]
    dst[...] = np.take_along_axis(src, chosen, 1)
