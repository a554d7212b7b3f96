"""Whole files: free sizes, shapes as inputs, functions, branches, and what is refused."""

import gc
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_as_oracle, floats, function, ints, noise, one_node, oracle, parsed
from tolerances import F32_MODEL, F32_SUM

import dnnlpy as dn
from dnnlpy._graph import ops
from dnnlpy._graph.graph import Value
from dnnlpy._interop.onnx.data_files import DataFiles
from dnnlpy._interop.onnx.source import OnnxSource
from dnnlpy._interop.onnx.table import OPERATORS, Operator


def test_only_inputs_that_decide_shapes_are_on_the_host():
    model = parsed(
        """(float[N,6] x, int64[1] rows, int64[K] picks) => (float[?,?] y) {
            count = Shape(picks)
            twice = Add(rows, rows)
            shape = Concat<axis = 0>(twice, rest)
            shaped = Reshape(x, shape)
            picked = Gather<axis = 1>(shaped, picks)
            y = Expand(picked, count)
        }""",
        rest=ints(-1),
    )
    assert OnnxSource(model, DataFiles()).main.on_host == [1]
    assert_as_oracle(model, noise(4, 6), ints(3), ints(0, -1, 2))


def test_all_that_is_unsupported_is_listed_with_counts():
    model = parsed(
        """(float[2,2] x, string[1] text) => (float y) {
            a = StringNormalizer(x)
            b = StringNormalizer(a)
            c = local.Mystery(b, text)
            d = Resize<mode = "area">(c, , c)
            e = Relu<slope = 1>(d)
            y = Cast<to = 14>(e)
        }"""
    )
    with pytest.raises(dn.UnsupportedError) as caught:
        dn.load(model)
    assert str(caught.value).partition(": ")[2].split("; ") == [
        "Relu with the attribute slope (1×)",
        "Resize with mode='area' (1×)",
        "StringNormalizer (2×)",
        "local.Mystery (1×)",
        "the type complex64 (1×)",
        "the type string (1×)",
    ]


@pytest.mark.parametrize(
    ("op", "constants", "options", "message"),
    [
        ("Add", (noise(3),), {"opset": 6}, "Add in opset 6"),
        ("Gelu", (), {"opset": 18}, "Gelu in opset 18"),
        ("Relu", (), {"opset": 999}, "opset 999"),
        ("BatchNormalization", (noise(3),) * 4, {"opset": 9, "outputs": 5}, "training"),
        ("MaxPool", (), {"kernel_shape": [1] * 4}, "4 spatial axes"),
    ],
)
def test_refusals_at_load(op, constants, options, message):
    with pytest.raises(dn.UnsupportedError, match=message):
        dn.load(one_node(op, noise(3), *constants, **options))


def test_an_operator_is_found_by_its_domain_and_name(monkeypatch):
    def binarise(x: Value, *, threshold: float = 0.0) -> Value:
        return ops.cast(ops.step("gt", x, threshold), x.dtype)

    monkeypatch.setitem(OPERATORS, ("ai.onnx.ml", "Binarizer"), Operator(binarise, since=1))
    model = parsed("(float[3] x) => (float[3] y) { y = ai.onnx.ml.Binarizer<threshold = 1.5>(x) }")
    with pytest.raises(ValueError, match=r"no opset for ai\.onnx\.ml"):
        dn.load(model)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert_as_oracle(model, floats(1, 2, 3))
    model.graph.node[0].op_type = "Relu"
    with pytest.raises(dn.UnsupportedError, match=r"ai\.onnx\.ml\.Relu"):
        dn.load(model)


def test_local_functions_with_attributes_and_absent_inputs():
    functions = function(
        """Inner <slope: float = 0.5> (x, low) => (y) {
            t = LeakyRelu<alpha: float = @slope>(x)
            y = Clip(t, low)
        }"""
    ) + function(
        """Outer <given> (x, low) => (y) {
            t = local.Inner<slope: float = @given>(x, low)
            y = local.Inner(t)
        }"""
    )
    text = "(float[3] x) => (float[3] y) { t = local.Outer<given = 0.25>(x, low) y = Neg(t) }"
    model = dn.load(parsed(text, functions=functions, low=np.float32(-4)), device="reference")
    assert model(floats(1, -8, -80)).tolist() == [-1, 1, 2]


def test_a_branch_on_a_shape_reads_names_from_outside():
    model = parsed(
        """(float[N] x) => (float[N] y) {
            y = If(is_long) <
                then_branch = a () => (float[N] t) { t = Neg(r) },
                else_branch = b () => (float[N] t) { t = Exp(r) }
            >
            is_long = Greater(size, two)
            size = Size(x)
            r = Abs(x)
        }""",
        two=np.int64(2),
    )
    loaded = dn.load(model, device="reference")
    assert loaded(floats(1, -2, 3)).tolist() == [-1, -2, -3]
    assert loaded(floats(0)).tolist() == [1]


def test_an_initializer_that_is_listed_as_an_input_is_a_constant():
    model = parsed("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=floats(1, 2))
    assert list(dn.load(model).inputs) == ["x"]


def test_outputs_may_repeat_and_be_inputs_or_constants():
    model = parsed("(float[2] x) => (float[2] x, float[2] w, float[2] x) {}", w=floats(1, 2))
    results = dn.load(model, device="reference")(floats(3, 4))
    assert [each.tolist() for each in results] == [[3, 4], [1, 2], [3, 4]]


@pytest.mark.parametrize("indices", [ints(1, 5), ints(0, 1, 1, 2).reshape(2, 2)])
def test_a_sparse_constant(indices):
    tensors = (numpy_helper.from_array(each, "w") for each in (floats(7, 8), indices))
    model = parsed("() => (float[2,3] w) {}")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, [2, 3]))
    assert dn.load(model, device="reference")().tolist() == [[0, 7, 0], [0, 0, 8]]


def test_plans_share_their_weights():
    source = OnnxSource(
        parsed("(float[N,40] x) => (float[N,40] y) { y = MatMul(x, w) }", w=noise(40, 40)),
        DataFiles(),
    )
    first, second = (source.main.write([Value((n, 40), np.dtype("f4"))])[0] for n in (1, 2))
    assert first["weights"] is second["weights"]


def test_later_changes_to_the_message_or_the_files_do_not_matter(tmp_path):
    w = noise(600)
    proto = parsed("(float[600] x) => (float[600] y) { y = Add(x, w) }", w=w)
    from_message = dn.load(proto, device="reference")
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    from_file = dn.load(tmp_path / "m.onnx", device="reference")
    proto.graph.node[0].op_type = "Sub"
    with open(tmp_path / "m.data", "r+b") as file:
        file.write(bytes(w.nbytes))
    for model in (from_message, from_file):
        np.testing.assert_array_equal(model(w), 2 * w)


def _seconds_to_load(count):
    """The nodes are in reverse order, so that they have to be sorted."""
    names = ["x", *(f"t{i}" for i in range(count))]
    nodes = [helper.make_node("Add", [names[i], "x"], [names[i + 1]]) for i in range(count)]
    ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, [2])] for n in ("x", names[-1])]
    model = helper.make_model(helper.make_graph(nodes[::-1], "chain", *ports))
    gc.collect()
    start = time.process_time()
    OnnxSource(model, DataFiles()).main.write([Value((2,), np.dtype("f4"))])
    return time.process_time() - start


def test_load_time_is_linear():
    assert _seconds_to_load(20_000) < 30 * _seconds_to_load(2_000)


def test_loading_needs_neither_torch_nor_onnxruntime(python, tmp_path):
    onnx.save(one_node("Relu", noise(3)), tmp_path / "m.onnx")
    python(f"""
        import sys
        import dnnlpy as dn
        assert "onnx" not in sys.modules
        dn.load({str(tmp_path / "m.onnx")!r})
        assert not {{"torch", "onnxruntime"}} & set(sys.modules)
    """)


def test_new_sizes_of_a_transformer_cost_few_builds(device):
    text = """(int64[B,N] tokens, int64[B,N] mask) => (float[B,N,64] y) {
        embedded = Gather(table, tokens)
        x = LayerNormalization(embedded, gain, bias)
        projected = MatMul(x, w)
        split = Reshape(projected, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)
        scores = MatMul(q, k)
        keeps = Cast<to = 9>(mask)
        spread = Unsqueeze(keeps, middle)
        masked = Where(spread, scores, lowest)
        p = Softmax(masked)
        mixed = MatMul(p, q)
        gathered = Transpose<perm = [0, 2, 1, 3]>(mixed)
        shape = Shape(x)
        joined = Reshape(gathered, shape)
        product = MatMul(joined, w)
        y = Add(product, x)
    }"""
    weights = {
        "table": noise(50, 64),
        "gain": noise(64),
        "bias": noise(64),
        "w": noise(64, 64) / 32,
    }
    others = {"heads": ints(0, 0, 4, 16), "middle": ints(1, 2), "lowest": np.float32(-1e9)}
    proto = parsed(text, **weights, **others)
    model = dn.load(proto, device=device)
    rng = np.random.default_rng(0)

    def kernels_after(batch, length):
        tokens = rng.integers(0, 50, (batch, length))
        mask = np.sign(tokens)
        np.testing.assert_allclose(
            model(tokens, mask), oracle(proto, tokens, mask)[0], 2 * F32_MODEL, 2 * F32_SUM
        )
        return dn.cache_info().builds + dn.cache_info().disk_hits

    first = kernels_after(2, 32)
    sizes = [(1, 1), *rng.integers(1, (9, 200), (24, 2))]
    assert max(kernels_after(*size) for size in sizes) - first <= 10
