"""USM that comes through DLPack, and `xpu` tensors, imitated on the device under test."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dnnlpy as dn
from benchmarks.gpu_cases import BF16, data
from dnnlpy._runtime import dlpack


class Producer:
    """It has nothing but DLPack, and names its device as a GPU's array does."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array._oneapi_device()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(dl_device=self.__dlpack_device__(), **options)


class XpuTensor(torch.Tensor):
    is_xpu = True

    @classmethod
    def of(cls, array):
        tensor = torch.empty(0).as_subclass(cls)
        tensor.producer = Producer(array)
        return tensor

    def detach(self):
        return SimpleNamespace(resolve_neg=lambda: self.producer)


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16, "u1", "i8"])
def test_usm_is_taken_with_no_copy(dtype, device):
    host = data(2, 3, 5, dtype=dtype, last=True)
    given = dn.asarray(host, device=device)
    taken = dn.asarray(Producer(given))
    assert (taken._pointer, taken.strides, taken.dtype) == (given._pointer, given.strides, dtype)
    np.testing.assert_array_equal(np.asarray(taken), host)


def test_the_memory_lasts_as_long_as_the_array(device):
    taken = dn.asarray(Producer(dn.asarray(data(5), device=device)))
    dn.asarray(np.full(5, 9, "f4"), device=device)  # it would reuse memory that had been dropped
    np.testing.assert_array_equal(np.asarray(taken), data(5))


def test_it_serves_as_source_and_as_out(device):
    x = data(2, 3, 8)
    out = Producer(dn.empty((2, 3, 4), "f4", device=device))
    assert dn.max_pool(Producer(dn.asarray(x, device=device)), 2, out=out) is out
    np.testing.assert_array_equal(np.asarray(out.array), x.reshape(2, 3, 4, 2).max(-1))
    assert dn.asarray(Producer(dn.empty((0, 3), "f4", device=device))).shape == (0, 3)


def test_an_xpu_tensor_runs_on_pytorchs_queue_and_gives_a_tensor(device, monkeypatch):
    x = data(2, 3, 8)
    given = dn.asarray(x, device=device)
    queue = type(given.sycl_queue)(given.sycl_queue.sycl_device, property="in_order")
    stream = SimpleNamespace(sycl_queue=queue.addressof_ref())
    monkeypatch.setattr(torch.xpu, "current_stream", lambda _: stream)
    taken = dn.asarray(XpuTensor.of(given))
    assert (taken._pointer, taken.sycl_queue) == (given._pointer, queue)
    if given.device.arch is dn.Arch.cpu:  # PyTorch's CPU build can take no other result
        pooled = dn.max_pool(XpuTensor.of(given), 2)
        assert torch.equal(pooled, torch.tensor(x.reshape(2, 3, 4, 2).max(-1)))


def test_memory_that_sycl_does_not_know_is_a_clear_error(device):
    number = dn.empty(1, "f4", device=device)._oneapi_device()

    class Stranger:
        def __dlpack_device__(self):
            return number

        def __dlpack__(self):
            return dlpack.export(data(2, 3, 8), number, None, copied=False)

    with pytest.raises(dn.DeviceError, match="not memory of the SYCL context"):
        dn.max_pool(Stranger(), 2)
    number = (dlpack.ONEAPI, 99)
    with pytest.raises(dn.DeviceError, match="on SYCL device 99"):
        dn.max_pool(Stranger(), 2)
