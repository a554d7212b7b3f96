"""Lowered operators that run as one program, with nothing of PyTorch's between them."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._graph.compiled import CompiledGraph
from ..._graph.graph import Graph, Value
from ..._graph.settings import Settings
from ..._model.model import MAX_PLANS
from ..._problems import torch_views
from ..._runtime import threads
from ..._runtime.array import geometry
from ..._runtime.discovery import Device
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


class _PiecePlan(NamedTuple):
    compiled: CompiledGraph
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and type
    takes_addresses: bool  # nothing has to be staged, fenced or checked around the program


class Piece:
    """It has a plan for each geometry of its inputs, number of threads and set of weights."""

    def __init__(self, outline: Outline, device: Device | None, settings: Settings) -> None:
        self._outline = outline
        self._device = device
        self._settings = settings
        self._weight_sets = WeightSets()
        self._plans: OrderedDict[Hashable, _PiecePlan] = OrderedDict()  # with no weight packed
        self._lock = threading.RLock()

    def run(
        self, symbols: tuple[int, ...], arguments: tuple[Tensor, ...], weights: tuple[Tensor, ...]
    ) -> list[Tensor]:
        packed = self._weight_sets.current(weights) if weights else None
        if packed and not packed.is_packed:
            packed = None
            arguments += weights
        if not all(map(torch_views.is_stored, arguments)):
            arguments = tuple(map(_with_memory, arguments))
        plan = self._plan(symbols, arguments, packed, weights)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for shape, strides, dtype in plan.results
        ]
        if plan.takes_addresses:
            assert plan.compiled.program is not None
            addresses = [tensor.data_ptr() for tensor in (*arguments, *results)]
            plan.compiled.program.run(addresses, wait=True)
        else:
            plan.compiled.run(_views(arguments), _views(results))
        return results

    def _plan(
        self,
        symbols: tuple[int, ...],
        arguments: Sequence[Tensor],
        packed: WeightSet | None,
        weights: Sequence[Tensor],
    ) -> _PiecePlan:
        workers = min(torch.get_num_threads(), threads.get_num_threads())
        key = (workers, symbols, *[(t.shape, t.stride(), t.dtype) for t in arguments])
        plans = packed.plans if packed else self._plans
        with self._lock:
            if key in plans:
                plans.move_to_end(key)
                return plans[key]
            sizes = Sizes(dict(zip(self._outline.symbols, symbols, strict=True)))
            with threads.exactly(workers):
                if packed:
                    constants = dict(zip(self._outline.weights, packed.values, strict=True))
                    with packed.readable(weights):
                        plan = self._compile(sizes, arguments, constants)
                else:
                    plan = self._compile(sizes, arguments, {})
            plans[key] = plan
            if len(plans) > MAX_PLANS:
                plans.popitem(last=False)
            return plan

    def _compile(
        self, sizes: Sizes, arguments: Sequence[Tensor], constants: Mapping[Node, Value]
    ) -> _PiecePlan:
        outline, views = self._outline, _views(arguments)
        reads = outline.arguments + ([] if constants else outline.weights)
        inputs = {node: value_like(traced(node), sizes) for node in reads}
        for (node, value), view in zip(inputs.items(), views, strict=True):
            if (value.shape, value.dtype) != (view.shape, view.dtype):
                raise RuntimeError(
                    f"PyTorch traced {node.target} as giving {value}, but it gave "
                    f"{view.dtype}{list(view.shape)}"
                )
        values = write(outline.nodes, {**inputs, **constants}, sizes)
        graph = Graph(tuple(inputs.values()), tuple(values[node] for node in outline.results))
        outputs = [
            geometry_of(traced(node), sizes) if is_fixed else None
            for node, is_fixed in outline.results.items()
        ]
        geometries = list(map(geometry, views))
        compiled = CompiledGraph(graph, geometries, outputs, self._device, self._settings)
        results = []
        for (node, is_fixed), made in zip(outline.results.items(), compiled.outputs, strict=True):
            # PyTorch tells layouts apart even by the strides of axes with one element.
            strides = sizes.of_each(traced(node).stride()) if is_fixed else made.strides
            results.append((made.shape, strides, traced(node).dtype))
        program = compiled.program
        is_direct = program is not None and program.runs_directly_on([*views, None])  # type: ignore[list-item]
        return _PiecePlan(compiled, results, is_direct and not compiled.fault_flags())


def _views(tensors: Sequence[Tensor]) -> list[Any]:
    return [torch_views.view(_NAME, tensor) for tensor in tensors]


def _with_memory(tensor: Tensor) -> Tensor:
    """Autograd has tensors of zeros and negated tensors that exist only as a flag."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    tensor = tensor.resolve_neg()
    torch_views.view(_NAME, tensor)  # it raises for one whose storage has been freed
    return tensor
