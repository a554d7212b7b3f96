"""Recurrent cells, a step at a time for all the sequences that have not ended."""

from collections.abc import Callable, Mapping

import numpy as np

from .._problems.recurrence import Cell, RecurrenceProblem
from .rounding import Array, round_to, widen

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "affine": lambda x, a, b: a * x + b,
    "elu": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "leakyrelu": lambda x, a, b: np.where(x >= 0, x, a * x),
    "relu": lambda x, a, b: np.maximum(x, 0),
    "scaledtanh": lambda x, a, b: a * np.tanh(b * x),
    "sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "softsign": lambda x, a, b: x / (1 + np.abs(x)),
    "tanh": lambda x, a, b: np.tanh(x),
    "thresholdedrelu": lambda x, a, b: np.where(x < a, 0, x),
}


def recur(problem: RecurrenceProblem, arrays: Mapping[str, Array]) -> None:
    cell, batch, hidden = problem.cell, problem.batch, problem.hidden
    lengths = arrays.get("lengths", np.full(batch, problem.steps))
    if (is_invalid := (lengths < 0) | (lengths > problem.steps)).any():
        arrays["fault"][0] = 1
        lengths = np.where(is_invalid, 0, lengths)

    def given(name: str, direction: int, *shape: int) -> Array:
        if name not in arrays:
            return np.zeros(shape)
        return widen(arrays[name][direction], problem.sum_type).reshape(shape)

    dst = arrays["dst"]
    dst[...] = 0
    for direction, matrices in enumerate(np.split(arrays["weights"], problem.directions)):
        weights = widen(matrices, problem.sum_type)
        h, c = (given(f"first_{name}", direction, batch, hidden) for name in ("hidden", "cell"))
        peepholes = given("peepholes", direction, 3, hidden) if "peepholes" in arrays else None
        reset_bias = given("reset_bias", direction, hidden)
        for step in range(lengths.max(initial=0)):
            (rows,) = np.nonzero(step < lengths)
            times = lengths[rows] - 1 - step if direction or problem.reverse else step
            products = widen(arrays["src"][times, rows, direction], problem.sum_type)
            x = np.stack(np.split(products, cell.gates, axis=1))
            if cell.kind == "lstm":
                h[rows], c[rows] = _lstm(cell, x + h[rows] @ weights, c[rows], peepholes)
            elif cell.kind == "gru":
                h[rows] = _gru(cell, x, h[rows], weights, reset_bias)
            else:
                h[rows] = _gate(cell, 0, x[0] + h[rows] @ weights[0])
            dst[times, rows, direction] = round_to(h[rows], dst.dtype)
        for name, state in zip(cell.states, (h, c), strict=False):
            last = np.where(lengths[:, None] > 0, state, 0)
            arrays[f"last_{name}"][direction] = round_to(last, dst.dtype)


def _lstm(cell: Cell, sums: Array, c: Array, peepholes: Array | None) -> tuple[Array, Array]:
    def gate(number: int, state: Array) -> Array:
        return _gate(
            cell, 0, sums[number] + (0 if peepholes is None else peepholes[number] * state)
        )

    admitted = gate(0, c)
    kept = 1 - admitted if cell.input_forget else gate(2, c)
    c = kept * c + admitted * _gate(cell, 1, sums[3])
    return gate(1, c) * _activated(cell, 2, c), c


def _gru(cell: Cell, x: Array, h: Array, weights: Array, reset_bias: Array) -> Array:
    update, reset = _gate(cell, 0, x[:2] + h @ weights[:2])
    if cell.linear_before_reset:
        recalled = reset * (h @ weights[2] + reset_bias)
    else:
        recalled = (reset * h) @ weights[2]
    return np.asarray((1 - update) * _gate(cell, 1, x[2] + recalled) + update * h)


def _gate(cell: Cell, activation: int, x: Array) -> Array:
    clipped = x if cell.clip is None else np.clip(x, -cell.clip, cell.clip)
    return _activated(cell, activation, clipped)


def _activated(cell: Cell, activation: int, x: Array) -> Array:
    name, alpha, beta = cell.activations[activation]
    return _ACTIVATIONS[name](x, alpha, beta)
