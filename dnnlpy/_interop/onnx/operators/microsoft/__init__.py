"""The operators that ONNX Runtime's optimiser and quantiser write, and ONNX does not define."""

from . import attention, blocks, fused, norms, quantised, recurrent

__all__ = ["attention", "blocks", "fused", "norms", "quantised", "recurrent"]
