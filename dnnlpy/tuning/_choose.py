"""A convolution's key, and its schedule: from the tables, or else from the cost model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from .. import _sizes as sizes
from .._problems import descriptor
from .._problems.problem import Conv
from ..codegen._arch import Arch
from ..codegen._plan import Tensors
from ..codegen._schedule import Schedule
from ..codegen._target import Target
from . import _revision, _store
from ._key import DECONV, TYPE_NAMES, ConvKey
from ._table import space_of


class Request(NamedTuple):
    """A convolution that needs a schedule. `reused` says that packed weights serve many calls."""

    problem: Conv
    tensors: Tensors
    target: Target
    reused: bool


Chooser = Callable[[Request], Schedule]


class CostModel(Protocol):
    """Chooses schedules for a family of devices without measuring anything."""

    def default(self, problem: Conv, target: Target, reused: bool) -> Schedule: ...
    def candidates(self, problem: Conv, target: Target) -> list[Schedule]: ...
    def applies(self, problem: Conv, target: Target, schedule: Schedule) -> bool: ...


def model_of(target: Target) -> CostModel:
    if target.arch is Arch.cpu:
        from . import _cpu_model

        return _cpu_model
    from . import _gpu_model

    return _gpu_model


def choose(problem: Conv, tensors: Tensors, target: Target, reused: bool) -> Schedule:
    """Free sizes get one schedule, that of a typical size, so that weights are packed once."""
    target = target.for_operands(tensors["src"].dtype, tensors["weights"].dtype)
    if sizes.is_free(*(axis.src for axis in problem.axes)):
        problem = replace(problem, batch=1)
    if sizes.scope_of((problem, tensors["src"])):
        problem, tensors = sizes.typical((problem, dict(tensors)))
    chooser: Chooser = _revision.chooser.get() or tuned_or_modelled
    return chooser(Request(problem, tensors, target, reused))


def tuned_or_modelled(request: Request) -> Schedule:
    problem, tensors, target, reused = request
    model = model_of(target)
    default = model.default(problem, target, reused)
    key = key_of(problem, tensors, target)
    for entry in _store.lookup(key, tensors["src"].layout):
        algorithm, parameters = entry.schedule
        # Entries are timed with packed weights, so they cannot choose a single call's algorithm.
        # Nor can they choose for "fast", which has faster products than they were timed with.
        may_choose = reused and not entry.forced and problem.algorithm != "fast"
        if algorithm != default.algorithm and not may_choose:
            continue
        is_whole = len(parameters) == len(space_of(key)[algorithm])
        for schedule in [entry.schedule] if is_whole else _completions(entry.schedule, request):
            if model.applies(problem, target, schedule):
                return schedule
    return default


@contextmanager
def choosing_by(chooser: Chooser) -> Iterator[None]:
    """Within this context, `chooser` schedules every convolution that this thread plans."""
    token = _revision.chooser.set(chooser)
    try:
        yield
    finally:
        _revision.chooser.reset(token)


def forcing(schedule: Schedule) -> AbstractContextManager[None]:
    """Within this context, every convolution that this thread plans gets this schedule."""
    return choosing_by(_Forced(schedule))


@dataclass(frozen=True)
class _Forced:
    """A chooser that compares equal by its schedule, so that cached plans are found again."""

    schedule: Schedule

    def __call__(self, request: Request) -> Schedule:
        if not model_of(request.target).applies(request.problem, request.target, self.schedule):
            raise ValueError(f"the forced {self.schedule} does not apply to this convolution")
        return self.schedule


def key_of(problem: Conv, tensors: Tensors, target: Target) -> ConvKey:
    src = tensors["src"].dtype
    weights = tensors["weights"].dtype
    dtypes = [src, weights, problem.epilogue.dst_type]
    channels = [problem.groups * problem.in_channels, problem.groups * problem.out_channels]
    axes = problem.axes
    if problem.backward:  # a key describes the layer, whose source is this pass's result
        dtypes.reverse()
        channels.reverse()
        axes = tuple(axis.reversed() for axis in axes)
    spatial = (
        descriptor.DescriptorAxis(a.src, a.dst, a.kernel, a.stride, a.before, a.dilation)
        for a in axes
    )
    shape = descriptor.Descriptor(channels[0], channels[1], tuple(spatial), groups=problem.groups)
    return ConvKey(
        target.hardware,
        target.instruction(src, weights),
        "bwd_d" if problem.backward else "fwd",
        tuple(TYPE_NAMES[dtype] for dtype in dtypes),
        problem.batch,
        shape.format(batch=False) + DECONV * (problem.transposed != problem.backward),
        # Except in a depthwise layer, a tile may span several images.
        blocked=problem.batch > 1 and not problem.depthwise,
    )


def _completions(partial: Schedule, request: Request) -> Iterator[Schedule]:
    """An entry with the model's values for the parameters that it leaves out, best first."""
    problem, _, target, reused = request
    model = model_of(target)
    # The model lists only its best schedules, so it is also asked with the algorithm given.
    given = "winograd" if partial.algorithm == "winograd" else "direct"
    for asked in (problem, replace(problem, algorithm=given)):
        bases: list[Schedule] = []
        with suppress(ValueError):  # the algorithm does not apply to this problem
            bases = [model.default(asked, target, reused), *model.candidates(asked, target)]
        for base in bases:
            if base.algorithm == partial.algorithm:
                yield base.but(**dict(partial.parameters))
