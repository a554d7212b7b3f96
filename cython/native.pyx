# cython: language_level=3
"""Builds kernels, binds their arguments and launches them, all without the GIL."""

cimport dpctl
from dpctl._backend cimport DPCTLSyclEventRef, DPCTLSyclKernelRef
from dpctl.program._program cimport SyclKernel
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.mman cimport MADV_HUGEPAGE, madvise


cdef extern from "sycl_calls.hpp" namespace "dn" nogil:
    cdef cppclass Launch:
        void *kernel
        vector[size_t] slots
        string scalars
        bint takes_addresses
        size_t global_size "global"[3]
        size_t local_size "local"[3]

    string _compile "dn::compile"(void *, string, string) except +
    void *_load "dn::load"(void *, string, string, string) except +
    string _device_info "dn::device_info"(void *, unsigned) except +
    void _wait "dn::wait"(void *) except +
    void _copy "dn::copy"(void *, size_t, size_t, size_t) except +
    void _submit "dn::submit"(void *, vector[Launch], vector[size_t]) except +
    void *_submit_after "dn::submit_after"(
        void *, vector[Launch], vector[size_t], vector[void *]
    ) except +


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


def wait(dpctl.SyclQueue queue not None):
    cdef void *handle = queue.get_queue_ref()
    with nogil:
        _wait(handle)


def copy(dpctl.SyclQueue queue not None, size_t to, size_t source, size_t size):
    """Copies between any two of host memory and USM, and waits."""
    cdef void *handle = queue.get_queue_ref()
    with nogil:
        _copy(handle, to, source, size)


def prefer_huge_pages(size_t pointer, size_t size):
    """A hint for page-aligned host memory; the system is free to refuse."""
    madvise(<void *>pointer, size, MADV_HUGEPAGE)


cdef class Sequence:
    """Kernels with their scalars and ranges bound. A run supplies only the pointers."""

    cdef vector[Launch] launches
    cdef list kernels  # keeps alive what `launches` points to
    cdef size_t slots

    def __cinit__(self, launches):
        """Each launch is (kernel, slots of its pointers, scalars, takes addresses, ranges)."""
        cdef Launch launch
        cdef SyclKernel kernel
        self.kernels = []
        for kernel, slots, scalars, takes_addresses, global_size, local_size in launches:
            self.kernels.append(kernel)
            self.slots = max(self.slots, max(slots) + 1)
            launch.kernel = kernel.get_kernel_ref()
            launch.slots = slots
            launch.scalars = scalars
            launch.takes_addresses = takes_addresses
            launch.global_size = global_size
            launch.local_size = local_size
            self.launches.push_back(launch)

    cdef require_slots(self, size_t count):
        if count < self.slots:
            raise ValueError(f"{count} pointers were given for {self.slots} slots")

    def submit(self, dpctl.SyclQueue queue not None, vector[size_t] pointers):
        """Queues the launches on an in-order queue."""
        self.require_slots(pointers.size())
        cdef void *handle = queue.get_queue_ref()
        with nogil:
            _submit(handle, self.launches, pointers)

    def submit_after(self, dpctl.SyclQueue queue not None, vector[size_t] pointers, list after):
        """Queues the launches on any queue, after these events, and returns the last event."""
        self.require_slots(pointers.size())
        cdef void *handle = queue.get_queue_ref()
        cdef void *last
        cdef vector[void *] events
        cdef dpctl.SyclEvent event
        for event in after:
            events.push_back(event.get_event_ref())
        with nogil:
            last = _submit_after(handle, self.launches, pointers, events)
        return dpctl.SyclEvent._create(<DPCTLSyclEventRef>last)
