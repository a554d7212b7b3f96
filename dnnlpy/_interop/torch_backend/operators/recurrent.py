"""LSTM, GRU and RNN, as `torch_backend/recurrent.py` keeps them."""

from collections.abc import Sequence
from functools import partial

from ...._graph import ops
from ...._graph.graph import Value
from ...._graph.recurrent import input_products, recur
from ...._problems.recurrence import USUAL_ACTIVATIONS, Activation, Cell
from .common import Expected, translates

_CELLS = {
    "lstm": Cell("lstm", USUAL_ACTIVATIONS["lstm"]),
    "gru": Cell("gru", USUAL_ACTIVATIONS["gru"], linear_before_reset=True),
    "rnn_tanh": Cell("rnn", USUAL_ACTIVATIONS["rnn"]),
    "rnn_relu": Cell("rnn", (Activation("relu"),)),
}
_GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}  # PyTorch's number for each


def _layers(
    cell: Cell, out: Expected, x: Value, hx: Value | Sequence[Value], params: Sequence[Value],
    has_biases: bool, layers: int, dropout: float, is_training: bool, bidirectional: bool,
    batch_first: bool,
) -> list[Value]:  # fmt: skip
    """`params` has the two matrices and any two biases, for each direction of each layer."""
    states = [hx] if isinstance(hx, Value) else hx
    directions, arrays = 2 if bidirectional else 1, 4 if has_biases else 2
    x = ops.transpose(x, (1, 0, 2)) if batch_first else x
    lasts = []
    for start in range(0, layers * directions, directions):
        own = params[start * arrays : (start + directions) * arrays]
        w, r, *biases = (_stacked(cell, own[i::arrays]) for i in range(arrays))
        first = {
            f"first_{name}": ops.cut(state, 0, slice(start, start + directions))
            for name, state in zip(cell.states, states, strict=True)
        }
        pair = (biases[0], biases[1]) if biases else None
        y, *last = recur(cell, input_products(x, w), r, pair, first)
        x = ops.reshape(y, (*y.shape[:2], directions * y.shape[3]))
        lasts.append(last)
    y = ops.transpose(x, (1, 0, 2)) if batch_first else x
    return [y, *(ops.concat(each, 0) for each in zip(*lasts, strict=True))]


def _stacked(cell: Cell, directions: Sequence[Value]) -> Value:
    """The directions' arrays along a new first axis, with their gates in the cell's order."""
    shape = directions[0].shape
    hidden = shape[0] // cell.gates
    gates = [
        ops.cut(array, 0, slice(gate * hidden, (gate + 1) * hidden))
        for array in directions
        for gate in _GATE_ORDERS[cell.kind]
    ]
    return ops.reshape(ops.concat(gates, 0), (len(directions), *shape))


for _name, _cell in _CELLS.items():
    translates(_name, "dnnlpy")(partial(_layers, _cell))
