import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, channels_last, convolved, ints

import dnnlpy as dn

pytestmark = pytest.mark.usefixtures("on_device")
A, B = ints(3, 5, 4), ints(3, 4, 6)


@pytest.fixture
def layer(on_device):
    return dn.Convolution(dn.Spec(X.shape, "float32"), W, BIAS, padding=1)


@pytest.mark.parametrize("x", [ints(5, 4, 9), ints(1, 4, 300), channels_last(X), X[::-1], X[:0]])
def test_the_source_may_differ_from_the_example(layer, x):
    for src in (x, dn.asarray(x)) * 2:
        y = layer(src)
        assert type(y) is type(src)
        assert_equal(y, convolved(x))
        spec = layer.result_spec(src)
        assert dn.empty(spec.shape, spec.dtype, layout=spec.layout).strides == y.strides


def test_an_empty_example_serves_for_any_batch():
    assert_equal(dn.Convolution(X[:0], W, BIAS, padding=1)(X), convolved(X))


def test_another_type_or_channel_count_is_refused(layer):
    for op in (layer, dn.Pooling(X, "max", 3)):
        op(X)
        for call in (op, op.result_spec):
            with pytest.raises(TypeError, match="src has type float64; this primitive is for"):
                call(X.astype("float64"))
            with pytest.raises(ValueError, match=r"src has .*3.* channels"):
                call(X[:, :3])


def test_result_spec(layer):
    assert layer.result_spec() == dn.Spec((2, 4, 9), np.float32)
    other = dn.Spec((7, 4, 20), "float32", "channels_last")
    assert layer.result_spec(other) == other


def test_it_describes_itself(layer, device):
    assert layer.path.startswith(dn.empty(1, "uint8", device=device).device.path)
    assert "kernel void" in layer.source
    assert layer.key == dn.tuning.ConvKey.parse(str(layer.key))
    assert "\n" not in repr(layer)
    assert all(fact in repr(layer) for fact in ("Convolution", layer.path, str(layer.key)))
    plain = dn.Pooling(X, "max", 3, device="reference")
    assert (plain.path, plain.source, plain.key) == ("reference", "", None)


@pytest.mark.parametrize("where", [None, "reference"])
def test_weights_are_copied_and_operands_are_not(where):
    w, bias, skip = W.copy(), BIAS.copy(), np.zeros_like(X)
    op = dn.Convolution(X, w, bias, padding=1, post_ops=[dn.post.add(skip)], device=where)
    assert_equal(op(X), convolved(X))
    w[...] = bias[...] = skip[...] = 1
    assert_equal(op(X), convolved(X) + 1)


def test_operands_replace_the_post_ops_arrays_in_order():
    post_ops = [dn.post.mul(X), dn.post.relu(), dn.post.add(X)]
    op = dn.Convolution(X, W, BIAS, padding=1, post_ops=post_ops)
    x, first, second = (ints(3, 4, 5, seed=seed) for seed in range(3))
    for _ in range(2):
        assert_equal(op(x, first, second), np.maximum(convolved(x) * first, 0) + second)
        assert_equal(op(X), np.maximum(convolved(X) * X, 0) + X)
    assert op.result_spec(x).shape == x.shape
    with pytest.raises(TypeError, match="1 operands were given, but the post-ops take 2"):
        op(x, first)


def test_a_residual_in_place_allocates_nothing(monkeypatch):
    x, y = dn.asarray(X), dn.asarray(np.zeros_like(X))
    op = dn.Convolution(x, W, BIAS, padding=1, post_ops=[dn.post.add(y)])
    monkeypatch.setattr(x.device._stream, "allocate", None)
    for _ in range(3):
        assert op(x, y, out=y) is y
    assert_equal(y, 3 * convolved(X))


def test_an_out_given_at_creation_is_the_default_and_sets_the_type():
    out = np.zeros((3, 5, 6), "float64")
    op = dn.Matmul(A, B, out=out)
    assert op(A) is out
    assert_equal(out, A @ B)
    assert op.result_spec(A).dtype == pickle.loads(pickle.dumps(op))(A).dtype == np.float64


def test_set_weights_builds_nothing(layer):
    layer(X), layer(X)
    before = dn.cache_info()
    layer.set_weights(W[::-1])
    assert_equal(layer(X), convolved(X, W[::-1]))
    layer.set_weights(dn.asarray(W.astype("float64")), [1, 2, 3, 4])
    assert_equal(layer(X), convolved(X, W, [1, 2, 3, 4]))
    assert dn.cache_info()._replace(hits=0) == before._replace(hits=0)


def test_refused_weights_leave_the_old_ones(layer):
    with pytest.raises(ValueError, match=r"bias has shape \(3,\); it must keep \(4,\)"):
        layer.set_weights(W + 1, BIAS[:3])
    assert_equal(layer(X), convolved(X))
    quantised = dn.Matmul(A.astype("int8"), B.astype("int8"), device="reference")
    with pytest.raises(TypeError, match="b has type float32; it must be one of int8, uint8"):
        quantised.set_weights(B)


def test_matmul_takes_another_b_for_one_call():
    op = dn.Matmul(A, B)
    for _ in range(2):
        assert_equal(op(A, b=B[::-1]), A @ B[::-1])
        assert_equal(op(A[:, :2]), A[:, :2] @ B)
    with pytest.raises(TypeError, match="this primitive is for float32"):
        op(A.astype("float64"), b=B)


def test_brgemm_takes_lists_offsets_and_another_b():
    op = dn.Brgemm(list(A), list(B))
    assert op.result_spec(list(A)).shape == (5, 6)
    for a in (A, list(A), [dn.asarray(matrix) for matrix in A]) * 2:
        assert_equal(op(a), (A @ B).sum(0))
    assert_equal(op(A, b=list(-B)), -(A @ B).sum(0))
    picking = dn.Brgemm(A, B, a_offsets=[2, 2], b_offsets=[0, 1])
    assert_equal(picking(A), A[2] @ (B[0] + B[1]))
    assert_equal(picking(A, a_offsets=[1, 0]), A[1] @ B[0] + A[0] @ B[1])
    with pytest.raises(ValueError, match="a_offsets holds 2; each must be at least 0 and below 2"):
        picking(A[:2])
    with pytest.raises(ValueError, match="b_offsets holds 1; each must be at least 0 and below 1"):
        picking(A, b=B[:1])
    op.set_weights(list(2 * B))
    assert_equal(op(A), 2 * (A @ B).sum(0))


def one_of_each(device):
    """Primitives with every kind of option, and their sources. format1.pickle holds them."""
    x, post = X.astype("int8"), dn.post
    quant = dn.Quant(0.5, [1, 2, 3, 4], src_zero_point=1)
    ends = [post.add(X), post.clip(-9, 9)]
    return [
        (dn.Convolution(x, W.astype("int8"), BIAS, padding="same", quant=quant, device=device), x),
        (dn.ConvolutionTranspose(X, W, padding=[(0, 2)], post_ops=ends, device=device), X),
        (dn.Pooling(X, "avg", 2, ceil_mode=True, layout="channels_last", device=device), X),
        (dn.Matmul(A, B, dtype="float16", device=device), A),
        (dn.Brgemm(A, B, alpha=2, a_offsets=[2, 2], b_offsets=[0, 1], device=device), A),
    ]


def assert_alike(restored, originals):
    for op, (original, src) in zip(restored, originals, strict=True):
        assert (type(op), op.path) == (type(original), original.path)
        assert op.result_spec() == original.result_spec()
        assert_equal(op(src), original(src))


def test_pickles_of_every_class_and_of_the_first_format():
    originals = one_of_each("reference")
    stored = pickle.dumps([op for op, _ in originals])
    assert b"dnnlpy._" not in stored  # private modules may move
    assert_alike(pickle.loads(stored), originals)
    assert_alike(pickle.loads(Path(__file__).with_name("format1.pickle").read_bytes()), originals)


def test_released_pickles_with_post_ops_and_quantisation_give_their_old_results():
    """The file is from release 0.1.0: an object of each class, with a source and its result."""
    stored = pickle.loads(Path(__file__).with_name("format1_quantised.pickle").read_bytes())
    assert len({type(op) for op, _, _ in stored}) == 5
    for op, src, expected in stored:
        assert_equal(op(src), expected)


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("format1_before_padding_modes", ["zeros"] * 2),
        ("format1_padding_modes", ["zeros"] * 4 + ["reflect"] * 2),
    ],
)
def test_format_1_migrates_to_a_format_that_names_its_padding_mode(name, modes):
    """Earlier releases wrote the files: convolutions and poolings, with a source and its result."""
    stored = pickle.loads(Path(__file__).with_name(f"{name}.pickle").read_bytes())
    for (op, src, expected), mode in zip(stored, modes, strict=True):
        state = op.__getstate__()
        assert (state["version"], state["keywords"]["padding_mode"]) == (2, mode)
        assert_equal(op(src), expected)
        assert_equal(pickle.loads(pickle.dumps(op))(src), expected)


def test_a_pickle_holds_the_present_weights_and_the_options_as_they_were():
    padding = [1]
    op = dn.Convolution(X, W, BIAS, padding=padding, post_ops=[dn.post.add(dn.asarray(X))])
    padding[0] = 5
    op.set_weights(-W)
    for clone in (pickle.loads(pickle.dumps(op)), copy.deepcopy(op)):
        assert clone.path == op.path
        assert_equal(clone(X), convolved(X, -W) + X)


def test_a_pickle_from_a_newer_release_is_refused(layer):
    state = layer.__getstate__() | {"version": 3}
    with pytest.raises(ValueError, match="pickled in format 3 by a newer dnnlpy"):
        dn.Convolution.__new__(dn.Convolution).__setstate__(state)
