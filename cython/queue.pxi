# An in-order queue, and the memory that its order makes safe to reuse. No Python code runs when an
# array is dropped, so neither an interrupt nor another thread can come between these steps.

from cpython.pylifecycle cimport Py_AtExit
from cpython.ref cimport Py_INCREF
from libc.stdio cimport fflush
from posix.unistd cimport _exit

cdef extern from "pthread.h" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef extern from "stdlib.h" nogil:
    int on_exit(void (*)(int, void *) noexcept nogil, void *)

cdef extern from "crew.hpp" nogil:
    void dismiss_helpers "dn::Crew::get().dismiss"()
    void disband_crew "dn::Crew::get().disband"(vector[void *])

cdef enum:
    MAX_QUEUED = 256  # calls; past this the caller waits, so that the backlog stays bounded
    MAX_SPARE_BLOCKS = 64
    MAX_HELD_BYTES = 268435456  # of spare memory, and again of memory that waits to be freed

cdef bint forked = False
cdef vector[void *] helpers_queues


cdef void leave(int status, void *unused) noexcept nogil:
    """Ends a forked child before the drivers' destructors wait for threads that it lacks."""
    fflush(NULL)
    _exit(status)


cdef void note_fork() noexcept nogil:
    global forked
    forked = True
    on_exit(leave, NULL)


cdef void finish_calls() noexcept nogil:
    """Daemon threads' calls and lingering helpers must end before the runtime unloads the kernels."""
    if not forked:
        disband_crew(helpers_queues)


pthread_atfork(NULL, NULL, note_fork)
Py_AtExit(finish_calls)


@cython.final
@cython.no_gc
cdef class Block:
    """An allocation, or another library's object that holds one."""

    cdef object owner
    cdef str usm_type
    cdef size_t size
    cdef size_t last_call  # once it is dropped: the number of the last call that may use it


@cython.final
@cython.no_gc
cdef class Queue:
    cdef dpctl.SyclQueue queue
    cdef dpctl.SyclQueue helpers_queue  # see crew.hpp
    cdef size_t helper_threads
    cdef Mutex lock
    cdef size_t submitted, finished  # counts of calls
    cdef bint sleeps  # the latest call may use one core only, so whoever waits must not spin
    cdef list spare  # dropped blocks that can be reused, oldest first
    cdef list pending  # dropped blocks that are freed once the queued calls have finished
    cdef size_t spare_bytes, pending_bytes

    def __cinit__(self, dpctl.SyclQueue queue not None):
        self.queue = queue
        self.spare = []
        self.pending = []
        Py_INCREF(self)  # never freed: a daemon thread or a forked child may still need it

    cdef prepare_for_helpers(self):
        if self.helpers_queue is None:
            device = self.queue.sycl_device
            made = type(self.queue)(self.queue.sycl_context, device)
            self.helper_threads = device.max_compute_units - 1  # the runtime counts a caller too
            if self.helpers_queue is None:  # another thread may have been quicker
                self.helpers_queue = made
                helpers_queues.push_back(self.helpers_queue.get_queue_ref())

    cdef bint is_idle(self) noexcept:
        return self.submitted == self.finished

    cpdef wait(self):
        if self.is_idle():
            return
        cdef void *handle = self.queue.get_queue_ref()
        cdef size_t calls = self.submitted
        cdef bint sleeps = self.sleeps
        cdef Block block
        with nogil:
            if sleeps:
                _sleep_until_finished(handle)
            _wait(handle)
        self.finished = max(self.finished, calls)
        while self.pending and (<Block>self.pending[0]).last_call <= self.finished:
            block = self.pending.pop(0)
            self.pending_bytes -= block.size

    def count_barrier(self):
        """Other libraries' work may be on the queue, and later calls must come after it."""
        self.submitted += 1

    def copy(self, size_t to, size_t source, size_t size):
        """Copies between any two of host memory and USM, after all queued work, and waits."""
        cdef void *handle = self.queue.get_queue_ref()
        with nogil:
            dismiss_helpers()
            _copy(handle, to, source, size)

    def reuse(self, str usm_type, size_t size):
        """The owner of such a spare block, or None. The queue's order makes its reuse safe."""
        cdef Block block
        cdef Py_ssize_t i
        for i in reversed(range(len(self.spare))):
            block = self.spare[i]
            if block.size == size and block.usm_type == usm_type:
                del self.spare[i]
                self.spare_bytes -= size
                return block.owner
        self.bound_backlog()

    cdef bound_backlog(self):
        if self.submitted - self.finished >= MAX_QUEUED or self.pending_bytes > MAX_HELD_BYTES:
            self.wait()

    cdef keep(self, Block block):
        self.spare.append(block)
        self.spare_bytes += block.size
        while self.spare_bytes > MAX_HELD_BYTES or len(self.spare) > MAX_SPARE_BLOCKS:
            block = self.spare.pop(0)
            self.spare_bytes -= block.size
            self.let_go(block)

    cdef let_go(self, Block block):
        if self.submitted > self.finished or forked:  # a forked child may not call the driver
            block.last_call = self.submitted
            self.pending.append(block)
            self.pending_bytes += block.size


@cython.final
@cython.no_gc  # the collector must not free the owner along with a cycle that this is in
cdef class Memory:
    """USM that kernels may still be using when its last array is dropped.

    Once it is `lent`, other libraries may have work of their own on it. They queue that on
    `users_queue`, or where that is None on the device's default queue.
    """

    cdef readonly object stream, users_queue
    cdef public bint lent
    cdef Queue queue
    cdef Block block

    def __cinit__(self, stream, owner, str usm_type, size_t size, users_queue):
        cdef Block block = Block.__new__(Block)
        block.owner = owner
        block.usm_type = usm_type
        block.size = size
        self.stream = stream
        self.users_queue = users_queue
        self.lent = users_queue is not None
        self.queue = stream.native
        self.block = block

    @property
    def usm_type(self):
        return self.block.usm_type

    @property
    def owner(self):
        return self.block.owner

    def __dealloc__(self):
        if self.block is None:
            return
        if self.lent or self.block.size > MAX_HELD_BYTES:
            self.queue.let_go(self.block)
        else:
            self.queue.keep(self.block)
