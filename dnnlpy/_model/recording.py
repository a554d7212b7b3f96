"""A graph as a front end has written it, with what that assumed of the sizes. It can be saved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _sizes as sizes
from .._graph.graph import Value

Inputs = dict[str, Any]  # a `Value` for each array, and other arguments as they are


class Recording(NamedTuple):
    inputs: Inputs
    outputs: list[Value]
    guards: list[sizes.Size]
    decisions: list[Any]  # the function, the arguments and the result of each `sizes.decided`

    @classmethod
    def of(cls, inputs: Inputs, outputs: Sequence[Value]) -> "Recording":
        """Call it once the graph is written, since planning adds guards of its own."""
        scope = sizes.scope_of(tuple(x.shape for x in inputs.values() if isinstance(x, Value)))
        if scope is None:
            return cls(inputs, list(outputs), [], [])
        decisions = list(scope.assumptions.values())
        return cls(inputs, list(outputs), list(scope.guards.values()), decisions)

    def example(self) -> Inputs:
        """The inputs of the call that was traced, with no free size."""
        return {
            name: Value(sizes.example(x.shape), x.dtype) if isinstance(x, Value) else x
            for name, x in self.inputs.items()
        }


class Family(NamedTuple):
    """Calls that differ only in some sizes. A *point* has a value for each of those."""

    example: tuple[int, ...]
    inputs_at: Callable[[Sequence[int]], Inputs]
    # For each array, a name for each axis that may be free. Axes of one name are equal.
    free_axes: dict[str, dict[int, Any]]
    write: Callable[[Inputs], Sequence[Value]]
