# cython: language_level=3
"""Builds kernels, binds their arguments and launches them, all without the GIL."""

cimport cython
cimport dpctl
from dpctl._backend cimport DPCTLSyclKernelRef
from dpctl.memory._memory cimport _Memory
from dpctl.program._program cimport SyclKernel
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.mman cimport MADV_HUGEPAGE, madvise


cdef extern from "sycl_calls.hpp" namespace "dn" nogil:
    cdef cppclass Mutex "std::mutex":
        pass

    cdef cppclass Launch:
        void *kernel
        vector[size_t] slots
        vector[ptrdiff_t] offsets
        string scalars
        bint takes_addresses
        size_t global_size "global"[3]
        size_t local_size "local"[3]

    string _compile "dn::compile"(void *, string, string) except +
    void *_load "dn::load"(void *, string, string, string) except +
    string _device_info "dn::device_info"(void *, unsigned) except +
    void _wait "dn::wait"(void *) except +
    void _copy "dn::copy"(void *, size_t, size_t, size_t) except +
    void _submit "dn::submit"(void *, Mutex, vector[Launch], vector[size_t]) except +
    vector[double] _time_each "dn::time_each"(
        void *, Mutex, vector[Launch], vector[size_t]
    ) except +
    void _sleep_until_finished "dn::sleep_until_finished"(void *) except +


def compile(dpctl.SyclQueue queue not None, string source, string options):
    """The device's binary for OpenCL C. A RuntimeError carries the compiler's log."""
    cdef void *handle = queue.get_queue_ref()
    cdef string binary
    with nogil:
        binary = _compile(handle, source, options)
    return binary


def load(dpctl.SyclQueue queue not None, string binary, string options, string name):
    """The named kernel of a binary from `compile`."""
    cdef void *handle = queue.get_queue_ref()
    cdef void *kernel
    with nogil:
        kernel = _load(handle, binary, options, name)
    return SyclKernel._create(<DPCTLSyclKernelRef>kernel, name.decode())


def device_info(dpctl.SyclDevice device not None, unsigned parameter):
    """The bytes that clGetDeviceInfo gives, for a device of the OpenCL backend."""
    return _device_info(device.get_device_ref(), parameter)


def set_queue(_Memory memory not None, dpctl.SyclQueue queue not None):
    """Replaces the memory's queue by an equal one. dpnp copies unless it finds the same object."""
    memory.queue = queue


def prefer_huge_pages(size_t pointer, size_t size):
    """A hint for page-aligned host memory; the system is free to refuse."""
    madvise(<void *>pointer, size, MADV_HUGEPAGE)


include "fence.pxi"
include "queue.pxi"
include "sizes.pxi"
include "launch.pxi"
include "call_keys.pxi"
include "calls.pxi"
include "snapshot.pxi"
