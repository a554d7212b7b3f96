"""The package's own exceptions and warnings."""


class DeviceError(RuntimeError):
    """A device is missing, or cannot do what was asked."""

    __module__ = "dnnlpy"


class BuildError(DeviceError):
    """A kernel did not compile. The message holds the compiler's log."""

    __module__ = "dnnlpy"


class NoFloat64Error(DeviceError):
    """The problem takes float64, which the device lacks."""


class UnsupportedError(ValueError):
    """A model has operators, attributes or types that dnnlpy lacks. The message lists them."""

    __module__ = "dnnlpy"


class IndexRangeError(IndexError, ValueError):
    """A model's index, such as a token of an embedding, is outside its axis."""


class FallbackWarning(RuntimeWarning):
    """There is no SYCL device, so the NumPy reference runs in its place."""

    __module__ = "dnnlpy"
