"""ONNX Runtime's own operators, one node at a time, against its CPU kernels."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_models import assert_as_oracle, noise, oracle
from tolerances import F16_ROUNDING, F32_SUM

import dnnlpy as dn

BATCH, TOKENS, PAST, HEADS, DEPTH = 3, 5, 2, 2, 4
HIDDEN = HEADS * DEPTH
X = noise(BATCH, TOKENS, HIDDEN)
WEIGHTS, BIAS = noise(HIDDEN, 3 * HIDDEN) / 2, noise(3 * HIDDEN)
GAMMA, BETA = noise(2, HIDDEN)
SCALE, OTHER_SCALE, RESULT_SCALE = np.float32([0.0213, 0.0371, 0.0557])


def node(op, x, *constants, outputs=1, domain="com.microsoft", version=13, **attributes):
    """`x` is the model's input. `outputs` is their number, or tells for each whether it is used."""
    names = ["" if each is None else f"c{i}" for i, each in enumerate(constants)]
    used = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" if is_used else "" for i, is_used in enumerate(used)]
    pairs = zip(names, constants, strict=True)
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(np.asarray(c), name) for name, c in pairs if name],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def check(op, x, *constants, **options):
    assert_as_oracle(node(op, x, *constants, **options), x)


def run(op, x, *constants, **options):
    return dn.load(node(op, x, *constants, **options), device="reference")(x)


def check_bytes(op, x, *constants, **options):
    """ONNX Runtime regroups the scales, so a value near a tie may land one step away."""
    (expected,) = oracle(node(op, x, *constants, **options), x)
    found = run(op, x, *constants, **options)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    steps = np.abs(found.astype(int) - expected)
    assert steps.max() <= 1 and steps.mean() < 0.02 and len(np.unique(expected)) > 3


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, F32_SUM, F32_SUM, strict=True)


def masks(keys):
    """No row is hidden altogether, which would leave only a few bits of its scores."""
    ends = np.int32([keys, 2, keys - 1])
    visible = (noise(BATCH, TOKENS, keys) > -0.5).astype(np.int32)
    visible[..., 0] = 1
    offsets = np.int32([0, 5, 10, 15] * 2)
    return {
        "none": None,
        "ends": ends,
        "ends and starts": np.concatenate([ends, np.int32([1, 0, 1])]),
        "ends and offsets": np.concatenate([ends, offsets]),
        "keys": visible[:, 0],
        "pairs": visible,
    }


@pytest.mark.parametrize("form", masks(TOKENS))
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, PAST])
def test_attention_with_each_mask(form, unidirectional, past):
    mask = masks(past + TOKENS)[form]
    cache = noise(2, BATCH, HEADS, past, DEPTH) if past else None
    options = {"num_heads": HEADS, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    check("Attention", X, WEIGHTS, BIAS, mask, cache, outputs=2, **options)


@pytest.mark.parametrize("shape", [(1, 1), (BATCH, 1), (1, HEADS), (BATCH, HEADS)])
def test_attention_with_a_bias_a_scale_and_wider_values(shape):
    widths = [HIDDEN, HIDDEN, 2 * HIDDEN]
    inputs = noise(HIDDEN, sum(widths)) / 2, noise(sum(widths)), masks(TOKENS)["keys"], None
    bias = noise(*shape, TOKENS, TOKENS)
    check("Attention", X, *inputs, bias, num_heads=HEADS, qkv_hidden_sizes=widths, scale=0.3)


def test_attention_cuts_a_mask_of_four_axes_and_needs_no_bias():
    """ONNX Runtime has both only on GPUs."""
    cache = noise(2, BATCH, HEADS, PAST, DEPTH)
    mask = (noise(BATCH, 1, 9, 9) > -1).astype(np.int32)
    part = mask[:, 0, PAST : PAST + TOKENS, : PAST + TOKENS]
    same = node("Attention", X, WEIGHTS, 0 * BIAS, part, cache, outputs=2, num_heads=HEADS)
    assert_close(
        run("Attention", X, WEIGHTS, None, mask, cache, num_heads=HEADS), oracle(same, X)[0]
    )


@pytest.mark.parametrize("per_column", [False, True])
def test_quantised_attention(per_column):
    x, weights = noise(*X.shape, dtype=np.uint8), noise(*WEIGHTS.shape, dtype=np.int8) // 2
    scales = np.abs(BIAS) / 100 if per_column else np.float32(0.01)
    zeros = np.full(scales.shape, 3, np.int8)
    cache = noise(2, BATCH, HEADS, PAST, DEPTH)
    inputs = weights, BIAS, SCALE, scales, masks(PAST + TOKENS)["ends"], np.uint8(120), zeros, cache
    check("QAttention", x, *inputs, outputs=2, num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize("form", ["none", "ends", "ends and offsets", "keys", "pairs"])
@pytest.mark.parametrize(("keys", "past", "causal"), [(TOKENS, 0, 1), (TOKENS, PAST, 1), (4, 0, 0)])
def test_multi_head_attention(form, keys, past, causal):
    key, value = noise(2, BATCH, keys, HIDDEN)
    cache = noise(2, BATCH, HEADS, past, DEPTH) if past else ()
    inputs = BIAS, masks(past + keys)[form], noise(1, HEADS, TOKENS, past + keys), *cache
    options = {"num_heads": HEADS, "unidirectional": causal, "outputs": 3}
    check("MultiHeadAttention", X, key, value, *inputs, **options)


def test_multi_head_attention_on_cached_and_packed_heads():
    check("MultiHeadAttention", X, *noise(2, BATCH, HEADS, 7, DEPTH), BIAS, num_heads=HEADS)
    packed = noise(BATCH, TOKENS, HEADS, 3, DEPTH)
    q, k, v = (packed[:, :, :, i].reshape(X.shape) for i in range(3))
    (expected,) = oracle(node("MultiHeadAttention", q, k, v, BIAS, num_heads=HEADS), q)
    for inputs in (packed, None), (q, packed[:, :, :, 1:]):
        assert_close(run("MultiHeadAttention", *inputs, None, BIAS, num_heads=HEADS), expected)


@pytest.mark.parametrize("skip", [X.shape, (1, TOKENS, HIDDEN), (TOKENS, HIDDEN)])
def test_norms_with_a_skip(skip):
    skip, used = noise(2, *skip)[0], [True, False, False, True]
    check("SkipLayerNormalization", X, skip, GAMMA, BETA, noise(HIDDEN), outputs=used, epsilon=0.1)
    check("SkipLayerNormalization", X, skip, GAMMA)
    check("SkipSimplifiedLayerNormalization", X, skip, GAMMA, BETA, outputs=used, epsilon=0.1)


def test_a_sum_of_halves_is_not_rounded_before_its_norm():
    x, skip, gamma = (each.astype(np.float16) for each in (X * 1e4 + 2e4, X * 0 + 5e4, GAMMA))
    wide = run("SkipLayerNormalization", *(each.astype(np.float32) for each in (x, skip, gamma)))
    found = run("SkipLayerNormalization", x, skip, gamma)
    np.testing.assert_allclose(found, wide.astype(np.float16), F16_ROUNDING, strict=True)


def test_the_norms_that_are_written_into_old_opsets():
    check("LayerNormalization", X, GAMMA, BETA, domain="", version=11, stash_type=1)
    check("SimplifiedLayerNormalization", X, GAMMA, domain="", outputs=2, epsilon=0.1)


IDS, SEGMENTS = (noise(BATCH, TOKENS, dtype=np.int32) % count for count in (11, 2))


@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("positions", [None, IDS % 6, IDS[:1] % 6])
def test_embeddings(has_segments, positions):
    ids, table = (SEGMENTS, noise(2, HIDDEN)) if has_segments else (None, None)
    mask = masks(TOKENS)["keys"] if has_segments else None
    inputs = ids, noise(11, HIDDEN), noise(6, HIDDEN), table, GAMMA, BETA, mask, positions
    check("EmbedLayerNormalization", IDS, *inputs, outputs=3)


def test_quantised_embeddings():
    tables = [noise(*shape, dtype=np.uint8) for shape in ((11, 8), (6, 8), (2, 8), (8,), (8,))]
    codings = *np.float32([0.01, 0.02, 0.03, 0.015, 0.005]), *np.uint8([128, 120, 3, 100, 140])
    inputs = SEGMENTS, *tables, masks(TOKENS)["keys"], *codings
    check("QEmbedLayerNormalization", IDS, *inputs, outputs=2)


@pytest.mark.parametrize(("ids", "positions"), [(IDS + 11, 6), (IDS - 11, 6), (IDS, 4)])
def test_an_embedding_is_not_read_out_of_range(ids, positions):
    tables = noise(11, HIDDEN), noise(positions, HIDDEN)
    with pytest.raises(IndexError):
        run("EmbedLayerNormalization", ids, None, *tables, None, GAMMA, BETA)


def test_the_forms_of_gelu():
    for op, *bias in ("Gelu",), ("BiasGelu", BETA), ("FastGelu",), ("FastGelu", BETA):
        check(op, X, *bias)
    check("QuickGelu", X)
    check("QuickGelu", X, alpha=1.0)
    # ONNX Runtime has the rest only on GPUs.
    assert_close(run("GemmFastGelu", X, WEIGHTS, BIAS), run("FastGelu", X @ WEIGHTS + BIAS))
    values, gates = np.split(X + BETA, 2, -1)
    assert_close(run("BiasSplitGelu", X, BETA), values * run("Gelu", gates))
    assert_close(run("BiasAdd", X, BETA, X[::-1]), X + BETA + X[::-1])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Tanh", None), ("Sigmoid", None), ("LeakyRelu", [0.2]),
     ("Clip", [-0.5, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)  # fmt: skip
def test_fused_convolution(activation, parameters):
    inputs = noise(2, 4, 6, 6), noise(6, 2, 3, 3) / 3, noise(6), noise(2, 6, 3, 3)
    window = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 2]}
    check("FusedConv", *inputs, activation=activation, activation_params=parameters, **window)


@pytest.mark.parametrize(
    "activation",
    ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "Elu alpha", "LeakyRelu alpha",
     "ThresholdedRelu alpha", "HardSigmoid alpha beta", "Selu alpha gamma",
     "ScaledTanh alpha beta", "ParametricSoftplus alpha beta"],
)  # fmt: skip
def test_fused_gemm(activation):
    name, *parameters = activation.split()
    given = {f"activation_{each}": 0.3 + i / 2 for i, each in enumerate(parameters)}
    check(
        "FusedGemm", X[0], WEIGHTS.T, BIAS, transB=1, alpha=0.5, beta=2.0, activation=name, **given
    )


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags):
    names = "transA", "transB", "transBatchA", "transBatchB"
    options = {name: flags >> i & 1 for i, name in enumerate(names)}
    check("FusedMatMul", *noise(2, 3, 3, 3, 3), alpha=0.5 if flags % 3 else 1.0, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_qlinear_family(dtype):
    x, other = noise(2, 2, 6, 7, 8, dtype=dtype)
    middle = 128 * (dtype == np.uint8)
    first, second, result = (
        (scale, dtype(middle + offset))
        for scale, offset in ((SCALE, 5), (OTHER_SCALE, -20), (RESULT_SCALE, 9))
    )
    unit = np.float32(1 / 256), dtype(middle - 128)
    for op in "QLinearAdd", "QLinearMul":
        check_bytes(op, x, *first, other[:, :1], *second, *result)
        zero, scale = dtype(0), RESULT_SCALE * 9
        (expected,) = oracle(node(op, x, SCALE, zero, other, OTHER_SCALE, zero, scale, zero), x)
        found = run(op, x, SCALE, None, other, OTHER_SCALE, None, scale)
        assert found.dtype == dtype and np.abs(found.astype(int) - expected).max() <= 1
    check_bytes("QLinearSigmoid", x, *first, *unit)
    check_bytes("QLinearLeakyRelu", x, *first, *second, alpha=0.2)
    for opset in 12, 13:
        check_bytes("QLinearSoftmax", x, *first, *unit, opset=opset, axis=2)
    for channels_last in 0, 1:
        layout = {"channels_last": channels_last}
        check_bytes("QLinearGlobalAveragePool", x, *second, *first, **layout)
        window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
        for counts in 0, 1:
            check_bytes(
                "QLinearAveragePool",
                x,
                *first,
                *second,
                count_include_pad=counts,
                **window,
                **layout,
            )
        weights = noise(5, x.shape[-1 if channels_last else 1], 3, 2, dtype=np.int8) // 2
        inputs = (
            *first,
            weights,
            np.float32(0.003),
            np.int8(0),
            *result,
            np.int32([9, -700, 0, 4, 90]),
        )
        check_bytes("QLinearConv", x, *inputs, **window, **layout)
    check_bytes("NhwcMaxPool", x, kernel_shape=[2, 3], strides=[2, 2])
    check_bytes("QLinearConcat", np.array(result[0]), result[1], x, *first, other, *result, axis=-2)
    check_bytes("QLinearWhere", x > other, x, *first, other, *second, *result)
    check("DequantizeLinear", x, np.abs(noise(6)), noise(6, dtype=dtype), axis=1)
    check("QuantizeLinear", X, *first)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_products_of_bytes(per_column, dtype):
    """Signed weights are small, since ONNX Runtime saturates the others on some CPUs."""
    a, b = noise(*X.shape, dtype=np.uint8), noise(*WEIGHTS.shape, dtype=dtype) // 2
    scales = np.abs(BIAS) / 100 if per_column else np.float32(0.01)
    zeros = noise(*scales.shape, dtype=dtype) // 8
    zero = np.uint8(131)
    check("MatMulIntegerToFloat", a, b, SCALE, scales, zero, zeros, BIAS)
    check("MatMulIntegerToFloat", a, b, SCALE, scales)
    check("DynamicQuantizeMatMul", X, b, scales, zeros, BIAS)
    bias = (BIAS * 1000).astype(np.int32)
    check("QGemm", a[0].T, SCALE, zero, b, scales, zeros, bias, transA=1, alpha=0.5)
    check_bytes("QGemm", a[0], SCALE, zero, b.T, scales, zeros, bias, RESULT_SCALE, zero, transB=1)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("Attention", [WEIGHTS], {"num_heads": 2, "do_rotary": 1}, "do_rotary=1"),
        ("Attention", [WEIGHTS], {"num_heads": 2, "past_present_share_buffer": 1}, "share_buffer"),
        ("MultiHeadAttention", [*[None] * 7, np.int32(1)], {"num_heads": 2}, "past_sequence"),
        ("MultiHeadAttention", [X, X], {"num_heads": 2, "outputs": 4}, "more than 3 outputs"),
        ("FusedConv", [X], {"activation": "Mystery"}, "activation='Mystery'"),
        ("QuantizeLinear", [SCALE, np.int32(0)], {}, "int32"),
        ("BeamSearch", [], {}, r"com\.microsoft\.BeamSearch"),
    ],
)
def test_refusals_at_load(op, inputs, options, message):
    with pytest.raises(dn.UnsupportedError, match=message):
        dn.load(node(op, X, *inputs, **options))


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("Attention", [WEIGHTS], {"num_heads": 0}, "at least 1"),
        ("Attention", [WEIGHTS], {"num_heads": 3}, "into 3 heads"),
        ("Attention", [WEIGHTS], {"num_heads": 2, "qkv_hidden_sizes": [8, 32, -16]}, "be split"),
        ("Attention", [WEIGHTS, BIAS, np.int32([1, 2])], {"num_heads": 2}, "a batch of 3"),
        ("MultiHeadAttention", [X[:1], X[:1]], {"num_heads": 2}, "which differ"),
        ("MultiHeadAttention", [X], {"num_heads": 2}, "does not pack"),
        ("SkipLayerNormalization", [X, BIAS], {}, "gamma has shape"),
        ("BiasGelu", [BIAS], {}, "bias has shape"),
        ("FusedConv", [X], {"activation": "Relu", "activation_params": [1.0]}, "too many"),
    ],
)
def test_invalid_nodes(op, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        run(op, X, *inputs, **options)


def test_a_file_need_not_name_the_opset_of_these_operators():
    model = node("Gelu", X)
    del model.opset_import[1:]
    assert_as_oracle(model, X)
