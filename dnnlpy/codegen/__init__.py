"""From problems to kernels: pure functions that need no device."""

from ._target import Target

__all__ = ["Target"]
