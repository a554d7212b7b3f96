"""A convolution's key, and its schedule: from the tables, or else from the cost model."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .._problems import descriptor, types
from .._problems.problem import Conv
from ..codegen._arch import Arch
from ..codegen._plan import Tensors
from ..codegen._schedule import Schedule
from ..codegen._target import Target
from . import _store
from ._key import DECONV, ConvKey
from ._table import space_of

_TYPE_NAMES = types.NAMES | {types.S64: "s64"}


class Request(NamedTuple):
    """A convolution in need of a schedule. `reused` is False where one call pays for packing."""

    problem: Conv
    tensors: Tensors
    target: Target
    reused: bool


Chooser = Callable[[Request], Schedule]
_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


class CostModel(Protocol):
    """What is known of a family of devices without measuring."""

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
    return (_chooser.get() or tuned_or_modelled)(Request(problem, tensors, target, reused))


def tuned_or_modelled(request: Request) -> Schedule:
    problem, tensors, target, reused = request
    model = model_of(target)
    default = model.default(problem, target, reused)
    key = key_of(problem, tensors, target)
    for entry in _store.lookup(key, tensors["src"].layout):
        algorithm, parameters = entry.schedule
        # Entries are timed with their weights packed, so cannot pick a single call's algorithm.
        if algorithm != default.algorithm and (entry.forced or not reused):
            continue
        schedule: Schedule | None = entry.schedule
        if len(parameters) < len(space_of(key)[algorithm]):
            schedule = _completed(entry.schedule, [default, *model.candidates(problem, target)])
        if schedule is not None and model.applies(problem, target, schedule):
            return schedule
    return default


def revision() -> Hashable:
    """Changes whenever `choose` may answer otherwise. A cache of its answers is keyed by this."""
    return _chooser.get() or _store.user_stamp()


@contextmanager
def choosing_by(chooser: Chooser) -> Iterator[None]:
    """Has `chooser` schedule every convolution that this thread plans meanwhile."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def forcing(schedule: Schedule) -> AbstractContextManager[None]:
    """Gives this schedule to every convolution that this thread plans meanwhile."""
    return choosing_by(_Forced(schedule))


@dataclass(frozen=True)
class _Forced:
    """Equal for equal schedules, so that what was planned under one is found again."""

    schedule: Schedule

    def __call__(self, request: Request) -> Schedule:
        if not model_of(request.target).applies(request.problem, request.target, self.schedule):
            raise ValueError(f"the forced {self.schedule} does not apply to this convolution")
        return self.schedule


def key_of(problem: Conv, tensors: Tensors, target: Target) -> ConvKey:
    src, weights = tensors["src"].dtype, tensors["weights"].dtype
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
        tuple(_TYPE_NAMES[dtype] for dtype in dtypes),
        problem.batch,
        shape.format(batch=False) + DECONV * (problem.transposed != problem.backward),
        # The blocks of a product run on from one image into the next.
        blocked=problem.batch > 1 and not problem.depthwise,
    )


def _completed(partial: Schedule, modelled: list[Schedule]) -> Schedule | None:
    """With the model's values for the parameters that an entry leaves out."""
    alike = (schedule for schedule in modelled if schedule.algorithm == partial.algorithm)
    return next((schedule.but(**dict(partial.parameters)) for schedule in alike), None)
