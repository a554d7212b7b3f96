# The launches of a Program, which are submitted together.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

cdef object ndarray, Array
from numpy import ndarray
from dnnlpy._runtime.array import Array

cdef extern from "dispatcher.hpp" namespace "dn" nogil:
    ctypedef void *WorkFunction

    vector[WorkFunction] work_functions(void *, vector[Launch]) except +

    cdef cppclass Dispatch:
        Dispatch(vector[Launch], vector[WorkFunction], vector[size_t], size_t, bint) except +
        void submit(void *, Mutex, void *) except +
        vector[double] seconds() except +


cdef size_t pointer_of(array) except? 0:
    cdef Py_buffer view
    if type(array) is Array:
        return array._pointer
    if type(array) is int:
        return array
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef size_t pointer = <size_t>view.buf
    PyBuffer_Release(&view)
    return pointer


cdef vector[size_t] pointers_of(arrays) except *:
    return [pointer_of(array) for array in arrays]


@cython.final
@cython.no_gc
cdef class DispatchedRun:
    """All that a dispatched launch reads, but for the arrays."""

    cdef Dispatch *dispatch
    cdef list held

    def __dealloc__(self):
        del self.dispatch


@cython.final
cdef class LaunchList:
    """Kernels with their scalars and ranges bound. A run supplies only arrays, or their addresses.

    Each launch is (kernel, slots, offsets, scalars, takes addresses, global size, local size).
    The slots count a run's arrays, then the array that `arena` returns, and then the `constants`,
    of which the first is the counter. With the kernel `dispatcher`, they all run in its one launch.
    Each patch is (launch, kind, place, slot), as in size_tape.hpp.
    """

    cdef Queue queue
    cdef vector[Launch] launches
    cdef vector[size_t] constants
    cdef size_t arguments
    cdef object arena
    cdef bint one_core
    cdef void *dispatcher
    cdef vector[WorkFunction] functions
    cdef vector[Patch] patches
    cdef list held  # the kernels and constants that are known above only by their addresses

    def __init__(
        self, Queue queue not None, launches, size_t arguments, list constants, arena,
        bint one_core, SyclKernel dispatcher, patches=(),
    ):
        cdef void *handle = queue.queue.get_queue_ref()
        cdef Launch launch
        cdef SyclKernel kernel
        self.queue = queue
        self.arguments = arguments
        self.constants = pointers_of(constants)
        self.arena = arena
        self.one_core = one_core
        self.held = list(constants)
        for kernel, slots, offsets, scalars, takes_addresses, global_size, local_size in launches:
            self.held.append(kernel)
            launch.kernel = kernel.get_kernel_ref()
            launch.slots = slots
            launch.offsets = offsets
            launch.scalars = scalars
            launch.takes_addresses = takes_addresses
            launch.global_size = global_size
            launch.local_size = local_size
            self.launches.push_back(launch)
        for number, kind, place, slot in patches:
            self.patches.push_back(Patch(number, ord(kind), place, slot))
        if dispatcher is not None:
            self.held.append(dispatcher)
            self.dispatcher = dispatcher.get_kernel_ref()
            with nogil:
                self.functions = work_functions(handle, self.launches)

    def bound(self, SizeValues values not None, arena, dict constants not None):
        """A copy for one call's sizes, with its own arena, and with the constants of these numbers."""
        cdef LaunchList copy = LaunchList.__new__(LaunchList)
        copy.queue = self.queue
        copy.launches = self.launches
        copy.constants = self.constants
        copy.arguments = self.arguments
        copy.arena = arena
        copy.one_core = self.one_core
        copy.dispatcher = self.dispatcher
        copy.functions = self.functions
        copy.held = [self.held, *constants.values()]
        apply_patches(copy.launches, self.patches, values.slots)
        for number, array in constants.items():
            copy.constants[number] = pointer_of(array)
        return copy

    def run(self, arrays, bint wait):
        cdef vector[size_t] pointers = pointers_of(arrays)
        self.submit(pointers, wait)

    def time_each(self, arrays):
        """Runs once, and gives the seconds of each launch."""
        cdef Queue queue = self.queue
        cdef void *handle = queue.queue.get_queue_ref()
        cdef vector[size_t] pointers = pointers_of(arrays)
        cdef vector[double] seconds
        if self.dispatcher:
            queue.wait()
            return self.submit(pointers, wait=True, is_timed=True).dispatch.seconds()
        arena = self.add_own_memory(pointers)
        with nogil:
            seconds = _time_each(handle, queue.lock, self.launches, pointers)
        return seconds

    cdef DispatchedRun submit(self, vector[size_t] &pointers, bint wait, bint is_timed=False):
        cdef DispatchedRun run = None
        cdef Block block
        cdef Queue queue = self.queue
        cdef void *handle = queue.queue.get_queue_ref()
        arena = self.add_own_memory(pointers)
        queue.bound_backlog()
        if self.dispatcher:
            run = DispatchedRun.__new__(DispatchedRun)
            run.held = self.held
            run.dispatch = new Dispatch(
                self.launches, self.functions, pointers, self.arguments + 1, is_timed
            )
        try:
            with nogil:
                if self.dispatcher:
                    run.dispatch.submit(handle, queue.lock, self.dispatcher)
                else:
                    _submit(handle, queue.lock, self.launches, pointers)
        finally:  # some kernels may be queued, on memory that the caller is about to free
            queue.submitted += 1
            queue.sleeps = self.one_core
            if run is not None:
                block = Block.__new__(Block)
                block.owner = run
                queue.let_go(block)
            if wait:
                queue.wait()
        return run

    cdef add_own_memory(self, vector[size_t] &pointers):
        """Returns the arena, which the caller must hold until the launches are queued."""
        if pointers.size() != self.arguments:
            raise ValueError(f"{pointers.size()} arrays were given for {self.arguments} arguments")
        arena = None if self.arena is None else self.arena()
        pointers.push_back(0 if arena is None else pointer_of(arena))
        pointers.insert(pointers.end(), self.constants.begin(), self.constants.end())
        return arena
