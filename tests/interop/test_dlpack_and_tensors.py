import ctypes
import gc
import weakref

import dpnp
import numpy as np
import pytest
import torch
from small_layer import BIAS, W, X, assert_equal, channels_last, convolved

import dnnlpy as dn
from dnnlpy._primitives import arrays
from dnnlpy._runtime import dlpack

pytestmark = pytest.mark.usefixtures("on_device")


def address(array):
    return array.__sycl_usm_array_interface__["data"][0]


def test_numpy_and_torch_share_a_result_and_keep_it_alive():
    y = dn.Convolution(X, W, BIAS, padding=1)(dn.asarray(channels_last(X), usm_type="shared"))
    array, tensor = np.from_dlpack(y, device="cpu"), torch.from_dlpack(y, device="cpu")
    assert array.ctypes.data == tensor.data_ptr() == address(y)
    assert array.strides == y.strides
    del y
    gc.collect()
    dn.asarray(np.zeros_like(X), usm_type="shared")
    for shared in (array, tensor):
        assert_equal(shared, convolved(X))


def test_a_copy_is_made_on_request():
    x = dn.asarray(X)
    np.from_dlpack(x, device="cpu", copy=True)[...] = 0
    assert_equal(x, X)


def test_bfloat16_reaches_torch_in_both_kinds_of_capsule():
    x = dn.asarray(X.astype("bfloat16"))
    for version in (None, (1, 0)):
        tensor = torch.from_dlpack(x.__dlpack__(max_version=version, dl_device=(1, 0)))
        assert tensor.dtype == torch.bfloat16
        assert_equal(tensor.float(), X)


def test_dpnp_shares_it(device):
    x = dn.asarray(X)
    shared = dpnp.from_dlpack(x, device=device)
    assert address(shared) == address(x)
    shared += 1
    assert_equal(x, X + 1)


def test_memory_that_the_host_cannot_read_is_offered_as_usm(monkeypatch):
    monkeypatch.setattr(dn.Device, "_reads_host", False)
    x = dn.asarray(X)
    assert address(dpnp.from_dlpack(x)) == address(x)
    assert_equal(np.from_dlpack(x, device="cpu"), X)
    with pytest.raises(BufferError, match="cannot read device memory"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(BufferError, match=r"cannot go to DLPack device \(2, 0\)"):
        x.__dlpack__(dl_device=(2, 0))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    """It knows no versioned capsules."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class AlsoAnArray(OnlyDLPack):
    """Its `__array__` is PyTorch's, which refuses bfloat16."""

    def __init__(self, tensor):
        super().__init__(tensor)
        self.__array__ = tensor.__array__


def test_anything_with_dlpack_goes_in():
    assert_equal(dn.conv(OnlyDLPack(X), W, BIAS, padding=1), convolved(X))


@pytest.mark.parametrize("kind", [OnlyDLPack, OldDLPack, AlsoAnArray])
@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
    ],
)
def test_a_host_dlpack_object_of_any_type_and_strides_is_shared(kind, dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(getattr(torch, dtype))
    views = [whole, whole.mT, whole[1:, ::2, 1:], whole[1].expand(5, 3, 4), whole[1, 2, 3]]
    for tensor in (*views, whole[:0]):
        array = arrays.view("x", kind(tensor))
        assert array.dtype.name == dtype
        assert array.ctypes.data == tensor.data_ptr() or not tensor.numel()
        assert_equal(array, tensor.double())


def test_bfloat16_goes_in_through_dlpack_as_any_argument():
    x, w, bias = (OnlyDLPack(torch.tensor(a, dtype=torch.bfloat16)) for a in (X, W, BIAS))
    y = dn.conv(x, w, bias, padding=1, post_ops=[dn.post.add(x)], device="reference")
    assert y.dtype.name == "bfloat16"
    assert_equal(y, convolved(X) + X)


def test_a_dlpack_view_keeps_its_memory_and_may_be_read_only_and_reversed():
    source = X.copy()
    source.flags.writeable = False
    alive, array = weakref.ref(source), arrays.view("x", OnlyDLPack(source[:, ::-1]))
    del source
    assert alive() is not None and not array.flags.writeable
    assert_equal(array, X[:, ::-1])
    del array
    assert alive() is None


def test_a_dlpack_object_that_cannot_be_read_is_refused():
    with pytest.raises(TypeError, match="no type for DLPack's code"):
        dn.conv(OnlyDLPack(torch.ones(X.shape).to(torch.float8_e4m3fn)), W)
    on_cuda = OnlyDLPack(X)
    on_cuda.__dlpack__ = lambda max_version: dlpack.export(X, (2, 0), max_version, False)
    with pytest.raises(BufferError, match="x is on a DLPack device of type 2"):
        dn.conv(on_cuda, W)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_go_in_and_come_out_without_a_copy(dtype):
    x = torch.tensor(channels_last(X), dtype=dtype)
    assert arrays.source("x", x[1:]).ctypes.data == x[1:].data_ptr()
    for _ in range(2):
        y = dn.max_pool(x, 3)
        assert (type(y), y.dtype, y.stride(1)) == (torch.Tensor, dtype, 1)
        assert torch.equal(y, torch.nn.functional.max_pool1d(x, 3))
    out = torch.zeros_like(y)
    assert dn.max_pool(x, 3, out=out) is out and torch.equal(out, y)


def test_autograd_is_never_deceived():
    leaf = torch.ones(X.shape, requires_grad=True)
    with pytest.raises(ValueError, match="out requires a gradient"):
        dn.conv(X, W, BIAS, padding=1, out=leaf)
    saved = torch.ones(X.shape)
    loss = (leaf * saved).sum()
    dn.conv(leaf, W, BIAS, padding=1, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(X.shape, device="meta"),
        torch.ones(X.shape).to_sparse(),
        torch.ones(X.shape).to(torch.float8_e4m3fn),
    ],
)
def test_a_tensor_without_plain_numbers_in_memory_is_refused(tensor):
    with pytest.raises(TypeError, match=r"x is a .*tensor"):
        dn.conv(tensor, W)


def flags_of(capsule):
    pointer = dlpack._pointer_of(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(pointer + 24).value


@pytest.mark.parametrize("reads_host", [True, False])
@pytest.mark.parametrize("view", [np.s_[::-1], np.s_[:, ::-1, 7:1:-2]], ids=str)
def test_negative_strides_are_exported_as_a_flagged_copy(view, reads_host, monkeypatch):
    monkeypatch.setattr(dn.Device, "_reads_host", reads_host)
    x = dn.asarray(dpnp.asarray(X)[view])
    assert_equal(torch.from_dlpack(x.__dlpack__(dl_device=(1, 0))), X[view])
    assert_equal(dpnp.from_dlpack(x, device="cpu" if reads_host else None).asnumpy(), X[view])
    assert flags_of(x.__dlpack__(max_version=(1, 0))) == 2
    with pytest.raises(BufferError, match="negative strides"):
        x.__dlpack__(copy=False)


def test_a_reversed_axis_of_one_element_needs_no_copy():
    x = dn.asarray(dpnp.asarray(X[:1], usm_type="shared")[::-1])
    shared = torch.from_dlpack(x.__dlpack__(dl_device=(1, 0), copy=False))
    assert shared.data_ptr() == address(x) and min(shared.stride()) > 0


def test_every_copy_is_flagged_and_nothing_else(monkeypatch):
    def flags(**options):
        return flags_of(x.__dlpack__(max_version=(1, 0), **options))

    x = dn.asarray(X)
    assert (flags(), flags(copy=False), flags(copy=True)) == (0, 0, 2)
    monkeypatch.setattr(dn.Device, "_reads_host", False)
    assert (flags(), flags(copy=True), flags(dl_device=(1, 0))) == (0, 2, 2)
