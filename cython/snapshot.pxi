# Checks that a compiled PyTorch model's weights are as they were. Every call of the model does it.

from libc.string cimport memcmp

cdef enum:
    COMPARED_WHOLE = 65536  # bytes; a larger tensor is sampled
    SAMPLES = 32
    SAMPLE_BYTES = 64


cdef struct TensorState:
    size_t address
    bint has_version  # a tensor that was made in inference mode has none
    long long version


cdef struct Stretch:
    char *start
    size_t size


def identities(objects):
    """A key that is equal for the same objects in the same order, and keeps none of them alive."""
    cdef vector[size_t] addresses
    for each in objects:
        addresses.push_back(<size_t><void *>each)
    return (<char *>addresses.data())[:addresses.size() * sizeof(size_t)]


@cython.final
cdef class Snapshot:
    """The address and version of each of some tensors, and all or a sample of its bytes."""

    cdef vector[TensorState] states
    cdef vector[Stretch] stretches
    cdef string contents

    def __cinit__(self, tensors, spans):
        """`spans` has each tensor's bytes, from the start of its first element to its end."""
        cdef TensorState state
        cdef size_t span, i
        for tensor, span in zip(tensors, spans):
            state.address = tensor.data_ptr()
            state.has_version = not tensor.is_inference()
            state.version = tensor._version if state.has_version else 0
            self.states.push_back(state)
            if span <= COMPARED_WHOLE:
                self.keep(state.address, span)
                continue
            for i in range(SAMPLES):
                self.keep(state.address + i * (span - SAMPLE_BYTES) // (SAMPLES - 1), SAMPLE_BYTES)

    cdef keep(self, size_t address, size_t size):
        if size:
            self.stretches.push_back(Stretch(<char *>address, size))
            self.contents.append(<char *>address, size)

    def matches(self, tensors):
        """No byte is read unless every tensor still has its address."""
        cdef TensorState *state = self.states.data()
        cdef Stretch stretch
        cdef const char *kept = self.contents.data()
        if <size_t>len(tensors) != self.states.size():
            return False
        for tensor in tensors:
            if <size_t>tensor.data_ptr() != state.address:
                return False
            if state.has_version and <long long>tensor._version != state.version:
                return False
            state += 1
        for stretch in self.stretches:
            if memcmp(stretch.start, kept, stretch.size):
                return False
            kept += stretch.size
        return True
