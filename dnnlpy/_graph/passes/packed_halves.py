"""Keeps weights of float16 and bfloat16 at that width for a product of one row.

Such a product only waits for memory, and the panels of the general product would hold float32.
"""

from weakref import WeakValueDictionary

from ... import _sizes as sizes
from ..._problems.gemm import Matmul
from ..._problems.packing import CODES, SCALES, Packing
from ..._problems.quantized import QuantizedMatmul
from ..._problems.types import BF16, F16, F32
from ...codegen._arch import Arch
from ...codegen._target import Target
from ..evaluate import data_of
from ..graph import Graph, Value, apply, constant
from ..rewrite import IsPrivate, rewrite

_LEAST_WEIGHTS = 2**16  # fewer stay in the cache
_LEAST_COLUMNS = 128  # fewer are too few panels to share out
_MAX_DEPTH = 2**15  # a longer sum needs the general product's carries

# By the weights and the array's name. Each lasts as long as some plan reads it.
_packed: WeakValueDictionary[tuple[Value, str], Value] = WeakValueDictionary()


def pack_halves(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, _streamed) if target.arch is Arch.cpu else graph


def _streamed(value: Value, _: IsPrivate) -> Value | None:
    product = value.operation
    if value.node is None or not isinstance(product, Matmul):
        return None
    src, weights, inputs = value["src"], value["weights"], value.node.inputs
    if not (weights.is_constant and weights.rank == 2 and weights.dtype in (F16, BF16)):
        return None
    depth, count = weights.shape
    is_large = weights.size >= _LEAST_WEIGHTS and count >= _LEAST_COLUMNS and depth <= _MAX_DEPTH
    if not (is_large and src.dtype in (F32, F16, BF16) and sizes.are_same(value.size, count)):
        return None
    packing = Packing.of_halves(weights.dtype)
    found = {name: _packed.get((weights, name)) for name in (CODES, SCALES)}
    arrays = {name: each for name, each in found.items() if each}
    if len(arrays) < len(found):
        arrays = {n: constant(a) for n, a in packing.pack_halves(data_of(weights).T).items()}
        _packed.update(((weights, name), each) for name, each in arrays.items())
    operation = QuantizedMatmul(product.result, product.post_ops, packing, (depth, count))
    return apply(operation, **{**inputs, **arrays})
