"""A repeated call runs in the extension alone, and still makes every check."""

import gc
import sys
import weakref
from functools import partial

import numpy as np
import onnx.parser
import pytest
import torch

import dnnlpy as dn
from dnnlpy._primitives import dispatch
from dnnlpy._primitives.calls import CallCache

pytestmark = pytest.mark.usefixtures("on_device")

KINDS = {"numpy": np.array, "usm": dn.asarray, "torch": lambda x: torch.from_numpy(x).clone()}
WARM = 4  # calls, after which a shortcut has been found
RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.integers(-8, 9, shape).astype("float32")


B, BATCH, FILTERS = draw(8, 8), draw(2, 8, 8), draw(8, 8, 1, 1)


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    monkeypatch.setattr(dispatch, "_calls", CallCache(64))


def warmed(call):
    for _ in range(WARM):
        call()
    return call


def takes_the_long_way(call):
    """Whether it gets as far as Python's `Program`."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return any(name.endswith("program.py") for name in files)


def layers():
    """Each is a call, its source's shape, and its meaning."""
    image, matrix, batch = (1, 8, 4, 4), (4, 8), (2, 4, 8)
    spec = partial(dn.Spec, dtype="float32")

    def convolved(x):
        return np.einsum("nchw,oc->nohw", x, FILTERS[..., 0, 0])

    def pooled(x):
        return x.reshape(1, 8, 2, 2, 2, 2).max((3, 5))

    return [
        (dn.Convolution(spec(image), FILTERS), image, convolved),
        (dn.Pooling(spec(image), "max", 2), image, pooled),
        (dn.Matmul(spec(matrix), B), matrix, lambda x: x @ B),
        (dn.Brgemm(spec(batch), BATCH), batch, lambda x: (x @ BATCH).sum(0)),
        (partial(dn.max_pool, kernel=[2, 2]), image, pooled),
        (partial(dn.matmul, b=B), matrix, lambda x: x @ B),
    ]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_new_arrays_of_any_kind_take_the_shortcut(kind):
    is_cpu = dn.empty((1,), "float32").sycl_queue.sycl_device.is_cpu
    for layer, shape, meaning in layers():
        example = kind(draw(*shape))
        first = layer(example)
        for has_out in (False, True):
            warmed(partial(layer, example, out=layer(example) if has_out else None))
            x, out = draw(*shape), layer(example) if has_out else None
            call = partial(layer, kind(x), out=out)
            result, again = call(), call()
            assert type(result) is type(first)
            assert (result is out) == (result is again) == has_out
            np.testing.assert_array_equal(np.asarray(result), meaning(x))
            assert not (is_cpu and takes_the_long_way(call))


def test_an_array_that_is_given_twice_is_not_taken_for_both():
    a, b = draw(8, 8), draw(8, 8)
    warmed(partial(dn.matmul, a, a))
    np.testing.assert_array_equal(dn.matmul(a, b), a @ b)
    warmed(lambda: dn.matmul(b=b, a=a))
    np.testing.assert_array_equal(dn.matmul(b=a, a=b), b @ a)


def test_arguments_that_are_read_or_copied_are_so_in_every_call():
    a, picks, numbers = draw(2, 4, 8), np.array([0, 1]), [[1.0] * 8] * 8
    swapped = B.astype(">f4")
    calls = [
        (lambda: dn.brgemm(a, BATCH, a_offsets=picks), lambda: (a[picks] @ BATCH).sum(0)),
        (lambda: dn.matmul(a[0], swapped), lambda: a[0] @ swapped),
        (lambda: dn.matmul(a[0], numbers), lambda: a[0] @ numbers),
    ]
    for call, _ in calls:
        warmed(call)
    picks[0], swapped[0], numbers[0] = 1, 3, [2.0] * 8
    for call, meaning in calls:
        np.testing.assert_array_equal(call(), meaning())
    picks[0] = 2
    with pytest.raises(ValueError, match="a_offsets holds 2"):
        calls[0][0]()


def test_an_out_that_comes_to_overlap_or_to_be_read_only_is_noticed():
    memory = draw(12, 8)
    product = dn.Matmul(memory[:4], B)
    warmed(partial(product, memory[:4], out=memory[8:]))
    expected = memory[:4] @ B
    np.testing.assert_array_equal(product(memory[:4], out=memory[1:5]), expected)
    memory.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        product(draw(4, 8), out=memory[8:])


def test_new_weights_replace_the_shortcut():
    x = draw(4, 8)
    product = dn.Matmul(x, B)
    warmed(partial(product, x))
    product.set_weights(B.T.copy())
    np.testing.assert_array_equal(product(x), x @ B.T)


def test_a_shortcut_keeps_no_array_alive():
    a, b = draw(4, 8), draw(8, 8)
    results = [dn.matmul(a, b) for _ in range(WARM)]
    held = list(map(weakref.ref, [a, b, *results]))
    del a, b, results
    gc.collect()
    assert not any(each() is not None for each in held)


def test_a_short_call_on_usm_follows_the_work_that_is_queued():
    x = draw(4, 8)
    product = dn.Matmul(x, B)
    tall = np.tile(x, (20_000, 1))
    result = dn.asarray(np.zeros_like(x))
    warmed(partial(product, dn.asarray(x), out=result))
    chained = dn.asarray(x)
    product(dn.asarray(tall))
    for _ in range(3):
        chained = product(chained)
    np.testing.assert_array_equal(np.asarray(chained), x @ B @ B @ B)


def test_odd_tensors_of_the_same_geometry_are_still_checked():
    x = torch.from_numpy(draw(4, 8)).clone()
    product = dn.Matmul(x, B)
    expected = warmed(partial(product, x))()
    assert torch.equal(product(x._neg_view()), -expected)
    expected.resize_(64)  # a result is an ordinary tensor
    shrunk = x.clone()
    shrunk.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="does not hold all its elements"):
        product(shrunk)
    for odd in (x.to_sparse(), x.to("meta")):
        with pytest.raises(TypeError, match="dense CPU"):
            product(odd)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="dual"):
        product(torch.autograd.forward_ad.make_dual(x, x))


def test_autograd_hears_of_every_write():
    x, out = torch.ones(4, 8), torch.ones(4, 8)
    call = warmed(partial(dn.Matmul(x, B), x, out=out))
    version = out._version
    call()
    assert out._version == version + 1
    out.requires_grad_()
    with pytest.raises(ValueError, match="requires a gradient"):
        call()


def test_a_changed_tuning_table_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(tmp_path / "table"))
    call = warmed(partial(dn.conv, draw(1, 8, 4, 4), FILTERS))
    (tmp_path / "table").write_text("no entry\n")
    with pytest.raises(ValueError, match="table"):
        call()


def small_onnx_model(has_branch):
    """It gathers from a table. With a branch, it has several steps."""
    result = "If(c) <then_branch = a() => (float[2,8] t) { t = Neg(g) }, "
    result += "else_branch = b() => (float[2,8] e) { e = Identity(g) }>"
    text = f"""<ir_version: 9, opset_import: ["": 19]>
        m (float[4,8] x, int64[2] i, bool c) => (float[2,8] y) {{
            g = Gather(x, i)  y = {result if has_branch else "Neg(g)"}
        }}"""
    return dn.load(onnx.parser.parse_model(text))


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_model_repeats_and_still_checks_its_indices(has_branch):
    model, x, i, yes = small_onnx_model(has_branch), draw(4, 8), np.array([3, 1]), np.array(True)
    warmed(partial(model, draw(4, 8), i - 1, yes))
    np.testing.assert_array_equal(model(x, i, yes), -x[i])
    np.testing.assert_array_equal(model(x, i, ~yes), x[i] if has_branch else -x[i])
    if dn.empty((1,), "float32").sycl_queue.sycl_device.is_cpu:
        assert not takes_the_long_way(partial(model, x, i, yes))
    with pytest.raises(IndexError):
        model(x, i + 1, yes)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_compiled_function_follows_its_numbers_and_its_objects_weights(kind):
    x = draw(4, 8)
    product = dn.Matmul(x, B)
    model = dn.compile(lambda x, factor: (product(x) * factor, x + 1))
    for factor, b in [(2, B), (3, B), (2, B.T), (3, B.T)]:
        if b is not B:
            product.set_weights(b)
        for _ in range(WARM):
            first, second = model(kind(x), factor)
            np.testing.assert_array_equal(np.asarray(first), x @ b * factor)
        assert type(second) is type(kind(x))
