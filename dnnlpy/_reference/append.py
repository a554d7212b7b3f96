"""New rows for a cache."""

from collections.abc import Mapping

import numpy as np

from .._problems.append import Append
from .rounding import Array


def append(problem: Append, arrays: Mapping[str, Array]) -> None:
    past, count, dst = arrays["src"].shape[2], arrays["rows"].shape[2], arrays["dst"]
    dst[:, :, :past] = arrays["src"]
    for b, start in enumerate(np.clip(arrays["starts"], 0, min(past, problem.end - count))):
        dst[b, :, start : start + count] = arrays["rows"][b]
        dst[b, :, start + count : problem.end] = 0
