"""Changing, huge and degenerate sizes."""

import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved, ints
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy._primitives import arrays
from dnnlpy._runtime import arena, machine

pytestmark = pytest.mark.usefixtures("on_device")


def test_fifty_sizes_need_few_kernels(python, tmp_path):
    script = f"""
        import numpy as np, dnnlpy as dn
        w = np.ones((32, 32, 3, 3), "float32")
        for i in range(50):
            y = dn.conv(np.ones((1 + i % 7, 32, 3 + i, 60 - i), "float32"), w, padding=1)
            assert np.allclose(y[:, :, 1:-1, 1:-1], 288, rtol={F32_MODEL})
        print(dn.cache_info().builds)
    """
    assert 1 <= int(python(script, DNNLPY_CACHE_DIR=str(tmp_path)).stdout) <= 6


def test_a_kernel_of_ten_thousand_taps_is_the_same_code_as_one_of_eleven():
    x = ints(1, 1, 10_100)
    short, long = (dn.Convolution(x, ints(1, 1, taps)) for taps in (11, 10_001))
    assert len(long.source) < 1.5 * len(short.source)
    assert_equal(long(x)[0, 0], np.correlate(x[0, 0], ints(1, 1, 10_001)[0, 0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: dn.conv(X, W, padding=2**40),
        lambda: dn.conv(dn.asarray(X), W, padding=2**40),
        lambda: dn.conv(X, W, padding=2**40, device="reference"),
        lambda: dn.conv_transpose(X, W, stride=10**30),
        lambda: dn.matmul(*[np.broadcast_to(np.float32(1), (2**24, 2**24))] * 2),
        lambda: dn.empty((2**40, 2**40), "uint8"),
    ],
)
def test_a_result_too_large_for_memory_is_refused(call):
    with pytest.raises(MemoryError, match=r"needs \d+ bytes"):
        call()


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.limit_in_bytes").write_text("1000\n")
    monkeypatch.setattr(machine, "_cgroup_folders", lambda _: [tmp_path])
    monkeypatch.setattr(arrays, "memory_bytes", machine.memory_bytes.__wrapped__)
    with pytest.raises(MemoryError, match="needs 1004 bytes, and there are 1000"):
        dn.empty(251, "float32")


def test_huge_steps_with_a_small_result_cost_little():
    far, only_bias = 2**40, np.broadcast_to(BIAS[:, None], (2, 4, 1))
    first = convolved(X)[..., 1:2]
    assert_equal(dn.conv(X, W, BIAS, stride=10**30), first)
    y = dn.conv(X, W, BIAS, stride=far, padding=far)
    assert_equal(y, np.concatenate([only_bias, first, only_bias], 2))
    y = dn.conv(X, W, BIAS, dilation=2**31, padding="same")
    assert_equal(y, convolved(X, W * [0, 1, 0]))
    y = dn.conv_transpose(X[..., :1], W, stride=10**30)
    assert_equal(y, np.einsum("nc,cok->nok", X[..., 0], W))
    assert_equal(dn.max_pool(X, 2**28, padding=2**27), X.max(2, keepdims=True))


def test_gradients_of_a_kernel_as_large_as_its_source_cost_what_it_does():
    """Were each result to go through every tap, these would take hours."""
    x, w, grad = ints(1, 2, 700, 700), ints(3, 2, 700, 700), ints(1, 3, 1, 1)
    assert_equal(
        dn.conv_backward_data(grad, w, x.shape, device="cpu")[0], np.tensordot(grad.ravel(), w, 1)
    )
    assert_equal(
        dn.conv_backward_weights(x, grad, w.shape, device="cpu")[0], grad.reshape(3, 1, 1, 1) * x
    )


def test_memory_grows_no_faster_than_the_work():
    def workspace(*shape):
        op = dn.Convolution(dn.Spec(shape, "float32"), W, BIAS, padding=1)
        made = op._example_call.plan
        return sum(made.scratch.values()) + sum(made.packed.values())

    usual = workspace(2, 4, 5000)
    assert workspace(20, 4, 5000) <= 10 * usual >= workspace(2, 4, 50_000)


def test_scratch_too_large_to_keep_is_made_for_each_run(monkeypatch):
    monkeypatch.setattr(arena, "MAX_SMALL_ARENA", 0)
    x = ints(3, 4, 123)
    for _ in range(2):
        assert_equal(dn.conv(x, W, BIAS, padding=1), convolved(x))


@pytest.mark.slow
def test_tensors_past_two_to_the_31_elements():
    rows, width = 2**11 + 3, 2**20
    x = np.zeros((1, 1, rows, width), "int8")
    x[0, 0, :, -1] = marks = np.arange(rows) % 50 + 1
    y, indices = dn.max_pool(x, (1, width), return_indices=True)
    assert_equal(y.ravel(), marks)
    assert_equal(indices.ravel(), np.arange(1, rows + 1) * width - 1)
    assert_equal(dn.matmul(x[0, 0], np.ones(width, "int8")), marks)
    doubled = dn.conv(x, np.full((1, 1, 1, 1), 2, "int8"), dtype="int8")
    assert_equal(doubled[0, 0, :, -1], 2 * marks)
    assert np.count_nonzero(doubled) == rows
