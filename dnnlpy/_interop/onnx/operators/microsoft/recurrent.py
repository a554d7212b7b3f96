"""An LSTM whose weights are bytes."""

from collections.abc import Sequence

from ....._graph import ops
from ....._graph.graph import Value
from ....._problems.recurrence import Cell
from ....._problems.result import require_shape
from ...schemas import MICROSOFT
from ...signatures import Floats, Integers
from ...table import operator
from ..quantised import takes_bytes
from ..recurrent import Direction, cells_of, layer
from .quantised import dynamic_matmul


@operator("DynamicQuantizeLSTM", MICROSOFT, **takes_bytes(1, 2))
def dynamic_lstm(
    x: Floats,
    w: Integers,
    r: Integers,
    b: Floats | None,
    sequence_lens: Integers | None,
    initial_h: Floats | None,
    initial_c: Floats | None,
    p: Floats | None,
    w_scale: Floats,
    w_zero_point: Integers,
    r_scale: Floats,
    r_zero_point: Integers,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Value]:
    """`w` and `r` are stored transposed. `x` is rounded to bytes, but the hidden state is not."""
    cell = Cell("lstm", (), clip, input_forget=bool(input_forget))
    cells = cells_of(cell, direction, activations, activation_alpha, activation_beta)
    w_factors = _for_columns("W", w, w_scale, w_zero_point)
    r_scale, r_zero_point = _for_columns("R", r, r_scale, r_zero_point)
    r = ops.dequantize(r, r_scale, r_zero_point, x.dtype)

    def multiply(x: Value, w: Value) -> Value:
        directions, width, inputs = w.shape
        rows = ops.reshape(x, (x.shape[0] * x.shape[1], inputs))
        columns = ops.swap_last_axes(ops.reshape(w, (directions * width, inputs)))
        scale, zero_point = (ops.reshape(each, (directions * width,)) for each in w_factors)
        products = dynamic_matmul(rows, columns, scale, zero_point)
        return ops.reshape(products, (*x.shape[:2], directions, width))

    w, r = ops.swap_last_axes(w), ops.swap_last_axes(r)
    optional = {"sequence_lens": sequence_lens, "initial_h": initial_h, "initial_c": initial_c}
    return layer(cells, x, w, r, b, optional | {"P": p}, direction, hidden_size, 0, multiply)


def _for_columns(name: str, weights: Value, scale: Value, zero_point: Value) -> list[Value]:
    """Both as (directions, 1, columns). A file may have one value for each direction."""
    if weights.rank != 3:
        raise ValueError(f"{name} has shape {weights.shape}; it must have 3 axes")
    directions, _, columns = weights.shape
    spread = []
    for label, value in {"scale": scale, "zero_point": zero_point}.items():
        if value.shape != (directions,):
            require_shape(f"{name}_{label}", value.shape, (directions, columns))
        spread.append(ops.expand(ops.reshape(value, (directions, 1, -1)), (directions, 1, columns)))
    return spread
