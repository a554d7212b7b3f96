"""The search for a convolution's fastest schedule."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import dnnlpy as dn

from .._benchdnn.case import Case
from .._benchdnn.errors import Unsupported
from ..codegen._schedule import Schedule
from ..tuning._choose import Request, choosing_by, forcing, key_of, model_of, tuned_or_modelled
from ..tuning._table import Entry
from ..verify._check import check
from .workload import prepare

_SAMPLE_SECONDS = 0.01
_FIRST_ROUNDS = 5
_FINAL_ROUNDS = 15
_FINALISTS = 3
_CLEAR_GAIN = 1.03


class Trial(NamedTuple):
    """A schedule that was tried. One with `faults` gave a wrong result, and was not timed."""

    schedule: Schedule
    faults: tuple[str, ...]


class _Contender:
    def __init__(self, case: Case, device: Any, schedule: Schedule) -> None:
        self.schedule = schedule
        self.seconds = 0.0  # of one run
        self.gains: list[float] = []  # its speed over the default's, in each round of its last race
        with forcing(schedule):
            self._run = prepare(case, device).run
        self._timed(1)  # the first run may build kernels
        self._runs = max(int(_SAMPLE_SECONDS / self._timed(1)), 1)

    @property
    def gain(self) -> float:
        return statistics.median(self.gains)

    @property
    def is_clearly_faster(self) -> bool:
        """Whether it beat the default by a margin, and in three rounds out of four."""
        return self.gain >= _CLEAR_GAIN and sorted(self.gains)[len(self.gains) // 4] > 1

    def sample(self) -> float:
        return self._timed(self._runs)

    def _timed(self, runs: int) -> float:
        with forcing(self.schedule):  # a backward pass is a function, and chooses at every call
            start = time.perf_counter()
            for _ in range(runs):
                self._run()
            dn.synchronize()
            return (time.perf_counter() - start) / runs


class Search:
    """The search for one problem. It can be stopped at any point; `winner` is the best so far.

    Raises Unsupported, or the library's own error, for a problem that cannot be tuned.
    """

    def __init__(self, case: Case, device: Any) -> None:
        if case.driver not in ("conv", "deconv") or case.direction.startswith("BWD_W"):
            raise Unsupported("only convolutions and their backward-data passes have parameters")
        if not any(word.startswith("--alg=") for word in case.words):
            case = replace(case, algorithm="auto")  # the library's default, not benchdnn's
        self._case = case
        self._device = device
        self._request = _request_of(case, device)
        problem, tensors, target, reused = self._request
        model = model_of(target)
        default = model.default(problem, target, reused)
        # The tables' present choice is always timed, so that a short search cannot lose it.
        self._required = list(dict.fromkeys([default, tuned_or_modelled(self._request)]))
        others = [
            schedule
            for schedule in model.candidates(problem, target)
            if model.applies(problem, target, schedule)
            and (reused or schedule.algorithm == default.algorithm)
        ]
        self.schedules = list(dict.fromkeys(self._required + others))
        self.key = key_of(problem, tensors, target)
        self.tried = 0
        self._layout = tensors["src"].layout
        self._forced = case.driver == "conv" and case.is_forward and case.algorithm != "auto"
        self._default: _Contender | None = None
        self._finalists: list[_Contender] = []

    def run(self, seconds: float) -> Iterator[Trial]:
        """Verifies and times the schedules in turn, and then races the best few again."""
        deadline = time.perf_counter() + seconds
        longest = 0.0
        for schedule in self.schedules:
            start = time.perf_counter()
            if schedule not in self._required and start + longest + self._final_seconds > deadline:
                break
            trial = self._try(schedule)
            self.tried += 1
            yield trial
            if self._default is None:  # the default is wrong, so there is no baseline
                return
            longest = max(longest, time.perf_counter() - start)
        if self._finalists:
            self._race(self._finalists, _FINAL_ROUNDS)

    @property
    def winner(self) -> _Contender | None:
        """The model's default, unless another has clearly beaten it."""
        if self.tried < len(self._required):
            return None
        faster = (contender for contender in self._finalists if contender.is_clearly_faster)
        return max(faster, key=lambda contender: contender.gain, default=self._default)

    @property
    def beats_default(self) -> bool:
        return self.winner not in (None, self._default)

    @property
    def is_overridden(self) -> bool:
        """Whether the tables now give another schedule than the winner's."""
        return self.winner is not None and tuned_or_modelled(self._request) != self.winner.schedule

    def entry(self, schedule: Schedule) -> Entry:
        """The table entry that gives this problem the schedule."""
        return Entry(self.key.to_filter(), self._layout, schedule, self._forced)

    @property
    def _final_seconds(self) -> float:
        sample = max(self._default.seconds if self._default else 0, _SAMPLE_SECONDS)
        return _FINAL_ROUNDS * (_FINALISTS + 1) * sample

    def _try(self, schedule: Schedule) -> Trial:
        with forcing(schedule):
            outcome = check(self._case, self._device)
        if outcome.status != "passed":
            return Trial(schedule, outcome.details)
        contender = _Contender(self._case, self._device, schedule)
        if self._default is None:
            contender.seconds = contender.sample()
            contender.gains = [1.0]
            self._default = contender
        else:
            self._race([contender], _FIRST_ROUNDS)
            ranked = sorted([*self._finalists, contender], key=lambda each: -each.gain)
            self._finalists = ranked[:_FINALISTS]
        return Trial(schedule, ())

    def _race(self, contenders: list[_Contender], rounds: int) -> None:
        """Times them in turns with the default, so that a change of load affects all alike."""
        assert self._default is not None
        times: dict[_Contender, list[float]] = {each: [] for each in (self._default, *contenders)}
        for turn in range(rounds):
            for contender in list(times)[:: -1 if turn % 2 else 1]:
                times[contender].append(contender.sample())
        for contender, own in times.items():
            contender.seconds = statistics.median(own)
            contender.gains = [a / b for a, b in zip(times[self._default], own, strict=True)]


def _request_of(case: Case, device: Any) -> Request:
    """What the library asks of the tables when it meets this problem."""
    requests = []

    def note(request: Request) -> Schedule:
        requests.append(request)
        return tuned_or_modelled(request)

    with choosing_by(note):
        prepare(case, device).run()
    if not requests or not requests[0].tensors["dst"].size:
        raise Unsupported("there is nothing to compute")
    return requests[0]
