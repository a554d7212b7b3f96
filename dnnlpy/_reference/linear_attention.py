"""Linear attention, a token at a time for all heads."""

from collections.abc import Mapping

import numpy as np

from .._problems.linear_attention import LinearAttentionProblem
from .rounding import Array


def attend(problem: LinearAttentionProblem, arrays: Mapping[str, Array]) -> None:
    def at(name: str, token: int) -> Array:
        return arrays[name][:, :, token].astype(np.float64)

    state = arrays["past"].astype(np.float64)
    for token in range(arrays["src"].shape[2]):
        key, update = at("keys", token)[..., None], at("values", token)[..., None, :]
        if "gates" in arrays:
            state = state * at("gates", token)[..., None]
        if "rates" in arrays:
            update = at("rates", token)[..., None, None] * (update - key.swapaxes(2, 3) @ state)
        state = state + key * update
        arrays["dst"][:, :, token] = problem.scale * (at("src", token) @ state)
        if "states" in arrays:
            arrays["states"][:, :, token] = state
    arrays["state"][...] = state
