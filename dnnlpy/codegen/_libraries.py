"""The hand-written OpenCL C in `kernels/`."""

import functools
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# It is installed inside the package, and lies beside it in a checkout. It has no `__init__.py`,
# which in a checkout would hide the package `kernels` that transformers imports.
KERNELS = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels"


@functools.cache
def library(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8").rstrip()
