"""The operators that ONNX Runtime's optimiser and quantiser write, and ONNX does not define."""

from . import attention, fused, norms, quantised, recurrent

__all__ = ["attention", "fused", "norms", "quantised", "recurrent"]
