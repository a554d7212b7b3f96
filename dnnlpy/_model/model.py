"""A model: its inputs and outputs, and the steps that lead from these to those."""

import importlib
import io
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._graph.settings import Settings
from .._primitives import arrays
from .._primitives.shortcuts import MAX_SHORTCUTS, Shortcuts, assume
from .._problems.errors import DeviceError
from .._runtime import discovery, loader, threads
from .._runtime.array import Array
from .._runtime.kernels import Progress
from .._runtime.threads import get_num_threads
from ..tuning._revision import revision_reader
from .results import own_copy, place_of
from .segment import Segment
from .source import Ports, by_name, take_for
from .steps import Call, Step, Watcher

# A warm start imports only what a call needs.
if TYPE_CHECKING:
    from .profile import Profile
    from .stream import Stream

_call_numbers = itertools.count()


class Request(NamedTuple):
    """A call's arguments, checked, and what is to run on them."""

    main: Step
    given: list[Any]
    example: Any  # the results are of its kind


class _HostCall(NamedTuple):
    """The latest `Call` on host arrays, with all that decided it."""

    circumstances: Any
    revision: Callable[[], Any]
    tuning: Any  # what `revision` gave
    call: Call


class Model:
    """A whole model, from `load` or `compile`. It is thread-safe."""

    __module__ = "dnnlpy"

    def __init__(self, ports: Ports, main: Step, device: Any, settings: Settings) -> None:
        if device is not None:
            discovery.resolve(device)  # a wrong device is reported now, and not at the first call
        self._ports = ports
        self._main = main
        self._device = device
        self._settings = settings
        self._shortcuts = Shortcuts(MAX_SHORTCUTS)
        self._host_call: _HostCall | None = None
        self._derived: dict[Any, Any] = {}  # what its streams and generations share
        # If set, it is called with (done, total) after each kernel that a call has to build.
        self.on_build: Progress | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        """Each input's `shape` and `dtype`, by name. A free size is a name or None."""
        return dict(self._ports.inputs)

    @property
    def outputs(self) -> dict[str, Any]:
        """Each result's `shape` and `dtype`, by name, in the order in which a call gives them."""
        return dict(self._ports.outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One new array, or a tuple of several, of the same kind as the first argument."""
        results = self._results(inputs, named)
        return tuple(results) if len(results) > 1 else results[0]

    def stateful(self, carry: Mapping[str, str] | None = None) -> "Stream":
        """A stream of calls, in which each output that `carry` names feeds that input in the next.

        By default, `present.*` feed `past_key_values.*`. Streams share the weights and the plans.
        """
        from .stream import Stream

        return Stream(self._ports, self._main, self._call_for_stream, self._derived, carry)

    def profile(self, /, *inputs: Any, **named: Any) -> "Profile":
        """Times each launch on these inputs. The result prints as a table."""
        from .profile import Profiler

        request = self._request(inputs, named)
        if self._call_for(request).device is None:
            raise DeviceError("the reference launches no kernel, so it has no profile")
        profiler = Profiler()
        self._watch(request, profiler)
        return profiler.profile()

    def graphs(self, /, *inputs: Any, **named: Any) -> dict[str, str]:
        """The graph for these inputs as text: as "written", and after each pass by its name."""
        from .graph_texts import GraphTexts

        request = self._request(inputs, named)
        texts = GraphTexts()
        if isinstance(request.main, Segment):
            texts.segment(request.main, request.given, self._call_for(request))
        else:
            self._watch(request, texts)
        return {name: "\n\n".join(parts) for name, parts in texts.by_pass.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `load` opens with neither `onnx` nor `torch`."""
        part("_saved").save(self._whole_source(), path, self._settings)

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        part("_saved").write(self._whole_source(), file, self._settings)
        arguments = file.getvalue(), self._device_name(), self._settings.threads
        return part("_load").unpickled, arguments

    def __dask_tokenize__(self) -> Any:
        if Model.__dask_tokenize__ not in self._derived:
            checksum = part("_saved").checksum_of(self._whole_source(), self._settings)
            self._derived[Model.__dask_tokenize__] = checksum
        checksum = self._derived[Model.__dask_tokenize__]
        return "dnnlpy.Model", checksum, self._device_name(), self._settings.threads

    def __copy__(self) -> "Model":
        """Nothing can change a model, so a copy shares its weights and plans."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self.__copy__()

    def _whole_source(self) -> Any:
        """A model from the cache reads its graph only when that is needed."""
        return self._ports.whole() if hasattr(self._ports, "whole") else self._ports

    def _device_name(self) -> str | None:
        if self._device is None or isinstance(self._device, str):
            return self._device
        found = discovery.resolve(self._device)
        return found.filter if found else None

    def __repr__(self) -> str:
        ends = (
            ", ".join(
                f"{name}: {port.dtype}{list(port.shape or ())}" for name, port in ports.items()
            )
            for ports in (self.inputs, self.outputs)
        )
        return f"<dnnlpy.Model {' -> '.join(ends)}>"

    def _results(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A model of one segment repeats as a whole. Otherwise each of its segments does."""
        if not isinstance(self._main, Segment):
            return self._checked_results(positional, named)
        shortcuts, workers, given = self._shortcuts, get_num_threads(), (positional, named)
        results: Sequence[Any] | None = shortcuts.repeat(workers, given, None)
        if results is None:
            results = shortcuts.learn(workers, given, None, lambda: self._checked_results(*given))
        assert results is not None
        return results

    def _checked_results(
        self, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> Sequence[Any]:
        request = self._request(positional, named)
        return run(request, self._call_for(request))

    def _request(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Request:
        ports = self._ports.inputs
        given = by_name(ports, positional, named)
        taken = [take_for(name, obj, ports[name]) for name, obj in given.items()]
        return Request(self._main, taken, next(iter([*positional, *named.values()]), None))

    def _call_for(self, request: Request) -> Call:
        """Steps know a repeated call by its number, which stays until its circumstances change."""
        is_on_host = Array not in map(type, request.given)
        latest = self._host_call if is_on_host else None
        if latest and latest.circumstances != self._circumstances():
            latest = None
        revision = latest.revision if latest else revision_reader()
        assume(revision, tuning := revision())
        if latest and latest.tuning == tuning:
            call = latest.call
        elif (call := self._new_call(request, tuning)).device and is_on_host:
            call = call._replace(number=next(_call_numbers))
            self._host_call = _HostCall(self._circumstances(), revision, tuning, call)
        place = place_of(request.example) if isinstance(request.main, Segment) else None
        return call if place is None else call._replace(example=place)

    def _circumstances(self) -> Any:
        """The key holds the DNNLPY_ variables. Only a device is sure to have the extension."""
        return loader.native().call_key(get_num_threads(), (), ()), self.on_build

    def _new_call(self, request: Request, tuning: Any) -> Call:
        device = arrays.locate(self._device, request.given)
        workers = min(self._settings.threads or get_num_threads(), get_num_threads())
        with threads.exactly(workers):
            key = device and (device.queue, device.target, device._takes_spirv, tuning)
        # Between several steps, values stay on a device that cannot read the host.
        stays = device and not device._reads_host and not isinstance(request.main, Segment)
        return Call(device, self._settings, workers, key, self.on_build, device if stays else None)

    def _call_for_stream(self, given: list[Any], example: Any) -> Call:
        return self._call_for(Request(self._main, given, example))

    def _watch(self, request: Request, watcher: Watcher) -> None:
        request.main(request.given, self._call_for(request)._replace(watcher=watcher))


def part(name: str) -> Any:
    """Saving and unpickling need the front ends, which lie above this module and import it."""
    return importlib.import_module(f"dnnlpy.{name}")


def run(request: Request, call: Call) -> Sequence[Any]:
    """The results, which are new and of the example's kind."""
    main, given, example = request
    results = main(given, call)
    if not isinstance(main, Segment):
        return [own_copy(result, example) for result in results]
    if call.example is None:
        return results
    converted = arrays.in_kind(example, results)
    return converted if isinstance(converted, tuple) else [converted]
