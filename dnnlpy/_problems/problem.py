"""The problems that the reference and the generators solve.

Each works on named arrays, as its docstring lists them. Where it has an epilogue, that names
more, each with the shape of "dst". One of them may be "dst" itself, so every result is read at
most once, just before it is written.
"""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from .epilogue import PREVIOUS, Epilogue
from .tensor import Spec, Tensor
from .types import F32, DType
from .window import Axis

SMALL_WEIGHT = 64  # two products of such a weight and any byte add up within 16 bits
_MIN_PARTS_COLUMNS = 32  # fewer cannot repay the splitting of the source
_MAX_WINOGRAD_TAPS = 7
_MAX_WINOGRAD_TAPS_IN_1D = 16  # a longer filter's transforms would spill most of their values
WINOGRAD_NEEDS = (
    "algorithm='winograd' needs float32 or halves, a layer that is not depthwise, no dilation, "
    "strides of 1 or 2 (only 1 for the gradient of a convolution's source), and a kernel longer "
    "than its stride, of up to 7 an axis"
)


class Role(enum.Enum):
    """What an input is to a product. An input with no role is only read where it lies."""

    FACTOR = enum.auto()  # it is multiplied by the source
    WEIGHTS = enum.auto()  # a factor that a plan packs, and only once if it is constant
    WEIGHT_ZERO = enum.auto()  # it is taken off the weights as they are packed
    SOURCE_ZERO = enum.auto()  # a GPU multiplies it by the weights as they are packed


_LAYER_ROLES = {
    "weights": Role.WEIGHTS,
    "weight_zero_point": Role.WEIGHT_ZERO,
    **dict.fromkeys(("src_zero_point", "src_zero_uint8", "src_zero_int8"), Role.SOURCE_ZERO),
}


class Problem:
    """The base of the frozen descriptors that `dnnlpy._operations` has an entry for."""

    @property
    def roles(self) -> Mapping[str, Role]:
        """By the names of its inputs, optional ones too."""
        return {}

    @property
    def reads_result(self) -> bool:
        """Whether its epilogue reads what "dst" held before the call."""
        epilogue: Epilogue | None = getattr(self, "epilogue", None)
        return epilogue is not None and PREVIOUS in epilogue.operands

    @property
    def multiply_adds(self) -> int:
        """How many a direct sum takes, where they are what the problem's time goes to."""
        return 0


@dataclass(frozen=True)
class Conv(Problem):
    """A convolution, or with `transposed` its adjoint. Each is the other's backward-data pass.

    "src" is (batch, groups * in_channels, *src), "weights" (groups, out_channels, in_channels,
    *kernel) in both directions, and "dst" (batch, groups * out_channels, *dst). The optional
    "src_zero_point" and "weight_zero_point" hold a value for each channel of "src" and of "dst".
    Where the first is one value of the source's type, "src_zero_uint8" or "src_zero_int8" is it.
    Source and weights are converted to `sum_type`; an int32 sum wraps. Only a forward convolution
    has a `padding_mode`, which `window.py` describes.
    """

    batch: int
    groups: int
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    transposed: bool
    sum_type: DType
    epilogue: Epilogue
    algorithm: str = "direct"
    backward: bool = False  # only tells the passes apart in tuning keys
    padding_mode: str = "zeros"
    is_coarse: bool = False  # "fast" on float32: a product need keep only 16 binary digits
    # Bytes may go through Winograd's transforms: the weights are signed and have no zero point,
    # and the source has at most one, of its own type.
    may_transform_bytes: bool = False
    prefers_bytes: bool = False  # a hint for AVX2 from `small_weights.py`, which changes no result

    @property
    def roles(self) -> Mapping[str, Role]:
        return _LAYER_ROLES

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.in_channels == self.out_channels == 1

    @property
    def admits_winograd(self) -> bool:
        is_dense = not self.transposed or all(axis.stride == 1 for axis in self.axes)
        return is_dense and not self.depthwise and _suits_winograd(self.axes, self.sum_type)

    @property
    def admits_wide_winograd(self) -> bool:
        """Whether the CPU may choose Winograd although the filter is dilated, or long and 1D."""
        longest = _MAX_WINOGRAD_TAPS_IN_1D if len(self.axes) == 1 else _MAX_WINOGRAD_TAPS
        return (
            self.sum_type == F32
            and not (self.transposed or self.depthwise)
            and all(axis.stride == 1 and axis.kernel <= longest for axis in self.axes)
            and any(axis.kernel > 1 for axis in self.axes)
        )

    @property
    def admits_parts(self) -> bool:
        """Whether operands of float32 may be multiplied as bfloat16 parts."""
        is_wide = self.out_channels >= _MIN_PARTS_COLUMNS
        return self.algorithm == "auto" and self.sum_type == F32 and is_wide

    @property
    def multiply_adds(self) -> int:
        taps = math.prod((a.src if self.transposed else a.dst) * a.kernel for a in self.axes)
        return self.batch * self.groups * self.in_channels * self.out_channels * taps


@dataclass(frozen=True)
class WeightGradient(Problem):
    """The gradient of a forward convolution's weights.

    "src" is (batch, groups * in_channels, *src), "grad" (batch, groups * out_channels, *dst)
    and "dst" (groups, out_channels, in_channels, *kernel). The optional "grad_bias" receives the
    sums, by channel, of the array that `bias_from` names: "grad", or "src" for a transposed layer.
    """

    batch: int
    groups: int
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    sum_type: DType
    bias_from: str
    algorithm: str = "direct"

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"grad": Role.FACTOR}

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.in_channels == self.out_channels == 1

    @property
    def admits_winograd(self) -> bool:
        return not self.depthwise and _suits_winograd(self.axes, self.sum_type)

    @property
    def multiply_adds(self) -> int:
        taps = math.prod(axis.dst * axis.kernel for axis in self.axes)
        return self.batch * self.groups * self.in_channels * self.out_channels * taps


def _suits_winograd(axes: tuple[Axis, ...], sum_type: DType) -> bool:
    return (
        sum_type == F32
        and all(
            axis.span == axis.kernel <= _MAX_WINOGRAD_TAPS and axis.stride <= 2 for axis in axes
        )
        and any(axis.kernel > axis.stride for axis in axes)
    )


@dataclass(frozen=True)
class Gemm(Problem):
    """Matrix products. "src" is (*batch, m, k), "weights" (*batch, k, n), "dst" (*batch, m, n).

    With `terms`, there is no batch and the result is the sum of so many products: "src" is
    (any, m, k) and "weights" (any, k, n). Term i takes matrix i of each, or the one that the
    int64 array "src_offsets" or "weights_offsets" names, where that is present.
    The optional "src_zero_point" is (k,) and "weight_zero_point" (n,).
    `small_weights` promises signed bytes that are no further from 0 than `SMALL_WEIGHT`.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    terms: int | None
    sum_type: DType
    epilogue: Epilogue
    small_weights: bool = False
    algorithm: str = "direct"  # "auto" and "fast" allow float32 in bfloat16 parts, as for `Conv`

    @property
    def roles(self) -> Mapping[str, Role]:
        return _LAYER_ROLES

    @property
    def admits_parts(self) -> bool:
        return self.algorithm != "direct" and self.sum_type == F32 and self.n >= _MIN_PARTS_COLUMNS

    @property
    def multiply_adds(self) -> int:
        products = math.prod(self.batch) if self.terms is None else self.terms
        return products * self.m * self.n * self.k


@dataclass(frozen=True)
class Pool(Problem):
    """Pooling from "src" (batch, channels, *src) to "dst" (batch, channels, *dst).

    `kind` is "max", "avg", or "max_last_nan", whose index is that of a window's last NaN.
    Real elements lie in [0, src + min(after, 0)), and with
    `count_padding` an average divides by the number of taps below `src + after`. Max pooling
    fills "indices" where that is present. A window with no real element gives the lowest value
    of the source's type (-inf for a float) and index -1, or the average 0. Under a `padding_mode`
    other than "zeros", every tap below `src + after` is real, and has the index of what it repeats.

    With `backward` the axes are transposed: "src" is the gradient of the pooled array, "indices"
    is read and has its shape, and each element's gradient is summed over the windows that hold it.
    """

    kind: str
    batch: int
    channels: int
    axes: tuple[Axis, ...]
    count_padding: bool
    backward: bool
    sum_type: DType
    epilogue: Epilogue
    padding_mode: str = "zeros"


@dataclass(frozen=True)
class Description:
    """A problem, the view that it takes of each input, and its results as the caller sees them."""

    problem: Problem
    inputs: dict[str, Tensor]
    results: dict[str, Spec]
    # For each result that the problem sees in another shape than the caller, how to view it.
    result_views: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def result_view(self, name: str, result: Tensor) -> Tensor:
        """The view that the problem takes of a result."""
        return self.result_views[name](result) if name in self.result_views else result


class Operation(Protocol):
    """A call's options, checked and hashable."""

    def __hash__(self) -> int: ...

    @property
    def names(self) -> Mapping[str, str]:
        """What the caller calls those of the inputs that it knows by other names."""

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        """Checks the arrays against the options and each other."""
