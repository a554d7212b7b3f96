"""How a kernel slides over the spatial axes: stride, dilation, padding and the result's size."""

import math
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from . import arguments
from .arguments import MAX_DILATION, MAX_PADDING, MAX_TAPS, Ints

Padding = str | int | tuple[int | tuple[int, int], ...]
_T = TypeVar("_T")

# How "a b c d" goes on past its ends, however far:
#   zeros       0 0 | a b c d | 0 0         reflect     c b | a b c d | c b
#   replicate   a a | a b c d | d d         symmetric   b a | a b c d | d c
#   circular    c d | a b c d | a b
PADDING_MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")

# Any longer stride also leaves the padded array in one step. This one keeps indices in 64 bits.
_LONGEST_STRIDE = 4 * MAX_PADDING


class Axis(NamedTuple):
    """Tap `k` of window `j` lies at element `j * stride + k * dilation - before`.

    Windows are counted by `dst` and elements by `src`. In a transposed problem it is the other
    way round: each source element is a window, and is spread over the result.
    """

    src: int
    dst: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def reversed(self) -> "Axis":
        """The axis of the pass that runs from this one's result back to its source."""
        return self._replace(src=self.dst, dst=self.src)


class Window(NamedTuple):
    """The options as given, checked but not yet spread over the axes."""

    stride: Ints
    padding: Padding
    dilation: Ints
    ceil_mode: bool = False
    output_padding: Ints = 0
    padding_mode: str = "zeros"

    @classmethod
    def parse(
        cls,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: Any = False,
        output_padding: Any = 0,
        padding_mode: Any = "zeros",
    ) -> "Window":
        return cls(
            arguments.integers("stride", stride, 1),
            _parse_padding(padding),
            arguments.integers("dilation", dilation, 1, MAX_DILATION),
            arguments.flag("ceil_mode", ceil_mode),
            arguments.integers("output_padding", output_padding, 0),
            arguments.choice("padding_mode", padding_mode, PADDING_MODES),
        )

    def axes(
        self, extents: tuple[int, ...], kernel: Ints, transposed: bool = False
    ) -> tuple[Axis, ...]:
        rank = len(extents)
        if any(extent > MAX_PADDING for extent in extents):
            raise ValueError(f"spatial axes {extents} are over the limit of {MAX_PADDING}")
        kernels = _per_axis("kernel", kernel, rank)
        if not 1 <= math.prod(kernels) <= MAX_TAPS:
            raise ValueError(f"kernel {kernels} must have from 1 to {MAX_TAPS} taps in all")
        strides = _per_axis("stride", self.stride, rank)
        dilations = _per_axis("dilation", self.dilation, rank)
        paddings = _per_axis("padding", self.padding, rank)
        extras = _per_axis("output_padding", self.output_padding, rank)
        axes = []
        for i, extent in enumerate(extents):
            axis = Axis(extent, 0, kernels[i], strides[i], dilations[i], 0, 0)
            if axis.span > MAX_PADDING:
                raise ValueError(
                    f"kernel {axis.kernel} with dilation {axis.dilation} spans {axis.span} "
                    f"elements, over the limit of {MAX_PADDING}"
                )
            if transposed:
                axis = _spread(axis, paddings[i], extras[i])
            else:
                axis = _slide(axis, paddings[i], self.ceil_mode)
            axes.append(axis._replace(stride=min(axis.stride, _LONGEST_STRIDE)))
        return tuple(axes)

    def mode_for(self, axes: tuple[Axis, ...]) -> str:
        """The padding mode of the problem. Where nothing is padded, all are alike."""
        if self.padding_mode == "zeros":
            return "zeros"
        if all(sizes.surely(sizes.less(n, 1)) for a in axes for n in (a.before, a.after)):
            return "zeros"
        if any(axis.src == 0 for axis in axes):
            raise ValueError(f"padding_mode={self.padding_mode!r} cannot extend an empty axis")
        return self.padding_mode


def source_indices(places: NDArray[Any], extent: int, padding_mode: str) -> NDArray[Any]:
    """The element that stands at each place of an extended axis. Zeros have none."""
    if padding_mode == "replicate":
        return np.asarray(np.clip(places, 0, extent - 1))
    if padding_mode == "circular":
        return np.asarray(places % extent)
    turn = 2 * extent - (2 if padding_mode == "reflect" else 1)
    phases = places % max(turn + (padding_mode == "symmetric"), 1)
    return np.asarray(np.where(phases < extent, phases, turn - phases))


def _parse_padding(padding: Any) -> Padding:
    def amount(value: Any) -> int:
        if sizes.is_free(value) and abs(value) <= MAX_PADDING:
            return cast(int, value)
        return arguments.integer("padding", value, -MAX_PADDING, MAX_PADDING)

    def axis(value: Any) -> int | tuple[int, int]:
        if not arguments.is_sequence(value):
            return amount(value)
        if len(value) != 2:
            raise ValueError(f"padding {padding!r} must hold integers or (before, after) pairs")
        return amount(value[0]), amount(value[1])

    if isinstance(padding, str):
        return "same" if arguments.choice("padding", padding, ("valid", "same")) == "same" else 0
    return tuple(map(axis, padding)) if arguments.is_sequence(padding) else amount(padding)


def _per_axis(name: str, value: _T | tuple[_T, ...], rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) == 1 and isinstance(value[0], int):  # as in PyTorch, [2] means 2
        return value * rank
    if len(value) != rank:
        raise ValueError(f"{name} {value} must have one entry for each of {rank} spatial axes")
    return value


def _pair(padding: Any) -> tuple[int, int]:
    return (padding, padding) if isinstance(padding, int) else padding


def _slide(axis: Axis, padding: Any, ceil_mode: bool) -> Axis:
    if padding == "same":
        dst = -(-axis.src // axis.stride)
        total = sizes.maximum((dst - 1) * axis.stride + axis.span - axis.src, 0)
        return axis._replace(dst=dst, before=total // 2, after=total - total // 2)
    before, after = _pair(padding)
    room = axis.src + before + after - axis.span
    dst = (room + (axis.stride - 1 if ceil_mode else 0)) // axis.stride + 1
    if ceil_mode:  # the last window may not begin in the end padding
        dst -= 1 - sizes.less((dst - 1) * axis.stride, axis.src + before + sizes.minimum(after, 0))
    if dst < 1:
        raise ValueError(
            f"kernel {axis.kernel} with dilation {axis.dilation} spans {axis.span} elements, more "
            f"than an axis of {axis.src} with padding {(before, after)} holds"
        )
    return axis._replace(dst=dst, before=before, after=after)


def _spread(axis: Axis, padding: Any, extra: int) -> Axis:
    if extra >= max(axis.stride, axis.dilation):
        raise ValueError(
            f"output_padding {extra} must be below stride {axis.stride} or dilation {axis.dilation}"
        )
    full = (axis.src - 1) * axis.stride + axis.span
    if padding == "same":
        if extra:
            raise ValueError(f"output_padding must be 0 with padding 'same', not {extra}")
        dst, before = axis.src * axis.stride, max(axis.span - axis.stride, 0) // 2
    else:
        before, after = _pair(padding)
        dst = full - before - after + extra
        if dst < 1:
            raise ValueError(f"padding {(before, after)} removes all {full + extra} results")
    return axis._replace(dst=dst, before=before, after=full - before - dst)
