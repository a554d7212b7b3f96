"""The front end for `torch.export`'s programs. It translates with the table of the backend."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _sizes
from .._graph.graph import Value, constant
from .._model.recording import Family
from .._model.source import ModelSource, Port
from .._problems import torch_views, types
from .._problems.errors import UnsupportedError
from .torch_backend.nodes import aten, name_of, producer, traced
from .torch_backend.operators import OPERATORS
from .torch_backend.recurrent import decompose_into_twins
from .torch_backend.sizes import Sizes, Symbol, is_dense_tensor, is_size, symbols_in
from .torch_backend.writer import Lowering, value_like, write
from .torch_release import explaining_missing_names

RELEASE = str(torch.__version__)  # its decompositions have a say in the graph


@explaining_missing_names()
def read(source: Any) -> ModelSource:
    """From a program or its .pt2 file. The result depends on neither afterwards."""
    program = source if isinstance(source, ExportedProgram) else torch.export.load(source)
    # PyTorch takes apart whatever the table lacks, and replaces the operators that work in place.
    decompositions = torch.export.default_decompositions()
    for operator in list(decompositions):
        if str(operator) in OPERATORS:
            del decompositions[operator]
    decompose_into_twins(decompositions)
    _forget_derived_ranges(program)
    return _ExportSource(program.run_decompositions(decompositions), _guards_of(program))


def _forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading notes a range for a size such as `2 * s`, on which `run_decompositions` then fails.

    That range follows from the symbol's own, so the program means the same without it.
    """
    mode = detect_fake_mode([traced(node) for node in program.graph.find_nodes(op="placeholder")])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]


def _guards_of(program: ExportedProgram) -> Any:
    """The function that checks what tracing has assumed of the dynamic sizes, if there is one."""
    return getattr(program.module(), "_guards_fn", None) if program.range_constraints else None


class _Blank(NamedTuple):
    """What PyTorch's guards ask of an input. Unlike a tensor, it may have free sizes."""

    shape: tuple[int, ...]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def __getattr__(self, name: str) -> Any:
        return getattr(_meta_tensor(self.shape), name)


def _meta_tensor(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(_sizes.pinned(shape), device="meta")


class _ExportSource:
    described: Any = None  # as a saved file has it

    def __init__(self, program: ExportedProgram, guards: Any) -> None:
        graph, signature = program.graph, program.graph_signature
        specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        self._guards = guards
        self._ranges = program.range_constraints
        self._given = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self._inputs = {node.name: node for node in self._given if is_dense_tensor(traced(node))}
        self._sources = _symbol_sources(self._inputs)
        results: Any = graph.output_node().args[0]
        self._outputs = [node for node in results if node is not None]
        calls = [node for node in graph.nodes if node.op == "call_function"]
        self._assertions = [n.args[:2] for n in calls if n.target is aten._assert_scalar.default]
        self._nodes = [n for n in calls if not (is_size(n) or name_of(n).startswith("_assert_"))]
        self._require_supported(program, [n for n in calls if name_of(n) == "_assert_async"])
        stored = {**program.state_dict, **program.constants}
        self._constants = {
            node: constant(np.array(torch_views.view(node.name, stored[str(spec.target)])))
            for node, spec in specs.items()
            if spec.kind != InputKind.USER_INPUT and node.users
        }
        self.inputs = {name: _port(traced(node)) for name, node in self._inputs.items()}
        self.outputs = {f"output{i}": _port(traced(node)) for i, node in enumerate(self._outputs)}

    def _require_supported(self, program: ExportedProgram, checks: list[Node]) -> None:
        examples = {
            name: [n if isinstance(n, int) else n.node.hint for n in traced(node).shape]
            for name, node in self._inputs.items()
        }
        lowering = Lowering(program.graph, self._solve(examples))
        lacking = Counter(
            f"{node.target} ({refusal})"
            for node in (*self._nodes, *checks)
            if producer(node) is node and (refusal := lowering.refusal(node))
        )
        for node in program.graph.nodes:
            if is_size(node) and not lowering.knows(symbols_in([node])):
                lacking["a number that is an input, or that depends on a tensor's elements"] += 1
        for spec in program.graph_signature.output_specs:
            if spec.kind != OutputKind.USER_OUTPUT:
                lacking["a write to an input or a buffer"] += 1
        for node in self._outputs:
            if not (isinstance(node, Node) and is_dense_tensor(traced(node))):
                lacking["a result that is no tensor"] += 1
        if lacking:
            listed = "".join(f"\n  {count} x {what}" for what, count in lacking.items())
            raise UnsupportedError(f"the program has what dnnlpy does not support:{listed}")

    def write(self, inputs: dict[str, Any]) -> dict[str, Value]:
        shapes = {name: value.shape for name, value in inputs.items()}
        if refusal := _sizes.decided(self._refusal, tuple(shapes.items())):
            raise ValueError(refusal)
        return self._written(inputs)

    def family(self) -> Family:
        """A point has the extents from which the symbols' values follow."""
        places = [source[:2] for source in self._sources.values()]
        traced_shapes = {name: traced(node).shape for name, node in self._inputs.items()}

        def inputs_at(point: Sequence[int]) -> dict[str, Value]:
            extents: dict[str, dict[int, int]] = {name: {} for name in self._inputs}
            for (name, axis), extent in zip(places, point, strict=True):
                extents[name][axis] = extent
            sizes = Sizes(self._solve(extents))
            return {name: value_like(traced(node), sizes) for name, node in self._inputs.items()}

        free = {
            name: {axis: size for axis, size in enumerate(port.shape or ()) if type(size) is str}
            for name, port in self.inputs.items()
        }
        example = tuple(traced_shapes[name][axis].node.hint for name, axis in places)
        return Family(example, inputs_at, free, self._written_with_guards)

    def _written_with_guards(self, inputs: dict[str, Any]) -> list[Value]:
        """The program's conditions become guards on the sizes, which a file can hold."""
        if refusal := self._refusal(tuple((name, x.shape) for name, x in inputs.items()), _Blank):
            raise ValueError(refusal)
        return list(self._written(inputs).values())

    def _written(self, inputs: dict[str, Any]) -> dict[str, Value]:
        sizes = Sizes(self._solve({name: value.shape for name, value in inputs.items()}))
        given = {node: inputs[name] for name, node in self._inputs.items()}
        values = write(self._nodes, given | self._constants, sizes)
        return {name: values[node] for name, node in zip(self.outputs, self._outputs, strict=True)}

    def _solve(self, shapes: Mapping[str, Any]) -> dict[Symbol, int]:
        return {
            symbol: (shapes[name][axis] - offset) // factor
            for symbol, (name, axis, factor, offset) in self._sources.items()
        }

    def _refusal(
        self,
        named_shapes: tuple[tuple[str, tuple[int, ...]], ...],
        blank: Callable[[Any], Any] = _meta_tensor,
    ) -> str | None:
        """Why the program does not take inputs of these shapes, if it does not."""
        shapes = dict(named_shapes)
        sizes = Sizes(self._solve(shapes))
        for name, node in self._inputs.items():
            shape = shapes[name]
            if (expected := sizes.of_each(traced(node).shape)) != shape:
                return (
                    f"the input {name!r} has shape {shape}; the program ties its sizes to each "
                    f"other, and so takes {expected}"
                )
            for size, extent in zip(traced(node).shape, shape, strict=True):
                bounds = None if isinstance(size, int) else self._ranges.get(size.node.expr)
                # Tracing takes every dynamic size to be at least 2, but PyTorch lets 0 and 1 pass.
                if bounds and (
                    extent > float(bounds.upper) or max(extent, 2) < float(bounds.lower)
                ):
                    return (
                        f"the input {name!r} has shape {shape}; the program takes from "
                        f"{bounds.lower} to {bounds.upper} in place of {extent}"
                    )
        blanks = (
            blank(shapes[node.name]) if node.name in shapes else traced(node)
            for node in self._given
        )
        try:
            for condition, message in self._assertions:
                holds = sizes.of(traced(condition)) if isinstance(condition, Node) else condition
                if not holds:
                    raise AssertionError(message)
            if self._guards:
                self._guards(*blanks)
        except AssertionError as error:
            return f"the program does not take the shapes {shapes}: {error}"
        return None


def _symbol_sources(inputs: Mapping[str, Node]) -> dict[Symbol, tuple[str, int, int, int]]:
    """For each symbol: an input, and an axis whose extent is `factor * symbol + offset`."""
    found: dict[Symbol, tuple[str, int, int, int]] = {}
    for name, node in inputs.items():
        for axis, size in enumerate(traced(node).shape):
            if symbols := () if isinstance(size, int) else size.node.expr.free_symbols:
                symbol, *_ = symbols
                line = size.node.expr.as_poly(symbol)
                found.setdefault(symbol, (name, axis, int(line.LC()), int(line.TC())))
    return found


def _port(tensor: torch.Tensor) -> Port:
    shape = tuple(size if isinstance(size, int) else str(size) for size in tensor.shape)
    try:
        return Port(shape, types.parse(tensor.dtype, types.STORED))
    except TypeError:
        raise UnsupportedError(f"an input or a result has the type {tensor.dtype}") from None
