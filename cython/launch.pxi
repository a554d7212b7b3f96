# The launches of a Program, which are submitted together.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

cdef object ndarray, Array
from numpy import ndarray
from dnnlpy._runtime.array import Array

cdef extern from "dispatcher.hpp" namespace "dn" nogil:
    ctypedef void *WorkFunction

    const double SHORT_RUN_SECONDS
    double seconds_now()
    vector[WorkFunction] work_functions(void *, vector[Launch]) except +

    cdef cppclass Dispatch:
        Dispatch(vector[Launch], vector[WorkFunction], vector[size_t], size_t, bint) except +
        void submit(void *, Mutex, void *) except +
        void run_here() except +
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
@cython.no_gc_clear
cdef class LaunchList:
    """Kernels with their scalars and ranges bound. A run supplies only arrays, or their addresses.

    Each launch is (kernel, slots, offsets, scalars, takes addresses, global size, local size).
    The slots count a run's arrays, then the memory of the `arena`, and then the `constants`,
    of which the first is the counter. With the kernel `dispatcher`, they all run in its one launch.
    If the caller waits, and they are short or have one worker each, they run on its own thread.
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
    cdef double seconds_queued, seconds_here  # the quickest runs so far. 0 is for none here
    cdef list held  # the kernels and constants that are known above only by their addresses
    cdef LaunchList origin  # of which this is a bound copy
    cdef vector[Launch] spare  # from a copy that is gone, and far quicker to patch than to copy

    def __cinit__(self):
        self.seconds_queued = SHORT_RUN_SECONDS

    def __dealloc__(self):
        if self.origin is not None:
            self.origin.spare.swap(self.launches)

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
        copy.launches.swap(self.spare)
        if copy.launches.empty():
            copy.launches = self.launches
        copy.origin = self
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
        arena = self.arena and self.arena.for_queue()
        self.add_own_memory(pointers, arena)
        with nogil:
            seconds = _time_each(handle, queue.lock, self.launches, pointers)
        return seconds

    cdef DispatchedRun submit(self, vector[size_t] &pointers, bint wait, bint is_timed=False):
        """Tries a run that was short on the calling thread, and keeps to the quicker way."""
        if not (wait and self.dispatcher):
            return self.queue_up(pointers, wait, is_timed)
        if self.has_one_worker():
            return self.run_here(pointers, is_timed)
        cdef bint is_here = self.seconds_here <= self.seconds_queued < SHORT_RUN_SECONDS
        cdef double start = seconds_now()
        run = self.run_here(pointers, is_timed) if is_here else self.queue_up(pointers, True, is_timed)
        cdef double seconds = seconds_now() - start
        if not is_here:
            self.seconds_queued = min(seconds, self.seconds_queued)
        elif not self.seconds_here or seconds < self.seconds_here:
            self.seconds_here = seconds
        return run

    cdef DispatchedRun queue_up(self, vector[size_t] &pointers, bint wait, bint is_timed):
        cdef DispatchedRun run = None
        cdef Block block
        cdef Queue queue = self.queue
        cdef void *handle = queue.queue.get_queue_ref()
        arena = self.arena and self.arena.for_queue()  # held until the launches are queued
        self.add_own_memory(pointers, arena)
        queue.bound_backlog()
        cdef bint is_dispatched = self.dispatcher and (is_timed or self.launches.size() > 1)
        if is_dispatched:
            run = self.dispatched(pointers, is_timed)
        try:
            with nogil:
                if is_dispatched:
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

    cdef DispatchedRun run_here(self, vector[size_t] &pointers, bint is_timed):
        arena = self.arena and self.arena.borrow()
        self.add_own_memory(pointers, arena)
        cdef DispatchedRun run = self.dispatched(pointers, is_timed)
        if self.queue.submitted > self.queue.finished:  # that work may fill or use these arrays
            self.queue.wait()
        with nogil:
            run.dispatch.run_here()
        if arena is not None:
            self.arena.give_back(arena)
        return run

    cdef bint has_one_worker(self) noexcept:
        cdef size_t i
        for i in range(self.launches.size()):
            if self.launches[i].global_size[0] > 1:
                return False
        return True

    cdef DispatchedRun dispatched(self, vector[size_t] &pointers, bint is_timed):
        cdef DispatchedRun run = DispatchedRun.__new__(DispatchedRun)
        run.held = self.held
        run.dispatch = new Dispatch(
            self.launches, self.functions, pointers, self.arguments + 1, is_timed
        )
        return run

    cdef add_own_memory(self, vector[size_t] &pointers, arena):
        if pointers.size() != self.arguments:
            raise ValueError(f"{pointers.size()} arrays were given for {self.arguments} arguments")
        pointers.push_back(0 if arena is None else pointer_of(arena))
        pointers.insert(pointers.end(), self.constants.begin(), self.constants.end())
