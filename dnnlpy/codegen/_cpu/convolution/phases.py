"""Plans a transposed convolution with a long stride and few results, such as an inverse STFT.

Its few channels would leave the microkernel's lanes empty. But the phases of the last axis's
stride all read the same source elements, so they can stand in for channels. Each channel of the
result then is a transposed convolution of stride 1, on other views of the same arrays.

The choice follows from the weights and the stride alone, so no size or layout changes any bits.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...._problems.problem import Conv
from ...._problems.tensor import Tensor, tensor_of
from ..._plan import Launch, Place, Plan, Tensors, ceil_div, round_up
from ..._schedule import Schedule
from ..._target import Target
from ..shared.microkernel import LINE_BYTES, Tile
from ..shared.pack import PACKED
from . import direct

_MIN_STRIDE = 16
_MAX_CHANNELS = 4
_BLOCK = 112


def applies(problem: Conv, tensors: Tensors) -> bool:
    last = problem.axes[-1]
    return (
        problem.transposed
        and problem.groups == 1
        and 0 < problem.out_channels <= _MAX_CHANNELS
        and last.span == last.kernel >= last.stride >= _MIN_STRIDE
        and not ("src_zero_point" in tensors or "weight_zero_point" in tensors)
    )


def plan(problem: Conv, tensors: Tensors, target: Target) -> Plan:
    launches: list[Launch] = []
    prepare: list[Launch] = []
    scratch: dict[str, int] = {}
    packed = 0
    for channel, phases in itertools.product(range(problem.out_channels), _runs(problem)):
        part, views, places = _part(problem, tensors, channel, phases)
        two_vectors = 2 * target.vector_bytes // problem.sum_type.itemsize
        tile = Tile.fitting(min(len(phases), two_vectors), problem.sum_type, target)
        schedule = Schedule.of("direct", rows=tile.rows, vectors=tile.vectors, block=_BLOCK)
        # A run of phases that padding has cropped away is still packed, for longer sources.
        last = part.axes[-1]
        planned = replace(part, axes=(*part.axes[:-1], last._replace(dst=max(last.dst, 1))))
        made = direct.plan(planned, views, target, schedule)
        places |= {PACKED: Place(PACKED, packed)}
        prepare += (replace(run, places=places) for run in made.prepare)
        launches += (replace(run, places=places) for run in made.launches if last.dst)
        packed += round_up(made.packed[PACKED], LINE_BYTES)
        scratch |= {name: max(size, scratch.get(name, 0)) for name, size in made.scratch.items()}
    path = f"{target.path}:direct_phases"
    return Plan(path, tuple(launches), scratch, tuple(prepare), {PACKED: packed})


def _runs(problem: Conv) -> Iterator[range]:
    """The phases, in runs that have the same number of taps and of results."""
    axis = problem.axes[-1]
    ends = {edge % axis.stride for edge in (0, axis.kernel, axis.before, axis.before + axis.dst)}
    return itertools.starmap(range, itertools.pairwise(sorted({*ends, axis.stride})))


def _part(
    problem: Conv, tensors: Tensors, channel: int, phases: range
) -> tuple[Conv, Tensors, dict[str, Place]]:
    """One channel's run of phases as a problem, with its views and where those start."""
    axis = problem.axes[-1]
    taps = ceil_div(axis.kernel - phases.start, axis.stride)
    begin = ceil_div(axis.before - phases.start, axis.stride)
    end = ceil_div(axis.before + axis.dst - phases.start, axis.stride)
    last = axis._replace(
        dst=end - begin, kernel=taps, stride=1, before=begin, after=axis.src + taps - 1 - end
    )
    first_result = begin * axis.stride + phases.start - axis.before
    # For each array: how many elements a phase has, and where the first phase starts.
    spans: Mapping[str, tuple[int, int]] = {
        "weights": (taps, phases.start),
        **dict.fromkeys(("dst", *problem.epilogue.operands), (last.dst, first_result)),
    }
    views = dict(tensors)
    places = {}
    for name, (length, first) in spans.items():
        whole = tensors[name]
        views[name] = _by_phase(whole, len(phases), length, axis.stride)
        offset = channel * whole.strides[1] + first * whole.strides[-1]
        places[name] = Place(name, offset * whole.dtype.itemsize)
    return (
        replace(problem, out_channels=len(phases), axes=(*problem.axes[:-1], last)),
        views,
        places,
    )


def _by_phase(tensor: Tensor, phases: int, length: int, stride: int) -> Tensor:
    """A view whose axis 1 runs over the phases, and whose last axis steps by whole strides."""
    shape = (tensor.shape[0], phases, *tensor.shape[2:-1], length)
    step = tensor.strides[-1]
    return tensor_of(
        shape, (tensor.strides[0], step, *tensor.strides[2:-1], step * stride), tensor.dtype
    )
