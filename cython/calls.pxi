# The way from a repeated call straight to its launches. `_primitives/shortcuts.py` finds that way.

cdef extern from *:
    """
    static inline PyObject *dn_new_array(
        PyObject *dtype, int rank, npy_intp *shape, npy_intp *strides, void *data
    ) {
        Py_INCREF(dtype);  // NumPy takes this reference over
        return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)dtype, rank, shape, strides,
                                    data, data ? NPY_ARRAY_WRITEABLE : 0, NULL);
    }
    """
    object dn_new_array(object, int, cnp.npy_intp *, cnp.npy_intp *, void *)

cdef enum:
    CACHE_LINE = 64


cdef class Allocator:
    """Makes results of one geometry and kind, by calling `allocate`."""

    cdef object allocate

    def __init__(self, allocate):
        self.allocate = allocate

    cdef make(self, vector[size_t] &pointers):
        """Adds the new result's address to the `pointers`."""
        result = self.allocate()
        pointers.push_back(pointer_of(result))
        return result


@cython.final
cdef class TensorAllocator(Allocator):
    cdef make(self, vector[size_t] &pointers):
        result = self.allocate()
        pointers.push_back(tensors.address(result))
        return result


@cython.final
cdef class NumpyAllocator(Allocator):
    """Makes arrays like a dense example. If that owns no memory, it was aligned, and so are they."""

    cdef vector[cnp.npy_intp] shape, strides
    cdef object dtype
    cdef cnp.npy_intp padded_bytes

    def __init__(self, example):
        self.shape = example.shape
        self.strides = example.strides
        self.dtype = example.dtype
        self.padded_bytes = 0 if example.flags.owndata else example.nbytes + CACHE_LINE

    cdef make(self, vector[size_t] &pointers):
        cdef size_t start = 0
        cdef cnp.ndarray result, raw = None
        if self.padded_bytes:
            raw = cnp.PyArray_EMPTY(1, &self.padded_bytes, cnp.NPY_UINT8, 0)
            start = (<size_t>cnp.PyArray_DATA(raw) + CACHE_LINE - 1) & ~<size_t>(CACHE_LINE - 1)
        result = dn_new_array(
            self.dtype, self.shape.size(), self.shape.data(), self.strides.data(), <void *>start
        )
        if raw is not None:
            cnp.set_array_base(result, raw)
        pointers.push_back(<size_t>cnp.PyArray_DATA(result))
        return result


@cython.final
cdef class UsmAllocator(Allocator):
    """Makes arrays like an example that starts where its block does, from spare blocks if it can."""

    cdef object stream, geometry
    cdef Queue queue
    cdef str usm_type
    cdef size_t size

    def __init__(self, allocate, example):
        cdef Memory memory = example._memory
        self.allocate = allocate
        self.geometry = example._geometry
        self.stream = memory.stream
        self.queue = memory.queue
        self.usm_type = memory.block.usm_type
        self.size = memory.block.size

    cdef make(self, vector[size_t] &pointers):
        owner = self.queue.reuse(self.usm_type, self.size)
        if owner is None:
            return Allocator.make(self, pointers)
        result = Array.__new__(Array)
        result._memory = Memory(self.stream, owner, self.usm_type, self.size, None)
        result._pointer = pointer = owner._pointer
        result._geometry = self.geometry
        result._writable = True
        pointers.push_back(pointer)
        return result


cdef struct Source:
    Py_ssize_t place  # among the call's arrays, or -1 for an array that the shortcut holds
    size_t address  # of that one


cdef struct Hazard:
    size_t input
    Py_ssize_t low, high  # the input overlaps `out` at distances in [low, high)
    bint may_coincide


@cython.final
cdef class Shortcut:
    """Runs a program on a call's arrays, after a look at nothing but their addresses.

    The program's arguments are the `sources`, a new result from each of the `allocators`, and with
    `on_fault` a flag. A source is a place among the call's arrays, or a constant. Without
    allocators, the last source is `out`. If that is a tensor, `count_write` tells autograd of its
    change. `collect` makes one object of the results, and is None for a single one. Each of the
    `conditions` is a function and the value that it must still give.
    """

    cdef LaunchList launches
    cdef vector[Source] sources
    cdef vector[Hazard] hazards
    cdef list allocators, conditions
    cdef object held, collect, count_write, on_fault
    cdef bint wait

    def __cinit__(
        self, program, list sources, list allocators, *, hazards, list conditions, collect,
        count_write, on_fault, bint wait,
    ):
        self.launches = program._launches
        self.held = program, sources
        for source in sources:
            self.sources.push_back(
                Source(source, 0) if type(source) is int else Source(-1, pointer_of(source))
            )
        for index, low, high, may_coincide in hazards:
            self.hazards.push_back(Hazard(index, low, high, may_coincide))
        self.allocators = [<Allocator?>allocator for allocator in allocators]
        self.conditions = conditions
        self.collect = collect
        self.count_write = count_write
        self.on_fault = on_fault
        self.wait = wait or on_fault is not None

    cdef run(self, vector[size_t] &addresses, out):
        cdef vector[size_t] pointers
        cdef Source source
        cdef int32_t fault = 0
        for function, value in self.conditions:
            if function() != value:
                return None
        pointers.reserve(32)
        for source in self.sources:
            pointers.push_back(source.address if source.place < 0 else addresses[source.place])
        if not self.allocators:
            if self.has_overlap(pointers):
                return None
            if self.count_write is not None:
                if out.requires_grad:
                    return None
                self.count_write((out,))
        elif self.collect is None:
            out = (<Allocator>self.allocators[0]).make(pointers)
        else:
            out = self.collect([(<Allocator>each).make(pointers) for each in self.allocators])
        if self.on_fault is not None:
            pointers.push_back(<size_t>&fault)
        self.launches.submit(pointers, self.wait)
        if fault:
            self.on_fault([[fault]])
        return out

    cdef bint has_overlap(self, vector[size_t] &pointers) noexcept:
        cdef Hazard hazard
        cdef Py_ssize_t distance
        for hazard in self.hazards:
            distance = <Py_ssize_t>(pointers[hazard.input] - pointers.back())
            if hazard.low <= distance < hazard.high and not (hazard.may_coincide and distance == 0):
                return True
        return False


def repeat_call(dict shortcuts not None, context, arguments, out):
    """Runs the shortcut of such a call, and gives its result. It gives None if none ran."""
    if forked:
        return None
    cdef CallKey key = key_of(context, arguments)
    if key is None:
        return None
    shortcut = shortcuts.get(key.hashable())
    return None if shortcut is None else (<Shortcut?>shortcut).run(key.addresses, out)
