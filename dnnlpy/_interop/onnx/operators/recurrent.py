"""RNN, GRU and LSTM."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from ...._graph import ops
from ...._graph.evaluate import data_of
from ...._graph.graph import Value
from ...._graph.recurrent import input_products, recur
from ...._problems.errors import IndexRangeError, UnsupportedError
from ...._problems.recurrence import USUAL_ACTIVATIONS, Activation, Cell
from ...._problems.result import require_shape
from ..table import operator

Direction = Literal["forward", "reverse", "bidirectional"]

# The parameters that each activation takes, alpha and then beta, by their default values.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "sigmoid", "softplus", "softsign", "tanh"), ()),
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    if len(activations) == 2 and direction != "bidirectional":  # as in the schema's own default
        activations = activations[:1]
    cell = Cell("rnn", (), clip)
    cells = cells_of(cell, direction, activations, activation_alpha, activation_beta)
    optional = {"sequence_lens": sequence_lens, "initial_h": initial_h}
    return layer(cells, x, w, r, b, optional, direction, hidden_size, layout)


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    cell = Cell("gru", (), clip, linear_before_reset=bool(linear_before_reset))
    cells = cells_of(cell, direction, activations, activation_alpha, activation_beta)
    optional = {"sequence_lens": sequence_lens, "initial_h": initial_h}
    return layer(cells, x, w, r, b, optional, direction, hidden_size, layout)


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    cell = Cell("lstm", (), clip, input_forget=bool(input_forget))
    cells = cells_of(cell, direction, activations, activation_alpha, activation_beta)
    optional = {"sequence_lens": sequence_lens, "initial_h": initial_h, "initial_c": initial_c}
    return layer(cells, x, w, r, b, optional | {"P": p}, direction, hidden_size, layout)


def cells_of(
    cell: Cell,
    direction: Direction,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[Cell]:
    """The cell of each direction. Only an activation that has an alpha or a beta uses one up."""
    if cell.clip is not None and not cell.clip > 0:
        raise ValueError(f"clip is {cell.clip}; it must be positive")
    usual = USUAL_ACTIVATIONS[cell.kind]
    count = len(usual) * (2 if direction == "bidirectional" else 1)
    if names and len(names) != count:
        raise ValueError(f"activations has {len(names)} names; it must have {count}")
    supplies = iter(alphas), iter(betas)
    found = []
    for text in names:
        if (defaults := _PARAMETERS.get(text.lower())) is None:
            raise UnsupportedError(f"the activation {reprlib.repr(text)}")
        found.append(Activation(text.lower(), *map(next, supplies, defaults)))
    parts = (tuple(found[i : i + len(usual)]) for i in range(0, count, len(usual)))
    return [cell._replace(activations=part or usual) for part in parts]


def layer(
    cells: list[Cell],
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    optional: Mapping[str, Value | None],
    direction: Direction,
    hidden_size: int | None,
    layout: int,
    multiply: Callable[[Value, Value], Value] = input_products,
) -> list[Value]:
    given = {"W": w, "R": r, "B": b, **optional}
    _check(cells, x, {name: v for name, v in given.items() if v}, hidden_size, layout)
    order = (1, 0, 2) if layout else (0, 1, 2)
    all_products = multiply(x, w)

    def run(cell: Cell, directions: slice, reverse: bool) -> list[Value]:
        def own(name: str, axes: Sequence[int] = (0, 1)) -> Value | None:
            value = given.get(name)
            return value and ops.cut(ops.transpose(value, axes), 0, directions)

        inputs = {"first_hidden": own("initial_h", order), "first_cell": own("initial_c", order)}
        inputs |= {"peepholes": own("P"), "lengths": given["sequence_lens"]}
        both, half = own("B"), r.shape[1]
        parts = slice(half), slice(half, None)
        biases = (ops.cut(both, 1, parts[0]), ops.cut(both, 1, parts[1])) if both else None
        products = ops.cut(all_products, 2, directions)
        weights = ops.cut(r, 0, directions)
        return recur(
            cell, products, weights, biases, inputs, reverse=reverse, batch_first=bool(layout)
        )

    if cells[0] == cells[-1]:
        y, *last = run(cells[0], slice(None), direction == "reverse")
    else:  # a kernel has one cell
        ys, *lasts = zip(
            run(cells[0], slice(1), False), run(cells[1], slice(1, 2), True), strict=True
        )
        y, last = ops.concat(ys, 2), [ops.concat(pair, 0) for pair in lasts]
    y = y if layout else ops.transpose(y, (0, 2, 1, 3))
    return [y, *(ops.transpose(state, order) for state in last)]


def _check(
    cells: list[Cell], x: Value, given: Mapping[str, Value], hidden_size: int | None, layout: int
) -> None:
    if x.rank != 3 or given["R"].rank != 3:
        raise ValueError(f"X and R have shapes {x.shape} and {given['R'].shape}; each needs 3 axes")
    hidden = given["R"].shape[2] if hidden_size is None else hidden_size
    if hidden < 1:
        raise ValueError(f"hidden_size is {hidden}; it must be positive")
    steps, batch = x.shape[layout], x.shape[1 - layout]
    directions, width = len(cells), cells[0].gates * hidden
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    shapes = {
        "W": (directions, width, x.shape[2]),
        "R": (directions, width, hidden),
        "B": (directions, 2 * width),
        "P": (directions, 3 * hidden),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
    }
    for name, value in given.items():
        require_shape(name, value.shape, shapes[name])
    if (lengths := given.get("sequence_lens")) and lengths.is_constant and lengths.size:
        low, high = int(data_of(lengths).min()), int(data_of(lengths).max())
        if low < 0 or high > steps:
            raise IndexRangeError(f"sequence_lens go from {low} to {high}, and X has {steps} steps")
