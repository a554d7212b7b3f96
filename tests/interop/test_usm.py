"""dpnp's arrays, dpctl's memory, and whatever else has the USM array interface."""

import gc
import weakref

import dpctl
import dpctl.memory
import dpnp
import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved, ints

import dnnlpy as dn


@pytest.fixture(scope="module")
def queue(device):
    return dpctl.get_device_cached_queue(device)


@pytest.fixture(scope="module")
def layer(device):
    return dn.Convolution(X, W, BIAS, padding=1, device=device)


def address(array):
    """Of the first element."""
    interface = array.__sycl_usm_array_interface__
    size = np.dtype(interface["typestr"]).itemsize
    return interface["data"][0] + interface.get("offset", 0) * size


class Described:
    """Another library's array on dpctl's memory."""

    def __init__(self, values, queue, **changes):
        self.memory = dpctl.memory.MemoryUSMDevice(values.nbytes, queue=queue)
        self.memory.copy_from_host(values.reshape(-1).view("uint8"))
        start = self.memory.__sycl_usm_array_interface__["data"][0]
        self.__sycl_usm_array_interface__ = {
            "version": 1,
            "data": (start, False),
            "shape": values.shape,
            "typestr": values.dtype.str,
            "syclobj": queue,
        } | changes


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
def test_dpnp_in_gives_dpnp_out_on_the_same_queue(usm_type, device):
    own = dpctl.SyclQueue(device)
    x, w, bias = (dpnp.asarray(a, usm_type=usm_type, sycl_queue=own) for a in (X, W, BIAS))
    y = dn.conv(x, w, bias, padding=1)
    assert (type(y), y.usm_type, y.sycl_queue) == (dpnp.ndarray, usm_type, own)
    y += x
    assert_equal(y.asnumpy(), convolved(X) + X)
    assert type(dn.conv(x.get_array(), w, bias, padding=1)) is dpnp.tensor.usm_ndarray


@pytest.mark.parametrize("view", [np.s_[1:], np.s_[::-1, :, 7:1:-2], np.s_[:0]], ids=str)
def test_views_go_in_and_come_out_without_a_copy(view, queue, layer):
    x = dpnp.asarray(X, sycl_queue=queue)[view]
    ours = dn.asarray(x)
    back = dpnp.asarray(ours)
    assert ours.device.queue == back.sycl_queue == queue and back.flags.writable
    assert not x.size or address(x) == address(ours) == address(back)
    for array in (ours, back.asnumpy()):
        assert_equal(array, X[view])
    assert_equal(layer(x).asnumpy(), convolved(X[view]))


def test_our_own_arrays_join_dpnps(queue, device, layer):
    y = layer(dn.asarray(X, device=device))
    shared = dpnp.asarray(y)
    shared += dpnp.asarray(X, sycl_queue=queue)
    assert_equal(y, convolved(X) + X)


@pytest.mark.parametrize("where", [None, "reference"])
def test_out_may_be_a_view(where, queue):
    whole = dpnp.full((2, 4, 18), 77, dtype="float32", sycl_queue=queue)
    out = whole[..., ::-2]
    assert dn.conv(X, W, BIAS, padding=1, out=out, device=where) is out
    assert_equal(out.asnumpy(), convolved(X))
    assert (whole.asnumpy()[..., ::2] == 77).all()
    out.flags.writable = False
    with pytest.raises(ValueError, match="out is read-only"):
        dn.conv(X, W, BIAS, padding=1, out=out)


@pytest.mark.parametrize("through", [lambda array: array, dn.asarray], ids=["dpnp", "Array"])
def test_a_chain_through_dpnp_needs_no_wait(through, queue, layer):
    shape = (1, 4, 4000)
    x, y, total = (dpnp.zeros(shape, dtype="float32", sycl_queue=queue) for _ in range(3))
    src, out = through(x), through(y)
    for _ in range(1000):
        x += 1
        layer(src, out=out)
        total += y
        total -= x * float(W[0].sum())
    assert (total.asnumpy()[0, 0, 1:-1] == 1000 * BIAS[0]).all()


@pytest.mark.parametrize("properties", [(), "in_order"], ids=str)
def test_waiting_on_the_datas_queue_waits_for_us(properties, device, layer):
    own, host = dpctl.SyclQueue(device, property=properties), ints(1, 4, 300_000)
    x = dn.asarray(host, device=own)
    out = dn.asarray(np.zeros_like(host), device=own, usm_type="shared")
    seen = np.asarray(out, copy=False)
    for _ in range(10):
        layer(x, out=x)
    layer(dn.asarray(host, device=own), out=out)
    own.wait()
    assert_equal(seen.copy(), convolved(host))


def test_borrowed_memory_lives_until_its_kernel_ends(queue, layer):
    x = Described(X, queue)
    alive, y = weakref.ref(x), layer(x)
    del x
    gc.collect()
    assert alive() is not None
    assert isinstance(y, dn.Array)
    assert_equal(y, convolved(X))
    assert alive() is None


def test_lent_memory_outlives_our_array(device, layer):
    shared = dpnp.asarray(layer(dn.asarray(X, device=device)))
    gc.collect()
    for _ in range(4):
        dn.asarray(np.zeros_like(X), device=device)
    assert_equal(shared.asnumpy(), convolved(X))


@pytest.mark.parametrize("kind", ["Device", "Shared", "Host"])
def test_dpctl_memory_is_an_array_of_bytes(kind, queue):
    memory = getattr(dpctl.memory, f"MemoryUSM{kind}")(6, queue=queue)
    memory.copy_from_host(bytes(range(6)))
    array = dn.asarray(memory)
    assert (array.dtype, array.usm_type) == (np.uint8, kind.lower())
    assert address(array) == address(memory) == address(dpctl.memory.as_usm_memory(array))
    assert_equal(array, range(6))
    dn.matmul(np.ones((6, 1), "float32"), [9], out=memory, device="reference")
    assert memory.tobytes() == bytes([9] * 6)


def test_the_interface_may_name_its_queue_in_any_way(queue, device):
    for syclobj in (queue.sycl_context, device):
        assert_equal(dn.asarray(Described(X, queue, syclobj=syclobj)), X)
    backwards = Described(X, queue, shape=(3,), strides=(-2,), offset=5)
    assert_equal(dn.asarray(backwards), X.ravel()[5::-2])


@pytest.mark.parametrize(
    "changes", [{"data": (X.ctypes.data, False)}, {"strides": (1,)}, {"typestr": "O"}]
)
def test_a_false_interface_is_refused(changes, queue):
    with pytest.raises(ValueError, match="__sycl_usm_array_interface__"):
        dn.asarray(Described(X, queue, **changes))


def test_contexts_do_not_mix(queue, layer):
    other = dpctl.SyclQueue(dpctl.SyclContext([queue.sycl_device]), queue.sycl_device)
    x, w = dn.asarray(X, device=other), dn.asarray(W, device=queue)
    for call in (lambda: dn.conv(x, w, BIAS, padding=1), lambda: layer(x)):
        with pytest.raises(ValueError, match="another SYCL device or context"):
            call()
    assert_equal(dn.conv(x, dn.asarray(w, device=other), BIAS, padding=1), convolved(X))


def test_dpnp_cannot_be_given_bfloat16(queue):
    with pytest.raises(TypeError, match="bfloat16, which dpnp lacks"):
        dn.max_pool(dpnp.asarray(X, sycl_queue=queue), 3, dtype="bfloat16", device="reference")
