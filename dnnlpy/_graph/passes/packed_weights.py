"""Multiplies by a packed matrix itself, where a graph dequantises all of it for a product."""

import numpy as np

from ..._problems.gemm import Matmul
from ..._problems.packing import NAMES
from ..._problems.quantized import QuantizedMatmul, TakeColumns
from ..._problems.types import BF16, F16, F32
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..rewrite import IsPrivate, rewrite
from ..views import Transpose


def keep_weights_packed(graph: Graph) -> Graph:
    return rewrite(graph, _packed_product)


def _packed_product(value: Value, _: IsPrivate) -> Value | None:
    product = value.operation
    if value.node is None or not isinstance(product, Matmul):
        return None
    weights, inputs = value["weights"], value.node.inputs
    if not (weights.is_constant and isinstance(weights.operation, Transpose)):
        return None
    rows = weights["src"]
    taken = rows.operation
    if rows.node is None or not isinstance(taken, TakeColumns):
        return None
    is_plain = value["src"].dtype in (F32, F16, BF16) and not any("zero" in n for n in inputs)
    if not (is_plain and np.array_equal(data_of(rows["src"]), np.arange(taken.shape[1]))):
        return None
    arrays = {name: each for name, each in rows.node.inputs.items() if name in NAMES}
    operation = QuantizedMatmul(product.result, product.post_ops, taken.packing, taken.shape)
    return apply(operation, **{**inputs, **arrays})
