# A plan's sizes, evaluated for each call. `dnnlpy/_sizes/tape.py` writes the instructions.

cdef extern from "size_tape.hpp" namespace "dn" nogil:
    cdef struct SizeInstruction:
        int code, result, a, b

    cdef struct Patch:
        size_t launch
        char kind
        size_t place, slot

    bint evaluate(vector[SizeInstruction], vector[double])
    void apply_patches(vector[Launch], vector[Patch], vector[double])


cdef struct Limit:
    size_t slot
    double low, high


@cython.final
cdef class SizeValues:
    """What the slots of a tape hold in one call."""

    cdef vector[double] slots

    def whole(self, slots):
        return tuple([<long long>self.slots.at(slot) for slot in slots])

    def real(self, size_t slot):
        return self.slots.at(slot)


@cython.final
cdef class SizeTape:
    cdef vector[double] slots
    cdef vector[SizeInstruction] instructions
    cdef vector[Limit] limits

    def __cinit__(self, slots, instructions, limits):
        self.slots = slots
        for code, result, a, b in instructions:
            self.instructions.push_back(SizeInstruction(code, result, a, b))
        for slot, low, high in limits:
            self.limits.push_back(Limit(slot, low, high))

    def evaluate(self, tuple numbers not None):
        """None if a call with these numbers is outside the plan's class."""
        cdef SizeValues values = SizeValues.__new__(SizeValues)
        cdef Limit limit
        cdef size_t i
        values.slots = self.slots
        for i in range(min(<size_t>len(numbers), self.slots.size())):
            values.slots[i] = numbers[i]
        if not evaluate(self.instructions, values.slots):
            return None
        for limit in self.limits:
            if not limit.low <= values.slots[limit.slot] <= limit.high:
                return None
        return values
