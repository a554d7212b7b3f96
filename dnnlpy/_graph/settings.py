"""What a user may choose about how a graph is compiled."""

import warnings
from typing import Any, NamedTuple

from .._problems import arguments
from .._problems.types import BF16
from .._runtime.discovery import Device, users_level
from ..codegen._target import cpu_features_for

_DEFAULT_ALGORITHMS = {"float32": "auto", "bfloat16": "fast"}
PRECISIONS = tuple(_DEFAULT_ALGORITHMS)
ALGORITHMS = ("auto", "direct", "fast")


class Settings(NamedTuple):
    precision: str = "float32"
    algorithm: str = "auto"  # for the convolutions that name none
    threads: int | None = None  # the most workers of one call

    @classmethod
    def parse(cls, precision: Any, algorithm: Any, threads: Any = None) -> "Settings":
        precision = arguments.choice("precision", precision, PRECISIONS)
        algorithm = _DEFAULT_ALGORITHMS[precision] if algorithm is None else algorithm
        threads = None if threads is None else arguments.integer("threads", threads, 1, 2**31 - 1)
        return cls(precision, arguments.choice("algorithm", algorithm, ALGORITHMS), threads)

    def warn_if_no_faster(self, device: Device) -> None:
        if self.precision != "bfloat16":
            return
        from .._runtime import isa

        target = isa.completed(device.target, device, cpu_features_for(BF16))
        instruction = target.special_instruction(BF16, BF16)
        if instruction is None or instruction.feature in target.emulated:
            message = (
                f"{device.name} has no bfloat16 instructions under the code path {target.path}, "
                "so precision='bfloat16' will be no faster than 'float32'"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=users_level())
