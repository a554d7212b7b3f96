"""The operators that ONNX Runtime's optimiser and quantiser write, and ONNX does not define."""

from . import attention, blocks, decoders, fused, norms, quantised, recurrent

__all__ = ["attention", "blocks", "decoders", "fused", "norms", "quantised", "recurrent"]
