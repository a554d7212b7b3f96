"""Lowered operators that run as one program, with nothing of PyTorch's between them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ... import _sizes
from ..._graph.compiled import CompiledGraph
from ..._graph.graph import Graph, Value
from ..._graph.plans import Plans, input_tensor, with_free_sizes
from ..._graph.runnable import BoundGraph, RunnableGraph, raise_if_set
from ..._graph.settings import Settings
from ..._primitives.shortcuts import MAX_SHORTCUTS, Run, Shortcuts, report
from ..._problems import torch_views
from ..._runtime import threads
from ..._runtime.discovery import Device
from ..._sizes import Scope
from .nodes import traced
from .sizes import Sizes, Symbol
from .weights import WeightSet, WeightSets
from .writer import geometry_of, value_like, write

_NAME = "an input of the compiled model"


class Outline(NamedTuple):
    """A piece as ATen nodes."""

    nodes: list[Node]
    symbols: list[Symbol]
    arguments: list[Node]
    weights: list[Node]  # inputs that seldom change, and that are written as constants
    results: dict[Node, bool]  # whether each must have the strides that it was traced with


class Piece:
    """It has plans for each number of threads and each set of weights."""

    def __init__(self, outline: Outline, device: Device | None, settings: Settings) -> None:
        self._outline = outline
        self._device = device
        self._settings = settings
        self._weight_sets = WeightSets()
        self._plans = Plans()  # with no weight packed
        self._shortcuts = Shortcuts(MAX_SHORTCUTS)
        self._types = [traced(node).dtype for node in outline.results]
        # Nothing then has to be staged or fenced around a program.
        self._takes_addresses = bool(device and device._reads_host and not device._users_queue)

    def run(
        self, symbols: tuple[int, ...], arguments: tuple[Tensor, ...], weights: tuple[Tensor, ...]
    ) -> list[Tensor]:
        packed = self._weight_sets.current(weights) if weights else None
        if packed and not packed.is_packed:
            packed = None
            arguments += weights
        workers = min(torch.get_num_threads(), threads.get_num_threads())
        results: list[Tensor] = (packed.shortcuts if packed else self._shortcuts).call(
            workers,
            (symbols, arguments),
            lambda: self._run(workers, symbols, arguments, weights, packed),
        )
        return results

    def _run(
        self,
        workers: int,
        symbols: tuple[int, ...],
        arguments: tuple[Tensor, ...],
        weights: tuple[Tensor, ...],
        packed: WeightSet | None,
    ) -> list[Tensor]:
        if not all(map(torch_views.is_stored, arguments)):
            arguments = tuple(map(_with_memory, arguments))
        key = (workers, *[(tensor.ndim, tensor.dtype) for tensor in arguments])
        numbers = (
            *[n for tensor in arguments for n in (*tensor.shape, *tensor.stride())],
            *symbols,
        )
        plans = packed.plans if packed else self._plans

        def plan() -> RunnableGraph:
            with threads.exactly(workers):
                if not packed:
                    return self._plan(numbers, arguments, {})
                with packed.readable(weights):
                    constants = dict(zip(self._outline.weights, packed.values, strict=True))
                    return self._plan(numbers, arguments, constants)

        return self._results(plans.find(key, numbers) or plans.add(key, numbers, plan), arguments)

    def _results(self, bound: BoundGraph, arguments: Sequence[Tensor]) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for (shape, strides, _), dtype in zip(bound.outputs, self._types, strict=True)
        ]
        if bound.program and self._takes_addresses:
            fault = bound.fault_flags()
            addresses = [tensor.data_ptr() for tensor in (*arguments, *results)]
            bound.program.run([*addresses, *fault], wait=True)
            raise_if_set(fault)
            report(Run(bound.program, arguments, results, on_fault=raise_if_set if fault else None))
        else:
            bound.run(_views(arguments), _views(results))
        return results

    def _plan(
        self, numbers: tuple[int, ...], arguments: Sequence[Tensor], constants: Mapping[Node, Value]
    ) -> RunnableGraph:
        """The `numbers` are each argument's extents and strides, and then the symbols' values."""
        outline = self._outline
        reads = outline.arguments + ([] if constants else outline.weights)
        *starts, first_symbol = itertools.accumulate((2 * t.ndim for t in arguments), initial=0)
        places = dict(zip(outline.symbols, itertools.count(first_symbol)))

        def write_graph(scope: Scope) -> Callable[[], CompiledGraph]:
            given = {symbol: scope.extents.get(at, numbers[at]) for symbol, at in places.items()}
            for symbol, at in places.items():
                scope.expect(at, given[symbol])
            sizes = Sizes(given)
            inputs = {node: value_like(traced(node), sizes) for node in reads}
            geometries = []
            for (node, value), start, view in zip(
                inputs.items(), starts, _views(arguments), strict=True
            ):
                _require_as_traced(node, value, view)
                geometries.append(input_tensor(scope, start, value.shape, value.dtype, 1))
            values = write(outline.nodes, {**inputs, **constants}, sizes)
            graph = Graph(tuple(inputs.values()), tuple(values[node] for node in outline.results))
            # PyTorch tells layouts apart even by the strides of axes with one element.
            outputs = [
                geometry_of(traced(node), sizes)._replace(
                    strides=sizes.of_each(traced(node).stride())
                )
                if is_fixed
                else None
                for node, is_fixed in outline.results.items()
            ]
            return lambda: CompiledGraph(
                graph, geometries, outputs, self._device, self._settings, None, scope
            )

        batches = _batch_symbols(reads)
        free = {at: symbol in batches for symbol, at in places.items()} if self._device else {}
        return with_free_sizes(numbers, free, write_graph)


def _batch_symbols(inputs: Sequence[Node]) -> set[Symbol]:
    shapes = (traced(node).shape for node in inputs)
    firsts = (shape[0] for shape in shapes if len(shape) > 1)
    return {size.node.expr for size in firsts if isinstance(size, torch.SymInt)}


def _require_as_traced(node: Node, value: Value, view: Any) -> None:
    if (_sizes.example(value.shape), value.dtype) != (view.shape, view.dtype):
        raise RuntimeError(
            f"PyTorch traced {node.target} as giving {value}, but it gave "
            f"{view.dtype}{list(view.shape)}"
        )


def _views(tensors: Sequence[Tensor]) -> list[Any]:
    return [torch_views.view(_NAME, tensor) for tensor in tensors]


def _with_memory(tensor: Tensor) -> Tensor:
    """Autograd has tensors of zeros and negated tensors that exist only as a flag."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    tensor = tensor.resolve_neg()
    torch_views.view(_NAME, tensor)  # it raises for one whose storage has been freed
    return tensor
