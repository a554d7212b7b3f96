"""OpenVINO itself. This module imports nothing else, because the `start` suite times its import."""

import sys
from functools import cache
from importlib import import_module
from typing import Any


@cache
def openvino() -> Any:
    # `import openvino` would load the model converter, which reports usage. None blocks an import.
    blocked: dict[str, Any] = dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"])
    sys.modules.update(blocked)
    return import_module("openvino")


@cache
def core() -> Any:
    return openvino().Core()


def compile_model(model: Any, precision: str | None, **settings: Any) -> Any:
    """Set for latency. With no `precision`, OpenVINO takes the fastest float type of the CPU."""
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    return core().compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY", **settings})
