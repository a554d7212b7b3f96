"""`Stream`: calls of a model that hand their state on, from each to the next."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._runtime import array as usm
from .._runtime.array import Array
from .caches import Caches, CachingSegment
from .results import own_copy
from .segment import Segment
from .source import Port, Ports, by_name, take_for
from .starts import Start, carried, start_of
from .steps import Call, Step


class _State(NamedTuple):
    given: list[Any]  # for each of the model's inputs, the array that is carried to it, or None
    groups: list[Caches]  # the caches, which `given` leaves out
    home: Any  # the device's stream


class Stream:
    """A model with state, from `Model.stateful`. Calls from several threads take turns."""

    __module__ = "dnnlpy"

    def __init__(
        self,
        ports: Ports,
        main: Step,
        call_for: Callable[[list[Any], Any], Call],
        segments: dict[Any, Any],
        carry: Mapping[str, str] | None,
    ) -> None:
        """All streams of a model share its `segments`, and so share their plans."""
        self._call_for = call_for
        self._lock = threading.Lock()
        self._state: _State | None = None
        self._plain: list[tuple[int, int]] = []  # the places of the state that is no cache
        self._connect(ports, main, segments, carry)

    @property
    def inputs(self) -> dict[str, Any]:
        """The model's inputs that are not carried."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, Any]:
        """The model's outputs that are not carried, in the order in which a call gives them."""
        return {name: self._ports.outputs[name] for name in self._outputs}

    def reset(self) -> None:
        """Forgets the state, so that the next call is a first one."""
        with self._lock:
            self._state = None

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One new array, or a tuple of any other number. A first call may name carried inputs."""
        starts = {name: named.pop(name) for name in [*named] if name in self._feeds}
        with self._lock:
            if starts and self._state:
                raise ValueError(
                    f"the input {next(iter(starts))!r} is carried, so only the first call may name "
                    "it; reset the stream first"
                )
            others, example = self._others(inputs, named, starts)
            starts = {n: take_for(n, x, self._ports.inputs[n]) for n, x in starts.items()}
            call = self._call([example, *others.values(), *starts.values()])
            state = self._state or self._started(others, starts, call)
            results, self._state = self._run(state, [*others.values()], call)
        found = [results[place] for place in self._outputs.values()]
        if not isinstance(self._main, Segment) or call.example is not None:
            found = [own_copy(result, example) for result in found]
        return found[0] if len(found) == 1 else tuple(found)

    def __repr__(self) -> str:
        return f"<dnnlpy.Stream {', '.join(self._inputs)} -> {', '.join(self._outputs)}>"

    def _connect(
        self, ports: Ports, main: Step, segments: dict[Any, Any], carry: Mapping[str, str] | None
    ) -> None:
        self._feeds = carried(ports, carry)
        self._ports = ports
        self._main = main
        self._segments = segments
        inputs, outputs = ({n: i for i, n in enumerate(p)} for p in (ports.inputs, ports.outputs))
        self._places = {name: (inputs[name], outputs[fed]) for name, fed in self._feeds.items()}
        self._inputs = {n: port for n, port in ports.inputs.items() if n not in self._feeds}
        self._input_places = [inputs[name] for name in self._inputs]
        fed = set(self._feeds.values())
        self._outputs = {name: place for name, place in outputs.items() if name not in fed}

    def _others(
        self, inputs: Sequence[Any], named: Mapping[str, Any], starts: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Any]:
        """The inputs that are not carried, checked, and the example for the results' kind."""
        given = by_name(self._inputs, inputs, named)
        others = {name: take_for(name, obj, self._inputs[name]) for name, obj in given.items()}
        return others, next(iter([*inputs, *named.values()]), None)

    def _call(self, arrays: list[Any]) -> Call:
        """The results are like the first array."""
        call = self._call_for(arrays[1:], arrays[0])
        if call.device and not call.device._reads_host:
            call = call._replace(example=call.device)
        return call

    def _run(self, state: _State, others: list[Any], call: Call) -> tuple[Sequence[Any], _State]:
        if state.home is not (call.device and call.device._stream):
            raise ValueError("the inputs are on another device than the stream's state")
        given = state.given.copy()
        for place, array in zip(self._input_places, others, strict=True):
            given[place] = array
        main = self._main
        done = None if state.groups else (main(given, call), state.groups)
        while done is None:
            done = self._segment(state.groups).run(given, state.groups, call)
        results, groups = done
        kept = state.given.copy()
        for place, output in self._plain:
            kept[place] = results[output] if isinstance(main, Segment) else _copy(results[output])
        return results, _State(kept, groups, state.home)

    def _segment(self, groups: list[Caches]) -> CachingSegment:
        main, segments = self._main, self._segments
        assert isinstance(main, Segment)
        key = tuple((group.places, group.free_axes, 0 in group.shape) for group in groups)
        found: CachingSegment = segments.get(key) or segments.setdefault(
            key, CachingSegment(main, groups)
        )
        return found

    def _started(self, others: dict[str, Any], named: dict[str, Any], call: Call) -> _State:
        main, device = self._main, call.device
        starts = {n: start_of(n, fed, self._ports, others) for n, fed in self._feeds.items()}
        arrays = named | {n: self._zeros(n, each) for n, each in starts.items() if n not in named}
        for name in self._growing_guesses(starts, others | arrays):
            start = starts[name]
            assert start and start.guessed is not None
            shape = tuple(n * (axis != start.guessed) for axis, n in enumerate(start.shape))
            starts[name] = start = Start(shape, (start.guessed, *start.grows), (), None)
            arrays[name] = named[name] if name in named else self._zeros(name, start)
        given: list[Any] = [None] * len(self._ports.inputs)
        groups: dict[Any, Caches] = {}
        self._plain = []
        for name, places in self._places.items():
            array, start = arrays[name], starts[name]
            may_append = isinstance(main, Segment) and places[0] not in main.on_host
            if not (device and may_append and start and start.grows):
                given[places[0]] = array
                self._plain.append(places)
                continue
            kind = array.shape, array.dtype, (*start.follows, start.grows[0])
            group = groups.setdefault(kind, Caches((), [], *kind))
            group.buffers.append(usm.upload(np.asarray(array, order="C"), device))
            groups[kind] = group._replace(places=(*group.places, places))
        return _State(given, [*groups.values()], device and device._stream)

    def _growing_guesses(self, starts: dict[str, Start | None], given: dict[str, Any]) -> list[str]:
        """The inputs whose supposed batch axis turns out to grow."""
        main = self._main
        guesses = {n: s.guessed for n, s in starts.items() if s and s.guessed is not None}
        if not (guesses and isinstance(main, Segment)):
            return []
        outputs = main.graph([given[name] for name in self._ports.inputs]).outputs
        return [
            name
            for name, axis in guesses.items()
            if outputs[self._places[name][1]].shape[axis : axis + 1] > (given[name].shape[axis],)
        ]

    def _zeros(self, name: str, start: Start | None) -> Any:
        port: Port = self._ports.inputs[name]
        if start is None or port.dtype is None:
            raise ValueError(
                f"the model does not state the shape and type of {name!r}; name its start in the "
                "first call"
            )
        return np.zeros(start.shape, port.dtype)


def _copy(result: Any) -> Any:
    """What several steps give may be a caller's own array."""
    return usm.duplicate(result) if isinstance(result, Array) else np.array(result)
