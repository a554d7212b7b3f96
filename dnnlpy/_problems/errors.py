"""The package's own exceptions and warnings."""


class DeviceError(RuntimeError):
    """A device is missing, or cannot do what was asked."""


class BuildError(DeviceError):
    """A kernel did not compile. The message holds the compiler's log."""


class FallbackWarning(RuntimeWarning):
    """There is no SYCL device, so the NumPy reference runs in its place."""
