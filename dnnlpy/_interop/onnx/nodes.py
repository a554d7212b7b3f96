"""A model once it has been read and checked. Nothing here refers to its protobuf messages."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._graph.graph import Value
from ..._problems.types import DType
from .schemas import Schema
from .table import Operator


class Origin(enum.IntEnum):
    """What a tensor's elements depend on. The host may compute all but the last kind."""

    SHAPES = 0  # constants and the shapes of inputs
    ARGUMENTS = 1  # also short inputs, through shape arithmetic only
    DATA = 2


@dataclass(eq=False, slots=True)
class Symbol:
    """One of the model's tensors, with what is known about it before any input is."""

    dtype: DType | None = None
    constant: Value | None = None
    origin: Origin = Origin.SHAPES
    parents: tuple["Symbol", ...] = ()  # those whose elements this one's are computed from


class OnnxNode(NamedTuple):
    label: str  # for errors
    operator: Operator
    schema: Schema
    inputs: tuple[Symbol | None, ...]  # None stands for an optional one that is left out
    attributes: dict[str, Any]
    outputs: tuple[Symbol, ...]


class Body(NamedTuple):
    """A graph, a branch or a function. Its nodes are in an order in which they can run."""

    nodes: list[OnnxNode]
    outputs: list[Symbol]
