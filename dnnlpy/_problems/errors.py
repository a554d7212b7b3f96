"""The package's own exceptions and warnings."""


class DeviceError(RuntimeError):
    """A device is missing, or cannot do what was asked."""

    __module__ = "dnnlpy"


class BuildError(DeviceError):
    """A kernel did not compile. The message holds the compiler's log."""

    __module__ = "dnnlpy"


class NoFloat64Error(DeviceError):
    """The problem takes float64, which the device lacks."""


class FallbackWarning(RuntimeWarning):
    """There is no SYCL device, so the NumPy reference runs in its place."""

    __module__ = "dnnlpy"
