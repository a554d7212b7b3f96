"""What programs use of ONNX Runtime for inference, running on dnnlpy's kernels."""

import importlib.machinery as _machinery
import sys as _sys
import types as _types
import typing as _typing

from .._problems.errors import UnsupportedError as _UnsupportedError
from ._binding import IOBinding, OrtValue
from ._description import ModelMetadata, NodeArg
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ._session import PROVIDER as _PROVIDER
from ._session import InferenceSession

__version__ = "1.32.0"  # the release whose interface this follows, since libraries check it
__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "ModelMetadata", "NodeArg", "OrtValue", "RunOptions", "SessionOptions",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers",
    "get_available_providers", "get_device", "get_version_string", "install", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity",
]  # fmt: skip

# Libraries catch these by ONNX Runtime's names.
_ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys(("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf"), ValueError),
    **dict.fromkeys(("EPFail", "RuntimeException"), RuntimeError),
    "NoSuchFile": FileNotFoundError,
    "NotImplemented": _UnsupportedError,
}
_INNER_MODULES = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def get_available_providers() -> list[str]:
    """The one provider stands for dnnlpy's default device."""
    return [_PROVIDER]


def get_all_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _ignored(*arguments: _typing.Any, **options: _typing.Any) -> None:
    """Nothing is logged or reported, and no CUDA library is loaded."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _ignored
disable_telemetry_events = enable_telemetry_events = _ignored


def install() -> None:
    """From now on, `import onnxruntime` gives this module. Call it before importing a library."""
    this = _sys.modules[__name__]
    if _sys.modules.get("onnxruntime") is this:
        return
    members = {name: getattr(this, name) for name in __all__} | _ERRORS
    inner = {name: _module(f"onnxruntime.capi.{name}", members) for name in _INNER_MODULES}
    vars(this)["capi"] = _module("onnxruntime.capi", inner | {"__path__": []})
    _sys.modules["onnxruntime"] = this


def _module(name: str, members: dict[str, _typing.Any]) -> _types.ModuleType:
    module = _sys.modules[name] = _types.ModuleType(name)
    vars(module).update(members, __spec__=_machinery.ModuleSpec(name, None))
    return module
