"""The keys under which tuned convolution schedules are kept."""

from ._key import ConvKey

__all__ = ["ConvKey"]
