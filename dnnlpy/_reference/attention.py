"""Attention, for a block of queries at a time."""

from collections.abc import Mapping

import numpy as np

from .._problems.attention import AttentionProblem
from .._problems.types import BOOL
from .epilogue import store
from .rounding import Array, widen
from .windows import blocks


def attention(problem: AttentionProblem, arrays: Mapping[str, Array]) -> None:
    for batch in np.ndindex(problem.batch):
        keys, values = (widen(arrays[name][batch], problem.sum_type) for name in ("keys", "values"))
        for (rows,) in blocks((problem.queries,), problem.keys):
            scores = problem.scale * widen(arrays["src"][batch][rows], problem.sum_type) @ keys.T
            if "mask" in arrays:
                mask = arrays["mask"][batch][rows]
                if mask.dtype == BOOL:
                    scores = np.where(mask, scores, problem.hidden_score)
                else:
                    scores += mask
            if problem.is_causal:
                scores[
                    np.arange(rows.start, rows.stop)[:, None] < np.arange(problem.keys)
                ] = -np.inf
            sums = _softmax(scores, problem.undefined_rows) @ values
            block = (*(slice(i, i + 1) for i in batch), rows, slice(None))
            store(problem.epilogue, sums.reshape((1,) * len(batch) + sums.shape), arrays, block)


def _softmax(scores: Array, undefined_rows: str) -> Array:
    top = scores.max(1, keepdims=True, initial=-np.inf)
    weights: Array = np.exp(scores - top)
    weights /= weights.sum(1, keepdims=True)
    if undefined_rows == "nan":
        return weights
    return np.where(np.isnan(weights) if undefined_rows == "zero" else top == -np.inf, 0, weights)
