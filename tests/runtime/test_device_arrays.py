import pickle
from unittest import mock

import dpctl.memory
import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, channels_last, convolved

import dnnlpy as dn

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=["in place", "staged"])
def route(request, monkeypatch):
    """On the second route the host cannot read the device's memory, nor the device the host's."""
    if request.param == "staged":
        monkeypatch.setattr(dn.Device, "_reads_host", False)


@pytest.mark.parametrize(
    "host", [X, channels_last(X), X.T, X[0, 0, 0], X[:0], X.astype("bfloat16")]
)
def test_asarray_keeps_values_type_and_layout(host, route):
    array = dn.asarray(host)
    assert (array.shape, array.dtype, array.usm_type) == (host.shape, host.dtype, "device")
    assert array.strides == host.strides or not host.size
    assert dn.asarray(array) is array
    np.testing.assert_array_equal(np.asarray(array), host, strict=True)


def test_a_view_with_gaps_becomes_dense_in_the_same_order():
    view = channels_last(X)[::-1, :, ::2]
    assert dn.asarray(view).strides == channels_last(view).strides
    assert_equal(dn.asarray(view), view)


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_a_result_has_its_sources_type_of_usm(usm_type):
    op = dn.Convolution(X, W, BIAS, padding=1)
    op(dn.asarray(X))
    y = op(dn.asarray(dn.asarray(X), usm_type=usm_type))
    assert y.usm_type == usm_type
    assert_equal(y, convolved(X))


def test_empty():
    array = dn.empty((2, 3, 4), "float16", layout="channels_last", usm_type="shared")
    assert (array.strides, array.dtype, array.nbytes) == ((24, 2, 6), np.float16, 48)


def test_reading_gives_a_copy_unless_a_view_is_asked_for():
    array = dn.asarray(X, usm_type="shared")
    np.asarray(array)[...] = 1
    assert_equal(array, X)
    np.asarray(array, copy=False)[...] = 1
    assert_equal(array, np.ones_like(X))
    with pytest.raises(TypeError, match=r"cannot be pickled; use numpy\.asarray"):
        pickle.dumps(array)


def test_calls_are_queued_and_synchronize_waits_for_them():
    x = dn.asarray(np.ones((2, 4, 500_000), "float32"))
    total = dn.asarray(np.zeros(x.shape, "float32"), usm_type="shared")
    seen = np.asarray(total, copy=False)
    op = dn.Convolution(x, np.ones_like(W), 0 * BIAS, padding=1, post_ops=[dn.post.add(total)])
    for _ in range(40):
        op(x, out=total)
    assert seen[-1, -1, -2] < 40 * 12
    dn.synchronize()
    assert (seen[..., 1:-1] == 40 * 12).all()


def test_host_and_device_arrays_mix(route):
    op, expected = dn.Convolution(X, W, BIAS, padding=1), convolved(X)
    for src in (X, dn.asarray(X)) * 2:
        assert type(op(src)) is type(src)
        assert_equal(op(src), expected)
        for out in (np.zeros((2, 4, 18), "float32")[..., ::2], dn.empty(X.shape, "float32")):
            assert op(src, out=out) is out
            assert_equal(out, expected)


def test_staging_brings_the_old_out_along(route):
    out = X.copy()
    op = dn.Convolution(X, W, BIAS, padding=1, post_ops=[dn.post.add(out)])
    assert_equal(op(X, out=out), convolved(X) + X)


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_a_large_array_starts_at_a_huge_page_without_asking_the_runtime_for_that(
    usm_type, monkeypatch
):
    """Unified Runtime allows no alignment above the largest data type, which has 128 bytes."""
    name, size = f"MemoryUSM{usm_type.title()}", 2**21 + 777
    allocate = mock.Mock(wraps=getattr(dpctl.memory, name))
    monkeypatch.setattr(dpctl.memory, name, allocate)
    for _ in range(2):  # the second array reuses the block of the first
        array = dn.empty(size, "uint8", device="cpu", usm_type=usm_type)
        block = array._memory.owner
        assert array._pointer % 2**21 == 0
        assert block._pointer <= array._pointer <= block._pointer + block.nbytes - size
        del array
    assert [call.kwargs["alignment"] <= 128 for call in allocate.call_args_list] == [True]
