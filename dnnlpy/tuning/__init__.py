"""The keys under which tuned convolution schedules are kept."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from ._key import ConvKey

__all__ = ["ConvKey"]


def __getattr__(name: str) -> _typing.Any:
    """A warm start imports this package for its revision alone."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._key import ConvKey

    return ConvKey
