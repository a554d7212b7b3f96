"""Poolings and depthwise layers keep an image's size free."""

import numpy as np
import onnx.parser
from tolerances import F32_FUNCTION

import dnnlpy as dn

WINDOWS = """
<ir_version: 10, opset_import: ["" : 18]>
graph (float[N,16,H,W] x) => (float[N,16,?,?] y)
<int64[4] shape = {16, 1, 3, 3}> {
    w = ConstantOfShape <value = float[1] {0.25}> (shape)
    small = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)
    blurred = Conv <group = 16, pads = [1, 1, 1, 1]> (small, w)
    y = MaxPool <kernel_shape = [5, 5], strides = [2, 2], auto_pad = "SAME_UPPER"> (blurred)
}
"""


def test_one_plan_serves_every_size():
    model, reference = (
        dn.load(onnx.parser.parse_model(WINDOWS), device=device) for device in ("cpu", "reference")
    )
    rng = np.random.default_rng(0)
    for height, width in rng.integers(8, 128, (10, 2)).tolist():
        x = rng.standard_normal((2, 16, height, width), np.float32)
        np.testing.assert_allclose(model(x), reference(x), atol=F32_FUNCTION)
    assert len(model._main.plans) == 1
