"""ONNX Runtime's options. One that could change a result is honoured, or else it raises."""

import enum
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .._problems.errors import UnsupportedError

EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The entries that would change results, each with the one value that dnnlpy follows.
_FIXED_ENTRIES = {
    "optimization.enable_gelu_approximation": "0",
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"dnnlpy.onnxruntime does not support {what}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    """Of the fields, only `intra_op_num_threads` has an effect. 0 stands for all threads."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if _FIXED_ENTRIES.get(key, value) != value:
            _refuse(f"{key}={value!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["dim_param", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation] = size

    def has_providers(self) -> bool:
        return False

    def add_initializer(self, *arguments: Any) -> NoReturn:
        _refuse("initializers that replace the file's")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse("libraries of custom operators")


@dataclass(slots=True)
class RunOptions:
    """Setting `terminate` ends a run before it starts, or at a loop's next iteration."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        _refuse("LoRA adapters")

    def _raise_if_terminated(self) -> None:
        if self.terminate:
            raise ValueError("the run has ended, because its terminate flag is set")
