"""What a generator hands to the runtime."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .. import _sizes as sizes
from .._problems.tensor import Tensor

if TYPE_CHECKING:
    from ..ir import _dsl as ir
    from ._recipe import KernelRecipe

Tensors = Mapping[str, Tensor]
Values = Mapping[str, int | float]

COUNTER = "counter"  # an int32 buffer that is 0 before every launch, and must be left so
COUNTER_BYTES = 2**15


class Place(NamedTuple):
    """Where an array's first element lies: in which memory, and how many bytes from its start."""

    memory: Hashable
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One run of a kernel over `groups` work-groups, in OpenCL's order of dimensions.

    The kernel's buffers are found by name among the problem's arrays and the plan's own memory,
    unless `places` puts them elsewhere in one of those. Its scalars are found among `values`.
    """

    recipe: KernelRecipe
    values: Values
    groups: tuple[int, int, int]
    places: Mapping[str, Place] = field(default_factory=dict)

    @property
    def kernel(self) -> ir.Kernel:
        return self.recipe.kernel


@dataclass(frozen=True)
class Plan:
    """`prepare` reads the weights and fills the `packed` buffers, and `launches` do the rest.

    A primitive object prepares once, so `packed` may depend on the weights' shape, the types and
    the schedule, but not on the source's shape or strides. Sizes are in bytes.
    """

    path: str
    launches: tuple[Launch, ...]
    scratch: Mapping[str, int] = field(default_factory=dict)
    prepare: tuple[Launch, ...] = ()
    packed: Mapping[str, int] = field(default_factory=dict)


def numbered(name: str, values: Iterable[int]) -> dict[str, int]:
    """Values for `Builder.arguments(name, ...)`."""
    return {f"{name}{i}": value for i, value in enumerate(values)}


def stride_values(tensors: Tensors) -> dict[str, int]:
    """Values for `strides_of`."""
    values: dict[str, int] = {}
    for name, tensor in tensors.items():
        values |= numbered(f"{name}_stride", tensor.strides)
    return values


def strides_of(k: ir.Builder, name: str, rank: int) -> list[ir.Expr]:
    return k.arguments(f"{name}_stride", rank)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def is_ragged(extent: int, multiple: int) -> bool:
    """Whether a kernel must allow for a remainder. For a free size it nearly always must."""
    return not sizes.are_same(extent % multiple, 0)
