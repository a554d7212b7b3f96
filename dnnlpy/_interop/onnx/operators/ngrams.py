"""TfIdfVectorizer on tokens that are integers. It is a host step: a walk with a dictionary."""

from collections import defaultdict
from typing import Literal

import numpy as np

from ...._primitives.arrays import require_room
from ...._problems.tensor import Spec
from ...._problems.types import F32
from ..table import Array, operator
from .common import require_length


@operator("TfIdfVectorizer", since=9, is_host_step=True)
def count_ngrams(
    x: Array,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    weights: list[float] | None = None,
) -> Array:
    """As in ONNX Runtime, the weights belong to the result's columns."""
    if x.ndim not in (1, 2) or min(ngram_indexes, default=-1) < 0 or max_skip_count < 0:
        raise ValueError("it takes a vector or a matrix, and no negative index or skip count")
    rows, width = np.atleast_2d(x), max(ngram_indexes) + 1
    require_room(Spec((len(rows), width), F32))
    counts = np.zeros((len(rows), width), F32)
    for length, columns in _columns(pool_int64s or [], ngram_counts, ngram_indexes).items():
        if not min_gram_length <= length <= max_gram_length:
            continue
        longest = 1 if length == 1 else min(max_skip_count + 1, (x.shape[-1] - 1) // (length - 1))
        for row, tokens in zip(counts, rows.tolist(), strict=True):
            for step in range(1, longest + 1):
                for gram in zip(*(tokens[i * step :] for i in range(length)), strict=False):
                    if gram in columns:
                        row[columns[gram]] += 1
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        require_length("weights", weights[:width], width)
        counts *= np.array(weights[:width], F32)
    return counts.reshape(*x.shape[:-1], width)


def _columns(
    pool: list[int], starts: list[int], indexes: list[int]
) -> dict[int, dict[tuple[int, ...], int]]:
    """For each length, the column of the result that counts each n-gram."""
    grams: list[tuple[int, ...]] = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts does not cut whole {length}-grams out of the pool")
        grams += (tuple(pool[first : first + length]) for first in range(start, end, length))
    require_length("ngram_indexes", indexes, len(grams))
    columns: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    for gram, index in zip(grams, indexes, strict=True):
        columns[len(gram)][gram] = index
    return columns
