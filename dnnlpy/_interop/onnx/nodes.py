"""A model once it has been read and checked. Nothing here refers to its protobuf messages."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._graph.graph import Value
from ..._model.source import Port
from ..._problems.errors import IndexRangeError, UnsupportedError
from ..._problems.types import DType
from .schemas import Schema
from .table import Operator

MAX_DEPTH = 64  # of branches and function calls inside each other
NODE_ERRORS = (ValueError, TypeError, IndexError, ArithmeticError, MemoryError)
_KEPT_ERRORS = (UnsupportedError, IndexRangeError, MemoryError)


class Origin(enum.IntEnum):
    """What a tensor's elements depend on. For all but data, the host has them without a launch."""

    SHAPES = 0  # constants and the shapes of other tensors
    ARGUMENTS = 1  # also short inputs of integers, through shape arithmetic only
    DATA = 2


@dataclass(eq=False, slots=True)
class Symbol:
    """One of the model's values, with what is known about it before any input is."""

    dtype: DType | None = None
    constant: Value | None = None
    origin: Origin = Origin.SHAPES
    # Those whose elements the host can compute this one's from. For other data there are none.
    parents: tuple["Symbol", ...] = ()
    is_tensor: bool = True  # False if it may be a sequence or an optional


class OnnxNode(NamedTuple):
    label: str  # for errors
    operator: Operator
    schema: Schema
    inputs: tuple[Symbol | None, ...]  # None stands for an optional one that is left out
    attributes: dict[str, Any]
    outputs: tuple[Symbol, ...]
    is_step: bool = False  # whether it runs on the host, between two programs

    @property
    def bodies(self) -> dict[str, "Body"]:
        return {name: each for name, each in self.attributes.items() if isinstance(each, Body)}

    @property
    def reads(self) -> list[Symbol]:
        """Its inputs, its random key, and what its bodies take from outside."""
        found = [each for each in (*self.inputs, *self.attributes.values()) if type(each) is Symbol]
        return found + [symbol for body in self.bodies.values() for symbol in body.outer]

    @property
    def extra_arguments(self) -> dict[str, Any]:
        extras = {"version": self.schema.version, "outputs": len(self.outputs)}
        return {name: each for name, each in extras.items() if name in self.operator.formals}

    def named(self, error: Exception) -> Exception:
        """One of `NODE_ERRORS`, as the user gets it."""
        kind = next((each for each in _KEPT_ERRORS if isinstance(error, each)), ValueError)
        return kind(f"{self.label}: {error}")


class Body(NamedTuple):
    """A graph, a branch or a function. Its nodes are in an order in which they can run."""

    nodes: list[OnnxNode]
    outputs: list[Symbol]
    inputs: tuple[Symbol, ...] = ()
    outer: tuple[Symbol, ...] = ()  # what it takes from the graphs around it
    stated: tuple[Port, ...] = ()  # what the file says of its outputs
    ports: tuple[Port, ...] = ()  # and of its inputs


def require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"functions and branches are nested more than {MAX_DEPTH} deep")
