# A call's kernels, and the way straight to them for a call that is like an earlier one.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport getenv

cdef object ndarray, Array
from numpy import ndarray
from dnnlpy._runtime.array import Array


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


@cython.final
cdef class Sequence:
    """Kernels with their scalars and ranges bound. A run supplies only arrays, or their addresses.

    Each launch is (kernel, slots of its pointers, scalars, takes addresses, global and local size).
    The slots count a run's arrays and then the `fixed` ones.
    """

    cdef Queue queue
    cdef vector[Launch] launches
    cdef vector[size_t] fixed
    cdef size_t arguments
    cdef list held  # what the pointers above point to

    def __cinit__(self, Queue queue not None, launches, size_t arguments, list fixed):
        cdef Launch launch
        cdef SyclKernel kernel
        self.queue, self.arguments, self.held = queue, arguments, list(fixed)
        for array in fixed:
            self.fixed.push_back(pointer_of(array))
        for kernel, slots, scalars, takes_addresses, global_size, local_size in launches:
            self.held.append(kernel)
            launch.kernel = kernel.get_kernel_ref()
            launch.slots = slots
            launch.scalars = scalars
            launch.takes_addresses = takes_addresses
            launch.global_size = global_size
            launch.local_size = local_size
            self.launches.push_back(launch)

    def run(self, arrays, bint wait):
        cdef vector[size_t] pointers
        for array in arrays:
            pointers.push_back(pointer_of(array))
        self.submit(pointers, wait)

    cdef submit(self, vector[size_t] &pointers, bint wait):
        cdef Queue queue = self.queue
        cdef void *handle = queue.queue.get_queue_ref()
        if pointers.size() != self.arguments:
            raise ValueError(f"{pointers.size()} arrays were given for {self.arguments} arguments")
        pointers.insert(pointers.end(), self.fixed.begin(), self.fixed.end())
        queue.bound_backlog()
        try:
            with nogil:
                _submit(handle, queue.lock, self.launches, pointers)
        finally:  # some kernels may be queued, on memory that the caller is about to free
            queue.submitted += 1
            if wait:
                queue.wait()


cdef struct Hazard:
    size_t input
    Py_ssize_t low, high  # it overlaps `out` at distances in [low, high)
    bint may_coincide


@cython.final
cdef class Shortcut:
    cdef Sequence sequence
    cdef vector[Hazard] hazards
    cdef object allocate
    cdef bint wait

    def __cinit__(self, Sequence sequence not None, hazards, allocate, bint wait):
        """`allocate` makes the result of a call that has no `out`."""
        self.sequence, self.allocate, self.wait = sequence, allocate, wait
        for index, low, high, may_coincide in hazards:
            self.hazards.push_back(Hazard(index, low, high, may_coincide))

    cdef run(self, vector[size_t] &pointers, out):
        cdef Hazard hazard
        cdef Py_ssize_t distance
        if out is None:
            out = self.allocate()
            pointers.push_back(pointer_of(out))
        for hazard in self.hazards:
            distance = <Py_ssize_t>(pointers[hazard.input] - pointers.back())
            if hazard.low <= distance < hazard.high and not (hazard.may_coincide and distance == 0):
                return None
        self.sequence.submit(pointers, self.wait)
        return out


@cython.final
cdef class Shortcuts:
    """Calls that were checked once, by all that the checks saw of them but their addresses."""

    cdef dict table
    cdef tuple recent  # a key and its shortcut: comparing is much quicker than hashing
    cdef vector[string] variables
    cdef Py_ssize_t capacity

    def __cinit__(self, variables, Py_ssize_t capacity):
        """`variables` names those of the environment that bear on a call."""
        self.table, self.variables, self.capacity = {}, variables, capacity
        self.recent = (None, None)

    def add(self, context, inputs, out, Shortcut shortcut not None):
        cdef vector[size_t] pointers
        key = self.key(context, inputs, out, pointers)
        if key is not None:
            if len(self.table) >= self.capacity:
                self.table = {}
            self.table[tuple(key)] = shortcut

    def run(self, context, inputs, out):
        """The result, or None where the call has to go the long way."""
        cdef vector[size_t] pointers
        cdef list key, recent_key
        cdef Shortcut shortcut
        if forked:
            return None
        pointers.reserve(16)
        key = self.key(context, inputs, out, pointers)
        if key is None:
            return None
        recent_key, shortcut = self.recent
        try:
            if key != recent_key:
                shortcut = self.table.get(tuple(key))
                if shortcut is None:
                    return None
                self.recent = (key, shortcut)
        except (TypeError, ValueError):  # an odd context, of which the long way has more to say
            return None
        return shortcut.run(pointers, out)

    cdef list key(self, context, inputs, out, vector[size_t] &pointers):
        cdef list key = [context, out is None]
        cdef const char *value
        cdef size_t i
        for i in range(self.variables.size()):
            value = getenv(self.variables[i].c_str())
            key.append(None if value == NULL else <bytes>value)
        for array in inputs:
            if not describe(array, key, pointers):
                return None
        return key if out is None or describe(out, key, pointers) else None


cdef bint describe(array, list key, vector[size_t] &pointers) except -1:
    """Adds an array to a key. Only our own and NumPy's can take a shortcut."""
    cdef Py_buffer view
    cdef Memory memory
    cdef string facts
    if type(array) is Array:
        memory = array._memory
        if memory.lent:  # so the others are also writable and aligned
            return False
        key.append(array._geometry)
        key.append(memory.stream)
        key.append(memory.block.usm_type)
        pointers.push_back(array._pointer)
        return True
    if type(array) is not ndarray:
        return False
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    facts.push_back(view.readonly)
    facts.push_back(view.itemsize and <size_t>view.buf % view.itemsize == 0)
    facts.append(<char *>view.shape, view.ndim * sizeof(Py_ssize_t))
    facts.append(<char *>view.strides, view.ndim * sizeof(Py_ssize_t))
    pointers.push_back(<size_t>view.buf)
    PyBuffer_Release(&view)
    key.append(facts)
    key.append(array.dtype)
    return True
