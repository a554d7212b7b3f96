"""Dynamic quantisation gives the very bytes of the reference, and its products are exact."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import noise, one_node, oracle, parsed

import dnnlpy as dn
from dnnlpy._problems import small_weights
from dnnlpy._runtime import machine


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


def errors_of_products(largest, device):
    """The largest error in each of a few calls, with weights up to that size."""
    weights = np.clip(noise(70, 21, dtype=np.int8), -largest, largest)
    weights[:, :2] = largest, -largest
    text = """(uint8[rows, 70] x, uint8 zero) => (float[rows, 21] y) {
        sums = MatMulInteger(x, w, zero)  y = Cast<to = 1>(sums) }"""
    model = dn.load(parsed(text, w=weights), device=device)
    for rows, zero in (13, 0), (2, 255), (40, 131):
        x = noise(rows, 70, dtype=np.uint8)
        x[0] = 255
        yield np.abs(model(x, np.array(zero, np.uint8)) - (x.astype(int) - zero) @ weights).max()


@pytest.mark.parametrize("largest", [64, 65])
def test_pairs_of_products_never_saturate(largest, device):
    """AVX2 adds two products of bytes in 16 bits, which hold 2 * 255 * 64 but not 2 * 255 * 65."""
    assert not any(errors_of_products(largest, device))


def test_small_weights_get_the_instruction_that_would_saturate_on_others(monkeypatch):
    cpu = dn.empty(1, "f", device="cpu").device
    if cpu.target.hardware != "cpu:avx2" or "vnni" in machine.cpu_features():
        pytest.skip("this device has better instructions")
    monkeypatch.setattr(small_weights, "SMALL_WEIGHT", 65)
    assert all(errors_of_products(65, cpu))
