"""A clear error for a release of PyTorch that lacks a name that we use.

A backend cannot be written with public names alone, and any release may drop a private one.
"""

import contextlib
import types
from collections.abc import Iterator

import torch

TESTED_RELEASE = "2.13"


@contextlib.contextmanager
def explaining_missing_names() -> Iterator[None]:
    """Goes around imports from PyTorch, and decorates the functions that use private names."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if _owner(error).partition(".")[0] != "torch":
            raise
        raise ImportError(
            f"PyTorch {torch.__version__} lacks a private name that dnnlpy uses ({error}); "
            f"upgrade dnnlpy, or install PyTorch {TESTED_RELEASE}, which it was tested with"
        ) from error


def _owner(error: AttributeError | ImportError) -> str:
    """The module that lacks the name, or that defines the class that does."""
    if isinstance(error, ImportError):
        return error.name or ""
    if isinstance(error.obj, types.ModuleType):
        return error.obj.__name__
    return (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__
