"""Attention, for a block of queries at a time."""

from collections.abc import Mapping

import numpy as np

from .._problems.attention import FOR_EACH_HEAD, AttentionProblem
from .._problems.types import BOOL
from .epilogue import store
from .rounding import Array, widen
from .windows import blocks


def attention(problem: AttentionProblem, arrays: Mapping[str, Array]) -> None:
    for batch in np.ndindex(problem.batch):
        own = {name: arrays[name][batch].item() for name in FOR_EACH_HEAD if name in arrays}
        read = slice(max(own.get("lengths", problem.keys), 0))
        keys, values = (widen(arrays[n][batch][read], problem.sum_type) for n in ("keys", "values"))
        for (rows,) in blocks((problem.queries,), problem.keys):
            scores = problem.scale * widen(arrays["src"][batch][rows], problem.sum_type) @ keys.T
            if problem.soft_cap:
                scores = problem.soft_cap * np.tanh(scores / problem.soft_cap)
            if "mask" in arrays:
                mask = arrays["mask"][batch][rows, read]
                if mask.dtype == BOOL:
                    scores = np.where(mask, scores, problem.hidden_score)
                else:
                    scores += mask
            positions = np.arange(rows.start, rows.stop)[:, None] + own.get("offsets", 0)
            if problem.is_causal:
                scores[positions < np.arange(len(keys))] = -np.inf
            if problem.window:
                scores[positions - problem.window >= np.arange(len(keys))] = -np.inf
            if "sinks" in own:
                scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=own["sinks"])
            sums = _softmax(scores, problem.undefined_rows)[:, : len(keys)] @ values
            block = (*(slice(i, i + 1) for i in batch), rows, slice(None))
            store(problem.epilogue, sums.reshape((1,) * len(batch) + sums.shape), arrays, block)


def _softmax(scores: Array, undefined_rows: str) -> Array:
    top = scores.max(1, keepdims=True, initial=-np.inf)
    weights: Array = np.exp(scores - top)
    weights /= weights.sum(1, keepdims=True)
    if undefined_rows == "nan":
        return weights
    return np.where(np.isnan(weights) if undefined_rows == "zero" else top == -np.inf, 0, weights)
