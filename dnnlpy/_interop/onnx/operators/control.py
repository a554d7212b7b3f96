"""Control flow. A branch or a body is planned as a model of its own, whenever it first runs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._model.source import Port
from ...._primitives.arrays import require_room
from ...._problems.tensor import Spec
from ...._problems.types import F32, S64
from ..host_steps import BoundBody, one_value, tensor
from ..nodes import OnnxNode
from ..table import Array, Subgraph, Tensors, operator
from .common import require_length


def _require_counts(node: OnnxNode, name: str, inputs: int, outputs: int) -> None:
    body = node.attributes[name]
    if len(body.inputs) != inputs:
        raise ValueError(f"its {name} has {len(body.inputs)} inputs, and must have {inputs}")
    if len(body.outputs) < outputs:
        raise ValueError(f"its {name} has {len(body.outputs)} of {outputs} outputs")


def _check_branches(node: OnnxNode) -> None:
    for name in node.attributes:
        _require_counts(node, name, 0, len(node.outputs))
    for place, output in enumerate(node.outputs):
        dtypes = {body.outputs[place].dtype for body in node.bodies.values()}
        output.dtype = dtypes.pop() if len(dtypes) == 1 else None


@operator("If", check=_check_branches)
def branch(condition: bool, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return then_branch() if condition else else_branch()


def _check_loop(node: OnnxNode) -> None:
    carried = max(len(node.inputs) - 2, 0)
    _require_counts(node, "body", 2 + carried, 1 + max(carried, len(node.outputs)))


@operator("Loop", is_host_step=True, check=_check_loop)
def loop(
    count: int | None = None, condition: Array | None = None, *carried: Any, body: BoundBody
) -> tuple[Any, ...]:
    """As in ONNX Runtime, the body's condition also ends a loop that was given none."""
    state = (np.array(True) if condition is None else condition, *carried)
    stacks = [_Stack(port) for port in body.stated[len(state) :]]
    for i in itertools.count() if count is None else range(count):
        if not one_value("the condition", state[0]):
            break
        results = body(np.array(i, S64), *state)
        state = results[: len(state)]
        for stack, result in zip(stacks, results[len(state) :], strict=True):
            stack.append(result)
    return (*state[1:], *(stack.array() for stack in stacks))


def _check_scan(node: OnnxNode) -> None:
    count = len(node.inputs) - (node.schema.version < 9)
    scanned = node.attributes["num_scan_inputs"]
    if not 1 <= scanned <= count:
        raise ValueError(f"num_scan_inputs is {scanned}; it must be from 1 to {count}")
    _require_counts(node, "body", count, max(count - scanned, len(node.outputs)))


@operator("Scan", since=8, is_host_step=True, check=_check_scan)
def scan(
    *given: Array,
    body: BoundBody,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    version: int,
) -> tuple[Any, ...]:
    state, scanned = given[:-num_scan_inputs], given[-num_scan_inputs:]
    if version < 9:
        return _scan_of_batch(body, state[0], state[1:], scanned, directions)
    inputs = [
        np.moveaxis(x, normalize_axis_index(axis, x.ndim), 0)[::step]
        for x, (axis, step) in zip(
            scanned, _ways(len(scanned), scan_input_axes, scan_input_directions), strict=True
        )
    ]
    final, stacked = _scanned(body, state, inputs)
    ways = _ways(len(stacked), scan_output_axes, scan_output_directions)
    outputs = (
        np.moveaxis(y[::step], 0, axis) for y, (axis, step) in zip(stacked, ways, strict=True)
    )
    return (*final, *outputs)


def _ways(
    count: int, axes: list[int] | None, directions: list[int] | None
) -> list[tuple[int, int]]:
    """The axis and the step of each array that is scanned."""
    axes, directions = axes or [0] * count, directions or [0] * count
    require_length("the list of axes", axes, count)
    require_length("the list of directions", directions, count)
    if not set(directions) <= {0, 1}:
        raise ValueError(f"the directions {directions} must each be 0 or 1")
    return [(axis, 1 - 2 * each) for axis, each in zip(axes, directions, strict=True)]


def _scanned(
    body: BoundBody, state: Sequence[Any], inputs: Sequence[Array]
) -> tuple[Sequence[Any], list[Array]]:
    """Along the first axis."""
    if len({len(x) for x in inputs}) > 1:
        raise ValueError(f"the scanned inputs have lengths {[len(x) for x in inputs]}, not one")
    stacks = [_Stack(port) for port in body.stated[len(state) :]]
    for i in range(len(inputs[0])):
        results = body(*state, *(x[i, ...] for x in inputs))
        state = results[: len(state)]
        for stack, result in zip(stacks, results[len(state) :], strict=True):
            stack.append(result)
    return state, [stack.array() for stack in stacks]


def _scan_of_batch(
    body: BoundBody,
    lengths: Array | None,
    state: Sequence[Array],
    scanned: Sequence[Array],
    directions: list[int] | None,
) -> tuple[Any, ...]:
    """Opset 8 has a batch axis before the scanned one. Results are 0 beyond a row's length."""
    if any(x.ndim < 2 for x in scanned):
        raise ValueError("each scanned input must have a batch axis and a sequence axis")
    batch, longest = scanned[0].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    if any(x.shape[:1] != (batch,) for x in (lengths, *state, *scanned)):
        raise ValueError(f"all inputs must have a batch of {batch}")
    if lengths.ndim != 1 or np.any((lengths < 1) | (lengths > longest)):
        raise ValueError(f"sequence_lens must be a vector of numbers from 1 to {longest}")
    steps = [step for _, step in _ways(len(scanned), None, directions)]
    stacks = [_Stack(port) for port in body.stated]
    for row, length in enumerate(lengths.tolist()):
        inputs = [x[row, :length][::step] for x, step in zip(scanned, steps, strict=True)]
        final, stacked = _scanned(body, [x[row, ...] for x in state], inputs)
        padded = (np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in stacked)
        for stack, result in zip(stacks, (*final, *padded), strict=True):
            stack.append(result)
    return tuple(stack.array() for stack in stacks)


class _Stack:
    """Gathers one result of each iteration along a new first axis."""

    def __init__(self, stated: Port) -> None:
        """With no iteration, only what the file has `stated` tells the other axes."""
        shape = [extent if isinstance(extent, int) else 0 for extent in stated.shape or ()]
        self._rows = np.empty((0, *shape), stated.dtype or F32)
        self._count = 0

    def append(self, result: Any) -> None:
        row = tensor("a scanned output", result)
        if self._count and row.shape != self._rows.shape[1:]:
            raise ValueError(
                f"a scanned output has shapes {self._rows.shape[1:]} and {row.shape}, not one"
            )
        if self._count == len(self._rows):
            shape = (2 * self._count + 1, *row.shape)
            require_room(Spec((2, *shape), row.dtype))  # a loop that never ends stops here
            old, self._rows = self._rows, np.empty(shape, row.dtype)
            if self._count:
                self._rows[: self._count] = old
        self._rows[self._count] = row
        self._count += 1

    def array(self) -> Array:
        return self._rows[: self._count]


def _check_map(node: OnnxNode) -> None:
    _require_counts(node, "body", len(node.inputs), len(node.outputs))


@operator("SequenceMap", since=17, is_host_step=True, check=_check_map)
def map_over(first: Tensors, *others: Any, body: BoundBody) -> tuple[Tensors, ...]:
    """An input that is no sequence goes to each run of the body."""
    if any(isinstance(each, list) and len(each) != len(first) for each in others):
        raise ValueError(f"all its sequences must have {len(first)} elements, as the first has")
    rows = [
        body(element, *(each[i] if isinstance(each, list) else each for each in others))
        for i, element in enumerate(first)
    ]
    return tuple([row[place] for row in rows] for place in range(len(body.stated)))
