"""Files that ONNX Runtime's own optimisers and quantisers write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import floats, ints, noise, oracle, parsed
from onnxruntime import quantization
from onnxruntime.transformers import fusion_options, optimizer
from tolerances import F32_MODEL

import dnnlpy as dn

HIDDEN = 16
NORM = """
    m{0} = ReduceMean<axes = [-1]>(s{0})  d{0} = Sub(s{0}, m{0})  p{0} = Pow(d{0}, two)
    var{0} = ReduceMean<axes = [-1]>(p{0})  e{0} = Add(var{0}, eps)  r{0} = Sqrt(e{0})
    u{0} = Div(d{0}, r{0})  g{0} = Mul(u{0}, gamma)  n{0} = Add(g{0}, beta)
"""
HEADS = """
    {0}1 = MatMul(n0, w{0})  {0}2 = Add({0}1, b{0})  {0}3 = Reshape({0}2, split)
    {0} = Transpose<perm = {1}>({0}3)
"""
BERT = f"""
(int64[batch, length] ids, int64[batch, length] kinds, int64[batch, length] mask)
    => (float[batch, length, 16] n2) {{
    shape = Shape(ids)  count = Gather(shape, second)  end = Unsqueeze<axes = [0]>(count)
    places = Slice(numbers, start, end, axis, axis)  placed = Gather(positions, places)
    word = Gather(words, ids)  kind = Gather(segments, kinds)
    both = Add(word, kind)  s0 = Add(both, placed)  {NORM.format(0)}
    mask3 = Unsqueeze<axes = [1]>(mask)  mask4 = Unsqueeze<axes = [2]>(mask3)
    seen = Cast<to = 1>(mask4)  hidden = Sub(one, seen)  penalty = Mul(hidden, low)
    {HEADS.format("q", [0, 2, 1, 3])} {HEADS.format("k", [0, 2, 3, 1])}
    {HEADS.format("v", [0, 2, 1, 3])}
    qk = MatMul(q, k)  scaled = Div(qk, root)  logits = Add(scaled, penalty)
    shares = Softmax<axis = 3>(logits)  mixed = MatMul(shares, v)
    rows = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(rows, join)
    o1 = MatMul(joined, wo)  o2 = Add(o1, bo)  s1 = Add(o2, n0)  {NORM.format(1)}
    f1 = MatMul(n1, wf)  f2 = Add(f1, bf)  f3 = Div(f2, root2)  f4 = Erf(f3)  f5 = Add(f4, one)
    f6 = Mul(f2, f5)  f7 = Mul(f6, half)
    h1 = MatMul(f7, wh)  h2 = Add(h1, bh)  s2 = Add(h2, n1)  {NORM.format(2)}
}}"""
CNN = """
(float[batch, 4, height, 6] x) => (float[batch, 5] y) {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r = LeakyRelu<alpha = 0.2>(c1)
    c2 = Conv(r, w2, b2)  gate = Sigmoid(c2)  gated = Mul(r, gate)  sum = Add(gated, c1)
    both = Concat<axis = 1>(sum, r)  small = AveragePool<kernel_shape = [2, 2]>(both)
    mean = GlobalAveragePool(small)  flat = Flatten(mean)
    dense = Gemm<transB = 1>(flat, w3, b3)  bent = Tanh(dense)  y = Softmax(bent)
}"""


def bert():
    numbers = {"one": 1, "two": 2, "half": 0.5, "eps": 1e-12, "low": -1e4, "root": 8**0.5}
    constants = {name: np.float32(x) for name, x in (numbers | {"root2": 2**0.5}).items()}
    constants |= {"second": np.int64(1), "start": ints(0), "axis": ints(1)}
    constants |= {"split": ints(0, 0, 2, 8), "join": ints(0, 0, 16), "numbers": ints(range(40))}
    tables = {"words": 50, "positions": 40, "segments": 2}
    constants |= {name: noise(count, HIDDEN) for name, count in tables.items()}
    constants |= dict(zip(("gamma", "beta"), noise(2, 1, HIDDEN)[:, 0], strict=True))
    for name, weights, bias in zip("qkvofh", noise(6, 16, 16) / 4, noise(6, 16), strict=True):
        constants |= {f"w{name}": weights, f"b{name}": bias}
    return parsed(BERT, 11, **constants)


def texts(batch, length):
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return *(noise(batch, length, dtype=np.int64) % n for n in (30, 2)), mask.astype(np.int64)


def cnn():
    weights = {"w1": noise(8, 4, 3, 3) / 4, "w2": noise(8, 8, 1, 1) / 2, "w3": noise(5, 16) / 4}
    return parsed(CNN, 13, **weights, b1=noise(8), b2=-noise(8), b3=floats(0, 1, -1, 0.5, 0))


def by_the_session(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def by_the_tool(model, **flags):
    options = fusion_options.FusionOptions("bert")
    vars(options).update(flags)
    fused = optimizer.optimize_by_fusion(model, "bert", 2, HIDDEN, options).model
    fused.opset_import.add(domain="com.microsoft", version=1)  # the quantiser needs it
    return fused


def dynamically_quantised(model, folder, **options):
    """Its weights have a reduced range, since ONNX Runtime saturates the others on some CPUs."""
    path, extra = folder / "bytes.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, path, reduce_range=True, extra_options=extra, **options)
    return onnx.load(path)


def operators_of(model):
    return {node.op_type for node in model.graph.node}


def assert_near(found, expected, is_quantised):
    """One rounding that flips in a quantised model moves some of its results by a step."""
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert found.shape == expected.shape and error < (0.01 if is_quantised else F32_MODEL)


TRANSFORMERS = {
    "session": (
        lambda folder: by_the_session(bert(), folder),
        {"LayerNormalization", "Attention", "BiasGelu"},
    ),
    "tool": (
        lambda _: by_the_tool(bert()),
        {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"},
    ),
    "multi-head": (
        lambda _: by_the_tool(
            bert(), use_multi_head_attention=True, enable_gelu_approximation=True
        ),
        {"MultiHeadAttention", "FastGelu"},
    ),
    "bytes, then session": (
        lambda folder: by_the_session(dynamically_quantised(bert(), folder), folder),
        {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"},
    ),
    "tool, then bytes": (
        lambda folder: dynamically_quantised(by_the_tool(bert()), folder, per_channel=True),
        {"QAttention", "MatMulInteger"},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_transformer_becomes_the_fused_operations(kind, tmp_path):
    write, expected = TRANSFORMERS[kind]
    proto = write(tmp_path)
    assert expected <= operators_of(proto)
    inputs = texts(3, 7)
    model = dn.load(proto, device="reference")
    assert_near(model(*inputs), oracle(proto, *inputs)[0], "bytes" in kind)
    *_, last = dn.load(proto, device="cpu").graphs(*inputs).values()
    assert (last.count("attention"), last.count("layer_norm"), last.count("matmul")) == (1, 3, 4)
    assert last.count("dynamic_quantize") == 4 * ("bytes" in kind)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [pytest.param("tool", marks=pytest.mark.slow), "tool, then bytes"])
def test_one_plan_serves_every_batch_and_length(kind, tmp_path, device):
    proto = TRANSFORMERS[kind][0](tmp_path)
    model = dn.load(proto, device=device)
    for shape in (3, 7), (2, 19), (5, 33):
        inputs = texts(*shape)
        assert_near(model(*inputs), oracle(proto, *inputs)[0], "bytes" in kind)
    assert len(model._main.plans) == 1


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._samples = [{"x": x}]

    def get_next(self):
        return self._samples.pop() if self._samples else None


def statically_quantised(model, folder):
    path, form = folder / "bytes.onnx", quantization.QuantFormat.QOperator
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(model, path, Samples(noise(4, 4, 6, 6)), form, **options)
    return onnx.load(path)


NETWORKS = {
    "session": (by_the_session, {"FusedConv", "FusedGemm"}),
    "static": (
        statically_quantised,
        {"QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearConcat",
         "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax", "QGemm"},
    ),
    "dynamic": (
        lambda *given: dynamically_quantised(*given, weight_type=quantization.QuantType.QUInt8),
        {"ConvInteger", "MatMulInteger"},
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_convolutional_network(kind, on_device, tmp_path, device):
    write, expected = NETWORKS[kind]
    proto = write(cnn(), tmp_path)
    assert expected <= operators_of(proto)
    model = dn.load(proto, device=device if on_device else "reference")
    for x in noise(3, 4, 6, 6), noise(2, 4, 9, 6):
        assert_near(model(x), oracle(proto, x)[0], kind != "session")
    *_, last = dn.load(proto, device="cpu").graphs(x).values()
    of_bytes = [line for line in last.splitlines() if "weights=constant int8" in line]
    assert len(of_bytes) == 3 * (kind != "session")
