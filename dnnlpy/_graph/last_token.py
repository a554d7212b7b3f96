"""Cuts a decoder's result to its last token, and with it the work that only that result needs."""

from collections import defaultdict
from collections.abc import Sequence

from .. import _sizes as sizes
from .._problems.elementwise import Elementwise
from .._problems.gemm import Matmul
from .._problems.norm import LayerNorm
from .._problems.quantized import QuantizedMatmul
from .._problems.reduce import Reduce
from . import ops
from .graph import Graph, Node, Value, apply
from .views import Expand

_TOKENS = -2  # the axis, in (batch, tokens, features)


def with_last_token(outputs: Sequence[Value], place: int) -> list[Value]:
    """The outputs, of which the one at `place` keeps only its last token."""
    whole = outputs[place]
    if whole.rank != 3 or sizes.are_same(whole.shape[_TOKENS], 1):
        return list(outputs)
    is_needed_whole: defaultdict[Value, bool] = defaultdict(bool)
    is_needed_whole.update((value, True) for i, value in enumerate(outputs) if i != place)
    trimmed = []
    for node in reversed(Graph((), tuple(outputs)).nodes()):
        names = _read_by_token(node, whole.shape[_TOKENS])
        if names is None or is_needed_whole[node.result()]:
            names = []
        else:
            trimmed.append((node, names))
        is_needed_whole.update((v, True) for name, v in node.inputs.items() if name not in names)

    lasts: dict[Value, Value] = {}

    def last(value: Value) -> Value:
        return lasts.get(value) or ops.cut(value, _TOKENS, slice(-1, None))

    for node, names in reversed(trimmed):
        value = node.result()
        inputs = {name: last(x) if name in names else x for name, x in node.inputs.items()}
        if isinstance(node.operation, Expand):
            lasts[value] = ops.expand(inputs["src"], (value.shape[0], 1, value.shape[2]))
        else:
            lasts[value] = apply(node.operation, **inputs)
    return [last(value) if i == place else value for i, value in enumerate(outputs)]


def _read_by_token(node: Node, tokens: int) -> list[str] | None:
    """The inputs of which each token's result reads only that token. None if it reads others."""
    operation = node.operation
    if len(node.results) > 1 or node.result().rank != 3:
        return None
    if not sizes.are_same(node.result().shape[_TOKENS], tokens):
        return None
    if isinstance(operation, Matmul | QuantizedMatmul):
        is_plain = node.inputs["src"].rank == 3 and not operation.post_ops
        has_matrix = "weights" not in node.inputs or node.inputs["weights"].rank > 1
        others = (x for name, x in node.inputs.items() if name != "src")
        return ["src"] if is_plain and has_matrix and all(x.is_constant for x in others) else None
    is_along_features = isinstance(operation, LayerNorm | Reduce) and operation.axes == (2,)
    if isinstance(operation, Elementwise | Expand) or (
        is_along_features and node.inputs["src"].rank == 3
    ):
        return [name for name, x in node.inputs.items() if x.rank > 1 and x.shape[_TOKENS] != 1]
    return None
