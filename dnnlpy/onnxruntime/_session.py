"""`InferenceSession`: a loaded model behind ONNX Runtime's interface."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import _load
from .._graph.settings import Settings
from .._interop.onnx.data_files import DataFiles
from .._model.model import Model
from .._model.steps import check_for_stop
from .._runtime.discovery import users_level
from ._binding import IOBinding, OrtValue
from ._description import Description, ModelMetadata, NodeArg
from ._options import EXTERNAL_DATA_FOLDER, RunOptions, SessionOptions

PROVIDER = "CPUExecutionProvider"


class InferenceSession:
    """Threads may share it."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **others: Any,
    ) -> None:
        """The `others` choose among ONNX Runtime's optimisers and fallbacks, and have no effect."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, and not {type(path_or_bytes).__name__}")
        self.set_providers(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        self._settings = Settings.parse(
            "float32", None, max(options.intra_op_num_threads, 0) or None
        )
        self._sizes = dict(options._sizes)
        self._data_folder = options._entries.get(EXTERNAL_DATA_FOLDER)
        # Libraries read these two, although they are private.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._file = None if self._model_path is None else Path(self._model_path).absolute()
        self._file_stamp = self._stamp()
        self._content = self._file or self._model_bytes or b""
        source = _load.source_of(self._content, self._data_files(), None, self._sizes, True)
        if getattr(source, "interfaces", None) is None:
            raise ValueError("the saved model is not from an ONNX file; open it with dnnlpy.load")
        self._model = self._loaded(source)
        self._description = Description(source.interfaces)
        self._with_defaults_given: dict[frozenset[str], Model] = {}
        self._input_names = self._model.inputs.keys()
        self._places = {name: i for i, name in enumerate(self._description.output_names)}

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy is a new session of the same file or bytes."""
        return type(self), (self._content, self._options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        if unknown := [name for name in output_names or () if name not in self._places]:
            raise ValueError(f"the model has no output {unknown[0]!r}")
        model = self._model
        if input_feed.keys() != self._input_names:
            model, input_feed = self._model_for(input_feed)
        token = check_for_stop.set(run_options._raise_if_terminated if run_options else None)
        try:
            if run_options:
                run_options._raise_if_terminated()
            results = model._results((), input_feed)
        except TypeError as error:
            raise ValueError(str(error)) from None
        finally:
            check_for_stop.reset(token)
        chosen = [results[self._places[name]] for name in output_names] if output_names else results
        return [each if type(each) is np.ndarray else _for_numpy(each) for each in chosen]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error_text)`."""

        def run(feed: Mapping[str, Any]) -> None:
            try:
                results = self.run(output_names, feed, run_options)
            except Exception as error:
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        threading.Thread(target=run, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(functools.partial(self.run, run_options=run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        """As in ONNX Runtime, one that is not available is passed over with a warning."""
        for provider in providers or ():
            name = provider[0] if isinstance(provider, tuple) else provider
            if name != PROVIDER:
                message = f"the provider {name!r} is not available; dnnlpy has only {PROVIDER!r}"
                warnings.warn(message, stacklevel=users_level())

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No profile is written."""
        return ""

    def _stamp(self) -> tuple[int, int, int] | None:
        status = self._file and self._file.stat()
        return (status.st_ino, status.st_size, status.st_ctime_ns) if status else None

    def _data_files(self) -> DataFiles:
        if self._file:
            return DataFiles.beside(self._file)
        return DataFiles((Path(self._data_folder).resolve(),) if self._data_folder else ())

    def _loaded(self, source: Any) -> Model:
        model = Model(source, source.main, None, self._settings)
        # ONNX Runtime does not check the rank of a scalar, and programs pass vectors for one.
        for name, port in source.inputs.items():
            source.inputs[name] = port._replace(shape=port.shape or None)
        return model

    def _model_for(self, feed: Mapping[str, Any]) -> tuple[Model, Mapping[str, Any]]:
        """For a feed that does not name exactly the model's inputs."""
        unused = {each.name for each in self._description.inputs} - self._input_names
        feed = {name: value for name, value in feed.items() if name not in unused}
        given = frozenset(feed.keys() & {each.name for each in self._description.defaults})
        if given and given not in self._with_defaults_given:
            self._with_defaults_given[given] = self._without_initializers(given)
        return self._with_defaults_given.get(given, self._model), feed

    def _without_initializers(self, names: Collection[str]) -> Model:
        from .._interop.onnx.source import message_of

        proto = message_of(self._content, self._sizes)
        if self._stamp() != self._file_stamp:
            raise ValueError(f"{self._file} has changed, so its initializers cannot be overridden")
        initializers = proto.graph.initializer
        for place in reversed(range(len(initializers))):
            if initializers[place].name in names:
                del initializers[place]
        return self._loaded(_load.read(proto, {}, self._data_files()))


def _for_numpy(result: Any) -> Any:
    """A model gives results of its first argument's kind."""
    if isinstance(result, list):
        return list(map(_for_numpy, result))
    return None if result is None else np.asarray(result)
