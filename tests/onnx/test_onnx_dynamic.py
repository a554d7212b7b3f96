"""Dynamic quantisation gives the very bytes of the reference, and its products are exact."""

import numpy as np
from onnx import helper
from onnx_models import noise, one_node, oracle

import dnnlpy as dn


def quantiser(rank):
    proto = one_node("DynamicQuantizeLinear", noise(*[1] * rank), outputs=3)
    free = helper.make_tensor_value_info("x", 1, [f"n{axis}" for axis in range(rank)])
    proto.graph.input[0].CopyFrom(free)
    return proto


def with_one(x, value):
    x.flat[-1] = value
    return x


SOURCES = {
    "short": noise(3, 5),
    "many jobs": noise(129, 521),
    "positive": np.abs(noise(7, 16)) + 1,
    "negative": -np.abs(noise(7, 17)) - 1,
    "ties": np.arange(-100, 155.5, 0.5, np.float32).reshape(7, 73),
    "an outlier at the end": with_one(noise(67, 131), -50),
    "transposed": noise(33, 18).T,
    "gaps": noise(40, 50)[::2, 3:-4:3],
}
SPECIAL_SOURCES = {
    "zeros": np.zeros((2, 3), np.float32),
    "nan": with_one(noise(67, 131), np.nan),
    "infinite": with_one(noise(9, 9), np.inf),
    "empty": noise(3, 0),
}


def test_the_reference_gives_what_onnx_runtime_gives():
    reference = dn.load(quantiser(2), device="reference")
    for x in SOURCES.values():
        for found, expected in zip(reference(x), oracle(quantiser(2), x), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_the_device_gives_what_the_reference_gives(device):
    model, reference = (dn.load(quantiser(2), device=each) for each in (device, "reference"))
    for name, x in (SOURCES | SPECIAL_SOURCES).items():
        for found, expected in zip(model(x), reference(x), strict=True):
            np.testing.assert_array_equal(found, expected, name, strict=True)
