"""A recurrent layer, for both front ends: one product for all its inputs, and a `Recurrence`."""

from collections.abc import Mapping

from .._problems.gemm import Matmul
from .._problems.recurrence import Cell, Recurrence
from .._problems.result import Result
from .._problems.types import F32, F64
from . import ops
from .graph import FAULT, Value, apply, node_of


def input_products(x: Value, weights: Value) -> Value:
    """`x` is (any, any, inputs) and `weights` (directions, gates * hidden, inputs).

    The result is (any, any, directions, gates * hidden), and is not rounded to halves.
    """
    directions, width, inputs = weights.shape
    rows = ops.reshape(x, (x.shape[0] * x.shape[1], inputs))
    columns = ops.swap_last_axes(ops.reshape(weights, (directions * width, inputs)))
    product = Matmul(Result(F64 if x.dtype == F64 else F32, None), ())
    return ops.reshape(apply(product, src=rows, weights=columns), (*x.shape[:2], directions, width))


def recur(
    cell: Cell,
    products: Value,
    weights: Value,
    biases: tuple[Value, Value] | None,
    optional: Mapping[str, Value | None],
    *,
    reverse: bool = False,
    batch_first: bool = False,
) -> list[Value]:
    """The hidden state at every step, and then the last states, in the type of `weights`.

    `weights` is (directions, gates * hidden, hidden). `biases` are those of the inputs and of the
    state, each (directions, gates * hidden). `batch_first` exchanges the first two axes of
    `products` and of the first result. `RecurrenceProblem` describes the `optional` inputs.
    """
    directions, _, hidden = weights.shape
    inputs = {name: value for name, value in optional.items() if value is not None}
    if biases is not None:
        bias, state_bias = (ops.cast(each, products.dtype) for each in biases)
        if cell.linear_before_reset:
            inputs["reset_bias"] = ops.cut(state_bias, 1, slice(2 * hidden, None))
            gates = ops.step("add", *(ops.cut(b, 1, slice(2 * hidden)) for b in (bias, state_bias)))
            bias = ops.concat([gates, ops.cut(bias, 1, slice(2 * hidden, None))], 1)
        else:
            bias = ops.step("add", bias, state_bias)
        # As a matrix and a row, the addition is fused into the product.
        rows = ops.reshape(products, (products.shape[0] * products.shape[1], bias.size))
        biased = ops.step("add", rows, ops.reshape(bias, (bias.size,)))
        products = ops.reshape(biased, products.shape)
    if "lengths" in inputs:
        inputs["fault"] = FAULT
    order = (1, 0, 2, 3) if batch_first else (0, 1, 2, 3)
    matrices = ops.reshape(weights, (directions * cell.gates, hidden, hidden))
    inputs = {
        "src": ops.transpose(products, order),
        "weights": ops.swap_last_axes(matrices),
    } | inputs
    node = node_of(Recurrence(Result(weights.dtype, None), cell, reverse), inputs)
    every, *last = map(node.result, node.results)
    return [ops.transpose(every, order), *last]
