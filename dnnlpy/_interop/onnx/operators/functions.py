"""Operators that stand for other nodes: a branch, or a function that ONNX defines."""

from ..nodes import Body, OnnxNode
from ..table import OPERATORS, STANDARD, Operator, operator

# The places of the inputs whose elements each function's body needs on the host.
_FUNCTIONS: dict[str, tuple[int, ...]] = {
    "AffineGrid": (1,),
    "Attention": (),
    "BlackmanWindow": (0,),
    "CausalConvWithState": (),
    "CenterCropPad": (1,),
    "GeGLU": (),
    "GroupedMatMul": (),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "NegativeLogLikelihoodLoss": (),
    "RotaryEmbedding": (),
    "SoftmaxCrossEntropyLoss": (),
    "SwiGLU": (),
    "ThresholdedRelu": (),
}
OPERATORS.update(
    ((STANDARD, name), Operator(None, host_inputs=places)) for name, places in _FUNCTIONS.items()
)


def _check_branches(node: OnnxNode) -> None:
    for name, branch in node.attributes.items():
        if len(branch.outputs) < len(node.outputs):
            raise ValueError(f"its {name} has {len(branch.outputs)} of {len(node.outputs)} outputs")


@operator("If", check=_check_branches, limits="the condition may not depend on the data")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> Body:
    return then_branch if condition else else_branch
