"""Operators that ONNX defines as functions of others."""

from ..table import OPERATORS, STANDARD, Operator

# The places of the inputs whose elements each function's body needs on the host.
_FUNCTIONS: dict[str, tuple[int, ...]] = {
    "BlackmanWindow": (0,),
    "CausalConvWithState": (),
    "CenterCropPad": (1,),
    "GeGLU": (),
    "GroupedMatMul": (),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "NegativeLogLikelihoodLoss": (),
    "Pack": (),
    "SoftmaxCrossEntropyLoss": (),
    "SwiGLU": (),
    "ThresholdedRelu": (),
    "Unpack": (1,),
}
OPERATORS.update(
    ((STANDARD, name), Operator(None, host_inputs=places)) for name, places in _FUNCTIONS.items()
)
