"""What a generator hands to the runtime."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .._problems.tensor import Tensor
from ..ir import _dsl as ir

Tensors = Mapping[str, Tensor]
Values = Mapping[str, int | float]

COUNTER = "counter"  # an int32 buffer that is 0 before every launch, and must be left so
COUNTER_BYTES = 2**15


@dataclass(frozen=True)
class Launch:
    """One run of a kernel over `groups` work-groups, in OpenCL's order of dimensions.

    The kernel's buffers are found by name among the problem's arrays and the plan's own memory,
    and its scalars among `values`. Generators cache their kernels: one object is one build.
    """

    kernel: ir.Kernel
    values: Values
    groups: tuple[int, int, int]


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
