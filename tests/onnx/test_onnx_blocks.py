"""Weights of few bits in ONNX files, against ONNX Runtime."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_as_oracle, noise, oracle, plans_made
from tolerances import BF16_MODEL, F32_SUM

import dnnlpy as dn

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def model_of(nodes, inputs, **constants):
    """The nodes are (operator, inputs, output, attributes). The last gives the result."""
    made = []
    for op, names, output, attributes in nodes:
        domain = "com.microsoft" if op in ("MatMulNBits", "GatherBlockQuantized") else ""
        names = ["" if constants.get(name, 0) is None else name for name in names]
        made.append(helper.make_node(op, names, [output], domain=domain, **attributes))
    ports = [helper.make_tensor_value_info(name, *port) for name, port in inputs.items()]
    given = [numpy_helper.from_array(c, name) for name, c in constants.items() if c is not None]
    result = helper.make_empty_tensor_value_info(nodes[-1][2])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(made, "blocks", ports, [result], given)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def blobs(k, n, bits, block, zeros=None):
    blocks = -(-k // block)
    points = {
        "packed": noise(n, -(-blocks * bits // 8), dtype=np.uint8),
        "float": noise(n, blocks) + 2 ** (bits - 1),
    }
    codes = noise(n, blocks, block * bits // 8, dtype=np.uint8)
    return {"b": codes, "scales": noise(n, blocks) / 2**bits, "zeros": points.get(zeros)}


def n_bits(k, n, bits=4, block=32, zeros=None, changes=(), **attributes):
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block} | attributes
    node = ("MatMulNBits", ["x", "b", "scales", "zeros", "g_idx", "bias"], "y", attributes)
    constants = blobs(k, n, bits, block, zeros) | {"g_idx": None, "bias": noise(n)} | dict(changes)
    return model_of([node], {"x": (TensorProto.FLOAT, ["batch", "rows", k])}, **constants)


def tied_embedding(k, n):
    """As language models have it: the last product's weights are the table of embeddings too."""
    sizes = {"bits": 4, "block_size": 32}
    nodes = [
        ("Reshape", ["b", "shape"], "table", {}),
        ("GatherBlockQuantized", ["table", "ids", "scales"], "x", sizes),
        ("MatMulNBits", ["x", "b", "scales"], "y", {"K": k, "N": n, **sizes}),
    ]
    inputs = {"ids": (TensorProto.INT64, [1, "length"])}
    return model_of(nodes, inputs, shape=np.int64([n, -1]), **blobs(k, n, 4, 32))


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def operations_of(plan):
    return [type(each.node.operation).__name__ for each in plan.planned]


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
@pytest.mark.parametrize(("k", "block"), [(64, 16), (100, 32), (40, 128)])
def test_matmul_n_bits(bits, zeros, k, block):
    assert_as_oracle(n_bits(k, 37, bits, block, zeros), noise(2, 3, k))


def test_matmul_n_bits_takes_flat_scales_and_each_rows_own_block():
    flat = {name: each.ravel() for name, each in blobs(96, 5, 4, 32, "packed").items()}
    del flat["b"]
    assert_as_oracle(n_bits(96, 5, changes=flat), noise(1, 2, 96))
    blocks = {"g_idx": np.arange(96, dtype=np.int32) % 3, "bias": None}
    assert_as_oracle(n_bits(96, 5, zeros="float", changes=blocks), noise(1, 2, 96))


def test_accuracy_level_4_rounds_the_source_and_keeps_the_rows_free(device):
    model = n_bits(64, 64, accuracy_level=4)
    with plans_made() as plans:
        loaded = dn.load(model, device=device)
        for rows in (5, 11, 16):  # AMX has a class of its own for more
            x = noise(1, rows, 64)
            (exact,) = oracle(n_bits(64, 64), x)
            assert np.abs(loaded(x) - exact).max() < BF16_MODEL * np.abs(exact).max()
    (plan,) = plans
    assert [each.binding.problem.may_round for each in plan.planned] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"K": 32}, "A has shape"),
        ({"N": 6}, "bias has shape"),
        ({"block_size": 0}, "must be positive"),
        ({"block_size": 2**40}, "B has shape"),
        ({"changes": {"scales": noise(5, 3)}}, "scales has shape"),
        ({"changes": {"zeros": noise(5, 2, dtype=np.uint8)}}, "zero_points has shape"),
    ],
)
def test_matmul_n_bits_refuses_arrays_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        dn.load(n_bits(64, 5, **options), device="reference")(noise(1, 1, 64))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("leading", [(12,), (6, 2)])
def test_gather_from_bytes(bits, zeros, leading):
    given = blobs(64, 12, bits, 16, zeros)
    given = {name: a if a is None else a.reshape(*leading, -1) for name, a in given.items()}
    attributes = {"bits": bits, "block_size": 16, "quantize_axis": len(leading)}
    node = ("GatherBlockQuantized", ["b", "ids", "scales", "zeros"], "y", attributes)
    model = model_of([node], {"ids": (TensorProto.INT32, [2, 2])}, **given)
    assert_as_oracle(model, np.int32([[5, 0], [-1, 3]]))


@pytest.mark.parametrize("dtype", [INT4, UINT4])
@pytest.mark.parametrize("gather_axis", [0, 1])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_nibbles(dtype, gather_axis, has_zeros):
    attributes = {"block_size": 16, "gather_axis": gather_axis}
    node = ("GatherBlockQuantized", ["b", "ids", "scales", "zeros"], "y", attributes)
    zeros = integers(dtype, 9, 3) if has_zeros else None
    given = {"b": integers(dtype, 9, 41), "scales": noise(9, 3), "zeros": zeros}
    model = model_of([node], {"ids": (TensorProto.INT64, [3])}, **given)
    assert_as_oracle(model, np.int64([8, -2, 1]))


def test_a_tied_embedding_is_held_once_and_checks_its_indices(device):
    k, n = 256, 4096
    model, ids = tied_embedding(k, n), np.int64([[3, n - 1, -n, 77]])
    (expected,) = oracle(model, ids)
    dn.load(model, device=device)(ids)  # builds the kernels
    tracemalloc.start()
    try:
        loaded = dn.load(model, device=device)
        with plans_made() as plans:
            np.testing.assert_allclose(loaded(ids), expected, F32_SUM, F32_SUM)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < k * n / 8  # packed matrices lie in memory that is not traced
    gather, product = (each.node.inputs["weights"] for each in plans[0].planned)
    assert gather == product
    with pytest.raises(IndexError):
        loaded(np.int64([[3, n, 0, 0]]))


def test_weights_that_were_freed_can_still_be_read():
    given, sizes = blobs(64, 32, 4, 32), {"K": 64, "N": 32, "block_size": 32}
    nodes = [
        ("MatMulNBits", ["x", "b", "scales"], "product", sizes),
        ("Cast", ["b"], "floats", {"to": TensorProto.FLOAT}),
        ("Reshape", ["floats", "shape"], "matrix", {}),
        ("Mul", ["product", "matrix"], "y", {}),
    ]
    inputs = {"x": (TensorProto.FLOAT, [1, 64])}
    assert_as_oracle(model_of(nodes, inputs, shape=np.int64([32, 32]), **given), noise(1, 64) / 256)


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (7, 2)])
def test_a_gate_takes_in_its_norm(device, rows, launches):
    k, n = 50, 300
    sizes = {"K": k, "N": n, "block_size": 16}
    nodes = [
        ("SimplifiedLayerNormalization", ["x", "gamma"], "normal", {}),
        ("MatMulNBits", ["normal", "b", "scales", "zeros"], "gate", sizes),
        ("MatMulNBits", ["normal", "other", "scales", "zeros"], "up", sizes),
        ("Tanh", ["gate"], "open", {}),
        ("Mul", ["open", "up"], "y", {}),
    ]
    given = blobs(k, n, 4, 16, "packed") | {"gamma": noise(k)}
    model = model_of(nodes, {"x": (TensorProto.FLOAT, [rows, k])}, other=~given["b"], **given)
    with plans_made() as plans:
        assert_as_oracle(model, noise(rows, k), device=device)
    if plans[0].device.arch is dn.Arch.cpu:
        assert operations_of(plans[0]) == ["QuantizedMatmul"] * launches


def dequantised_product(dtype, axis, has_zeros, block=16):
    shape, blocks = ((50, 7), (-(-50 // block), 7))
    shape, blocks = (shape, blocks) if axis == 0 else (shape[::-1], blocks[::-1])
    nodes = [
        ("DequantizeLinear", ["b", "scales", "zeros"], "w", {"axis": axis, "block_size": block}),
        ("Gemm", ["x", "w"], "y", {"transB": axis}),
    ]
    zeros = integers(dtype, *blocks) if has_zeros else None
    given = {"b": integers(dtype, *shape), "scales": noise(*blocks) / 256, "zeros": zeros}
    return model_of(nodes, {"x": (TensorProto.FLOAT, [3, 50])}, **given)


@pytest.mark.parametrize("dtype", [INT4, UINT4, np.int8, np.uint8])
@pytest.mark.parametrize(("axis", "block"), [(0, 16), (1, 11), (0, 2)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocked_dequantisation(dtype, axis, block, has_zeros):
    assert_as_oracle(dequantised_product(dtype, axis, has_zeros, block), noise(3, 50))


def test_blocked_dequantisation_before_a_product_stays_packed(device):
    with plans_made() as plans:
        assert_as_oracle(dequantised_product(INT4, 1, True), noise(3, 50), device=device)
    assert operations_of(plans[0]) == ["QuantizedMatmul"]


def test_other_operators_refuse_nibbles():
    nodes = [("QuantizeLinear", ["x", "scale", "zero"], "y", {})]
    constants = {"scale": np.float32(1), "zero": np.zeros((), INT4)}
    with pytest.raises(dn.UnsupportedError, match="the type int4"):
        dn.load(model_of(nodes, {"x": (TensorProto.FLOAT, [3])}, **constants))
