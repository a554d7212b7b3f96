"""Writes ATen nodes into our graph, and finds out which of them can be written."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._graph import ops
from ..._graph.graph import Value, constant
from ..._problems import types
from ..._problems.errors import UnsupportedError
from ..._problems.tensor import Spec, Tensor, dense, tensor_of
from .nodes import (
    arguments_of,
    is_view,
    name_of,
    picks,
    producer,
    reads_storage,
    traced,
    traced_results,
)
from .operators import OPERATORS, Expected
from .operators.common import require
from .sizes import Sizes, Symbol, find_symbols, is_dense_tensor, is_size, symbols_in

# Keys of a node's `meta`, which follows it from the joint graph into the forward or backward one.
_REFUSAL = "dnnlpy_refusal"
IS_TRAINED = "dnnlpy_is_trained"  # it depends on an input that requires a gradient
_TAKE_EMPTY_TENSORS = ("cat", "native_batch_norm_backward")


def geometry_of(tensor: torch.Tensor, sizes: Sizes) -> Tensor:
    dtype = types.parse(tensor.dtype, types.STORED)
    return tensor_of(sizes.of_each(tensor.shape), sizes.of_each(tensor.stride()), dtype)


def value_like(tensor: torch.Tensor, sizes: Sizes) -> Value:
    return Value(sizes.of_each(tensor.shape), types.parse(tensor.dtype, types.STORED))


def write(nodes: Iterable[Node], given: Mapping[Node, Value], sizes: Sizes) -> dict[Node, Any]:
    """The value of each node, or the list of its values. `given` has all that they read besides."""
    values: dict[Node, Any] = dict(given)
    for node in nodes:
        if node.target is operator.getitem:
            values[node] = values[producer(node)][node.args[1]]
        else:
            values[node] = _translate(node, values, sizes)
    return values


def _translate(node: Node, values: Mapping[Node, Any], sizes: Sizes) -> Any:
    def read(argument: Node) -> Any:
        return sizes.of(traced(argument)) if is_size(argument) else values[argument]

    has_several = isinstance(traced(node), tuple | list)
    results = [None if each is None else value_like(each, sizes) for each in traced_results(node)]
    wanted = {i: results[i] for i in (picks(node) if has_several else [0])}
    used = {i for i, like in wanted.items() if like and like.size}
    made: Any = []
    if used:
        weights = node.args[1] if len(node.args) > 1 else None
        out = Expected(
            [like.shape if like else () for like in results],
            [like.dtype if like else types.F32 for like in results],
            used,
            isinstance(weights, Node) and weights.meta.get(IS_TRAINED, False),
            lambda: _is_channels_last(geometry_of(traced(node.all_input_nodes[0]), sizes)),
        )
        arguments: Any = map_arg(arguments_of(node), read)
        named = {name: arguments[name] for name in arguments.keys() & {"statistics"}}
        positional = [each for name, each in arguments.items() if name not in named]
        made = OPERATORS[str(node.target)](out, *positional, **named)
        made = [made] if isinstance(made, Value) else made
    found = {i: _as_traced(made[i] if i in used else None, like) for i, like in wanted.items()}
    return found if has_several else found[0]


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.strides == dense(Spec(tensor.shape, tensor.dtype, "channels_last")).strides


def _as_traced(value: Value | None, like: Value | None) -> Value | None:
    if like is None:
        return None
    if not like.size:
        return constant(np.empty(like.shape, like.dtype))
    require(value, "a result to go unused")
    assert value is not None
    return ops.reshape(ops.cast(value, like.dtype), like.shape)


class Lowering:
    """Tells which of a graph's nodes can be lowered, by writing each at the traced sizes."""

    def __init__(self, graph: Graph, examples: Mapping[Symbol, int] | None = None) -> None:
        """`examples` has a value for each known symbol. By default the graph's inputs give them."""
        self.symbols = find_symbols(graph)
        self._examples = examples or {s: source.example for s, source in self.symbols.items()}
        self._sizes = Sizes(self._examples)
        self._reads_storages = any(map(reads_storage, graph.nodes))

    def knows(self, symbols: set[Symbol]) -> bool:
        return symbols <= self._examples.keys()

    def elements(self, nodes: list[Node]) -> int | None:
        """How many the nodes' tensors have at the traced sizes, if those are known."""
        if not self.knows(symbols_in(nodes)):
            return None
        tensors = filter(is_dense_tensor, (x for node in nodes for x in traced_results(node)))
        return sum(math.prod(self._sizes.of_each(tensor.shape)) for tensor in tensors)

    def takes(self, node: Node) -> bool:
        return self.refusal(node) is None

    def refusal(self, node: Node) -> str | None:
        """Why the node stays in PyTorch, if it does."""
        node = producer(node)
        if node.op != "call_function" or str(node.target) not in OPERATORS:
            return "dnnlpy lacks it"
        if not self.knows(symbols_in([node, *node.all_input_nodes])):
            return "its sizes depend on a tensor's elements"
        if _REFUSAL not in node.meta:
            try:
                self._try(node)
                node.meta[_REFUSAL] = None
            except (ValueError, TypeError, MemoryError) as error:
                node.meta[_REFUSAL] = str(error)
        found: str | None = node.meta[_REFUSAL]
        return found

    def _try(self, node: Node) -> None:
        reads = [read for read in node.all_input_nodes if not is_size(read)]
        results = [each for each in traced_results(node) if each is not None]
        for tensor in (*map(traced, reads), *results):
            is_plain = is_dense_tensor(tensor) and tensor.is_cpu and not tensor.is_neg()
            require(is_plain, "dense tensors on the CPU")
        given = {read: value_like(traced(read), self._sizes) for read in reads}
        if name_of(node) not in _TAKE_EMPTY_TENSORS and not all(x.size for x in given.values()):
            raise UnsupportedError("it has an empty tensor")
        require(not reads_storage(node), "to keep the elements in their order")
        for tensor in () if is_view(node) else results:
            geometry = geometry_of(tensor, self._sizes)
            require(not geometry.overlaps_itself(), "a result whose elements do not overlap")
            # A write to a view is traced as keeping the rest of the storage, which we do not.
            has_gaps = geometry.span[1] > geometry.size * geometry.dtype.itemsize
            is_part = has_gaps or self._sizes.of(tensor.storage_offset())
            require(not (is_part and self._reads_storages), "a result that fills its storage")
        _translate(node, given, self._sizes)
