"""The lines that DNNLPY_VERBOSE asks for."""

import os
import sys


def is_verbose() -> bool:
    return os.environ.get("DNNLPY_VERBOSE", "0") not in ("", "0")


def report(line: str) -> None:
    print(f"dnnlpy: {line}", file=sys.stderr)
