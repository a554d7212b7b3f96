# The cache of prepared calls, and the way from it straight to a launch.

from libc.math cimport signbit
from libc.string cimport strncmp

cdef extern from "unistd.h":
    char **environ


cdef struct Hazard:
    size_t input
    Py_ssize_t low, high  # the input overlaps `out` at distances in [low, high)
    bint may_coincide


@cython.final
cdef class Shortcut:
    """Runs a prepared call that has one result, after a look at nothing but its addresses."""

    cdef LaunchList launches
    cdef vector[Hazard] hazards
    cdef object allocate
    cdef bint wait

    def __cinit__(self, LaunchList launches not None, hazards, allocate, bint wait):
        """`allocate` makes the result of a call that has no `out`."""
        self.launches = launches
        self.allocate = allocate
        self.wait = wait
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
        self.launches.submit(pointers, self.wait)
        return out


def call_key(context, inputs, outs):
    """All that a call depends on but its arrays' addresses and contents."""
    cdef vector[size_t] pointers
    return key_of(context, inputs, outs, pointers)


def repeat_call(dict calls not None, context, inputs, out):
    """Runs the shortcut of such a call among `calls`. Gives the result, or None if none ran."""
    cdef vector[size_t] pointers
    cdef Shortcut shortcut
    if forked:
        return None
    pointers.reserve(16)
    try:
        call = calls.get(key_of(context, inputs, () if out is None else (out,), pointers))
    except (TypeError, ValueError):  # an odd argument, which the checks in Python will name
        return None
    if call is None:
        return None
    shortcut = call.shortcut
    return None if shortcut is None else shortcut.run(pointers, out)


cdef tuple key_of(context, inputs, tuple outs, vector[size_t] &pointers):
    """None where an array is neither our own nor NumPy's."""
    cdef list key = []
    cdef string facts  # whatever can be told in bytes, which are quick to hash and to compare
    add_value(context, key, facts)
    add_environment(facts)
    for array in inputs:
        if not add_array(array, key, facts, pointers):
            return None
    facts.push_back(b">")
    for array in outs:
        if not add_array(array, key, facts, pointers):
            return None
    key.append(facts)
    return tuple(key)


cdef add_value(value, list key, string &facts):
    """Takes tuples and dataclasses apart, since `==` confuses 0.0 with -0.0, and 1 with True."""
    kind = type(value)
    if value is None:
        facts.push_back(b"n")
    elif kind is bool:
        facts.push_back(<char>b"t" if value else <char>b"f")
    elif kind is int or kind is str:
        facts.push_back(b"v")
        key.append(value)
    elif isinstance(value, float):
        facts.push_back(<char>b"-" if signbit(<double>value) else <char>b"+")
        key.append(value)
    elif isinstance(value, tuple):
        facts.push_back(b"(")
        for i in range(len(<tuple>value)):
            add_value((<tuple>value)[i], key, facts)
        facts.push_back(b")")
    else:
        facts.push_back(b"o")
        key.append(kind)
        fields = getattr(value, "__dataclass_fields__", None)
        if fields is None or kind is type or not kind.__dataclass_params__.eq:
            key.append(value)
        else:
            for name in <dict>fields:
                add_value(getattr(value, name), key, facts)


cdef void add_environment(string &facts) noexcept:
    """Adds every variable whose name begins with DNNLPY_."""
    cdef char **entry = environ
    while entry != NULL and entry[0] != NULL:
        if entry[0][0] == b"D" and strncmp(entry[0], b"DNNLPY_", 7) == 0:
            facts.append(entry[0])
            facts.push_back(0)
        entry += 1


cdef bint add_array(array, list key, string &facts, vector[size_t] &pointers) except -1:
    cdef Py_buffer view
    cdef Memory memory
    if type(array) is Array:
        memory = array._memory
        facts.push_back(<char>b"L" if memory.lent else <char>b"A")  # only a lent one is read-only
        key.append(array._geometry)
        key.append(memory.stream)
        key.append(memory.block.usm_type)
        pointers.push_back(array._pointer)
        return True
    if type(array) is not ndarray:
        return False
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    facts.push_back(b"N")
    facts.push_back(view.ndim)
    facts.push_back(view.readonly)
    facts.push_back(view.itemsize and <size_t>view.buf % view.itemsize == 0)
    facts.append(<char *>view.shape, view.ndim * sizeof(Py_ssize_t))
    facts.append(<char *>view.strides, view.ndim * sizeof(Py_ssize_t))
    pointers.push_back(<size_t>view.buf)
    PyBuffer_Release(&view)
    key.append(array.dtype)
    return True
