# The launches of a Program, which are submitted together.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

cdef object ndarray, Array, core_limit
from numpy import ndarray
from dnnlpy._runtime.array import Array
from dnnlpy._runtime.threads import core_limit

cdef extern from "calling_thread.hpp" namespace "dn" nogil:
    ctypedef void *WorkFunction

    vector[WorkFunction] work_functions(void *, vector[Launch]) except +

    cdef cppclass Call:
        vector[Launch] *launches
        vector[WorkFunction] *functions
        vector[size_t] *arguments
        vector[size_t] *constants
        size_t arena

    cdef cppclass LatestSeconds:
        double get()

    cdef cppclass QueuedRun:
        QueuedRun(Call, LatestSeconds) except +
        void submit(void *, Mutex, void *) except +

    cdef cppclass HelperSource:
        void *queue
        void *dispatcher
        size_t threads

    cdef cppclass Arenas:
        vector[size_t] add(size_t, size_t, size_t) except +

    bint run_now(
        Call, Arenas *, size_t, size_t, HelperSource, LatestSeconds, vector[double] *
    ) except +

# Queueing a call and waiting for it takes 10 to 20 us more than running it at once.
cdef double MAX_SECONDS_UNQUEUED = 2e-3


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


cdef WorkFunction work_function_of(kernel, Launch &launch, void *queue) except NULL:
    """A kernel that the runtime has loaded must be launched to tell."""
    if not isinstance(kernel, SyclKernel):
        return <WorkFunction><size_t>kernel.address
    cdef vector[Launch] query = vector[Launch](1, launch)
    with nogil:
        return work_functions(queue, query)[0]


@cython.final
@cython.no_gc
cdef class DispatchedRun:
    """All that a queued launch of the dispatcher reads, but for the arrays."""

    cdef QueuedRun *run
    cdef list held

    def __dealloc__(self):
        del self.run


@cython.final
cdef class ArenaPool:
    """Owns the arrays that are the arenas of runs on callers' threads."""

    cdef Arenas arenas
    cdef dict arrays  # by their addresses

    def __cinit__(self):
        self.arrays = {}

    def __iter__(self):
        return iter(list(self.arrays.values()))

    cdef add(self, array, size_t most):
        cdef size_t address = pointer_of(array)
        self.arrays[address] = array
        for address in self.arenas.add(address, array.size, most):
            del self.arrays[address]


@cython.final
@cython.no_gc_clear
cdef class LaunchList:
    """Kernels with their scalars and ranges bound. A run supplies only arrays, or their addresses.

    Each launch is (kernel, slots, offsets, scalars, takes addresses, global size, local size).
    The slots count a run's arrays, then the memory of the `arena`, and then the `constants`,
    of which the first is the counter. With the kernel `dispatcher`, a run starts on the caller's
    own thread, or else is queued as one launch of that kernel. Then each of the other kernels
    may be a mere `WorkFunction`.
    Each patch is (launch, kind, place, slot), as in size_tape.hpp.
    """

    cdef Queue queue
    cdef vector[Launch] launches
    cdef vector[size_t] constants
    cdef size_t arguments
    cdef object arena
    cdef size_t arena_size
    cdef ArenaPool pool  # None if each run has an arena of its own
    cdef bint one_core
    cdef void *dispatcher
    cdef vector[WorkFunction] functions
    cdef vector[Patch] patches
    cdef LatestSeconds latest
    cdef list held  # the kernels and constants that are known above only by their addresses
    cdef LaunchList origin  # of which this is a bound copy
    cdef vector[Launch] spare  # from a copy that is gone, and far quicker to patch than to copy

    def __dealloc__(self):
        if self.origin is not None:
            self.origin.spare.swap(self.launches)

    def __init__(
        self, Queue queue not None, launches, size_t arguments, list constants, arena,
        bint one_core, SyclKernel dispatcher, patches=(),
    ):
        cdef void *handle = queue.queue.get_queue_ref()
        cdef Launch launch
        self.queue = queue
        self.arguments = arguments
        self.constants = pointers_of(constants)
        self.set_arena(arena)
        self.one_core = one_core
        self.held = list(constants)
        for kernel, slots, offsets, scalars, takes_addresses, global_size, local_size in launches:
            self.held.append(kernel)
            if dispatcher is None or isinstance(kernel, SyclKernel):
                launch.kernel = (<SyclKernel?>kernel).get_kernel_ref()
            launch.slots = slots
            launch.offsets = offsets
            launch.scalars = scalars
            launch.takes_addresses = takes_addresses
            launch.global_size = global_size
            launch.local_size = local_size
            self.launches.push_back(launch)
            if dispatcher is not None:
                self.functions.push_back(work_function_of(kernel, launch, handle))
        for number, kind, place, slot in patches:
            self.patches.push_back(Patch(number, ord(kind), place, slot))
        if dispatcher is not None:
            self.held.append(dispatcher)
            self.dispatcher = dispatcher.get_kernel_ref()
            queue.prepare_for_helpers()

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
        copy.set_arena(arena)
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
        self.check_count(pointers)
        if self.dispatcher:
            self.run_here(pointers, &seconds)
            return seconds
        arena = self.arena and self.arena.for_queue()
        self.add_own_memory(pointers, arena)
        with nogil:
            seconds = _time_each(handle, queue.lock, self.launches, pointers)
        return seconds

    cdef submit(self, vector[size_t] &pointers, bint wait):
        """A short call runs at once even if nobody waits for it, unless work is queued."""
        self.check_count(pointers)
        cdef bint is_short = self.latest.get() < MAX_SECONDS_UNQUEUED
        if self.dispatcher and (wait or (is_short and self.queue.is_idle())):
            self.run_here(pointers, NULL)
        else:
            self.queue_up(pointers, wait)

    cdef run_here(self, vector[size_t] &pointers, vector[double] *step_seconds):
        cdef Call call = self.call_on(pointers, None)
        cdef size_t limit = core_limit()
        cdef HelperSource source
        source.queue = self.queue.helpers_queue.get_queue_ref()
        source.dispatcher = self.dispatcher
        source.threads = self.queue.helper_threads
        cdef ArenaPool pool = self.pool
        cdef Arenas *arenas = NULL
        if self.arena is not None:
            pool = ArenaPool() if pool is None else pool
            arenas = &pool.arenas
        cdef bint has_run
        self.queue.wait()  # queued work may fill or use these arrays
        while True:
            with nogil:
                has_run = run_now(
                    call, arenas, self.arena_size, limit, source, self.latest, step_seconds
                )
            if has_run:
                return
            array = self.arena.allocate()
            self.queue.wait()  # it may be a dropped array's memory, which queued work still uses
            pool.add(array, limit)

    cdef queue_up(self, vector[size_t] &pointers, bint wait):
        cdef DispatchedRun run = None
        cdef Block block
        cdef Queue queue = self.queue
        cdef void *handle = queue.queue.get_queue_ref()
        arena = self.arena and self.arena.for_queue()  # held until the launches are queued
        queue.bound_backlog()
        if self.dispatcher:
            run = DispatchedRun.__new__(DispatchedRun)
            run.held = self.held
            run.run = new QueuedRun(self.call_on(pointers, arena), self.latest)
        else:
            self.add_own_memory(pointers, arena)
        try:
            with nogil:
                dismiss_helpers()
                if self.dispatcher:
                    run.run.submit(handle, queue.lock, self.dispatcher)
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

    cdef Call call_on(self, vector[size_t] &pointers, arena) except *:
        cdef Call call
        call.launches = &self.launches
        call.functions = &self.functions
        call.arguments = &pointers
        call.constants = &self.constants
        call.arena = 0 if arena is None else pointer_of(arena)
        return call

    cdef set_arena(self, arena):
        self.arena = arena
        if arena is not None:
            self.arena_size = arena.size
            self.pool = arena.shared and arena.shared.spares

    cdef check_count(self, vector[size_t] &pointers):
        if pointers.size() != self.arguments:
            raise ValueError(f"{pointers.size()} arrays were given for {self.arguments} arguments")

    cdef add_own_memory(self, vector[size_t] &pointers, arena):
        pointers.push_back(0 if arena is None else pointer_of(arena))
        pointers.insert(pointers.end(), self.constants.begin(), self.constants.end())
