# Describes a call: all that it depends on, apart from its arrays' addresses and contents.

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport strncmp

cdef object modules
from sys import modules

cnp.import_array()

cdef extern from "unistd.h":
    char **environ

cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object, Py_ssize_t *) except NULL

cdef enum:
    # Beyond these limits a call is not worth remembering, as when it is given a long list.
    MAX_KEY_BYTES = 32768
    MAX_KEY_ARRAYS = 256
    MAX_KEY_DEPTH = 16
    DLPACK_CPU = 1
    DLPACK_COMPLEX = 5


cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset


cdef struct DLPackExchange:
    uint32_t major, minor
    void *unused[4]
    int (*describe)(PyObject *, DLTensor *) except -1


@cython.final
cdef class Tensors:
    """Reads PyTorch's plain tensors, through DLPack's table of C functions."""

    cdef object tensor_type, parameter_type, forward_ad
    cdef DLPackExchange *exchange

    cdef meet(self, kind):
        """From the first tensor on, the keys know its class. This never imports PyTorch."""
        torch = modules.get("torch")
        if self.exchange or not issubclass(kind, getattr(torch, "Tensor", ())):
            return
        if (table := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is None:
            return
        self.exchange = <DLPackExchange *>PyCapsule_GetPointer(table, "dlpack_exchange_api")
        if self.exchange.major == 1 and self.exchange.describe:
            self.forward_ad = torch.autograd.forward_ad
            self.tensor_type, self.parameter_type = torch.Tensor, torch.nn.Parameter

    cdef size_t address(self, tensor) except? 0:
        """What `data_ptr` gives for a tensor that has elements."""
        cdef DLTensor view
        if type(tensor) is not self.tensor_type and type(tensor) is not self.parameter_type:
            self.meet(type(tensor))
            return tensor.data_ptr()
        self.exchange.describe(<PyObject *>tensor, &view)
        return <size_t>view.data + view.byte_offset

    cdef bint read(self, tensor, DLTensor *view) except -1:
        """Whether the host's memory holds all its elements, as they are and with no tangent."""
        cdef int64_t last = 0
        cdef int axis
        self.exchange.describe(<PyObject *>tensor, view)
        if view.device_type != DLPACK_CPU or view.type_code == DLPACK_COMPLEX or not view.data:
            return False
        if view.ndim and not view.strides:
            return False
        if self.forward_ad._current_level >= 0 or tensor.is_neg():
            return False
        for axis in range(view.ndim):
            last += (view.shape[axis] - 1) * view.strides[axis]
        last += <int64_t>tensor.storage_offset()
        return (last + 1) * (view.bits // 8) <= <int64_t>tensor.untyped_storage().nbytes()


cdef Tensors tensors = Tensors()


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class CallKey:
    """Each method that adds something says whether it could.

    Containers and numbers are taken apart, since `==` confuses 0.0 with -0.0, and 1 with True.
    """

    cdef string facts  # whatever can be told in bytes, which are quick to hash and to compare
    cdef list others  # what is compared with `==`, if there is any
    cdef vector[size_t] addresses
    cdef list arrays  # which must outlive the use of their addresses. It is None in the context

    cdef object hashable(self):
        cdef bytes facts = self.facts
        return facts if self.others is None else (facts, *self.others)

    cdef bint add_call(self, context, arguments) except -1:
        self.facts.reserve(512)
        self.addresses.reserve(8)
        self.add_environment()
        if not self.add(context, True, 0):
            return False
        self.arrays = []
        return self.add(arguments, False, 0)

    cdef void add_environment(self) noexcept:
        """Adds every variable whose name begins with DNNLPY_."""
        cdef char **entry = environ
        while entry != NULL and entry[0] != NULL:
            if entry[0][0] == b"D" and strncmp(entry[0], b"DNNLPY_", 7) == 0:
                self.facts.append(entry[0])
                self.facts.push_back(0)
            entry += 1

    cdef bint add(self, value, bint is_ours, int depth) except -1:
        """A caller's object of an unknown class may change. One that `is_ours` never does."""
        cdef int overflows = 0
        cdef long long whole
        cdef double real
        kind = type(value)
        if value is None:
            self.facts.push_back(b"n")
        elif kind is ndarray:
            return self.add_numpy(<cnp.ndarray>value)
        elif kind is bool:
            self.facts.push_back(<char>b"t" if value else <char>b"f")
        elif kind is int:
            whole = PyLong_AsLongLongAndOverflow(value, &overflows)
            self.add_bytes(b"i", &whole, sizeof(whole))
            if overflows:
                self.add_other(value)
        elif kind is float:
            real = value
            self.add_bytes(b"r", &real, sizeof(real))
        elif kind is str:
            self.add_text(value)
        elif depth > MAX_KEY_DEPTH:
            return False
        elif kind is tuple or kind is list:
            self.facts.push_back(<char>b"(" if kind is tuple else <char>b"[")
            return self.add_items(value, is_ours, depth)
        elif kind is dict:
            self.facts.push_back(b"{")
            for name, item in (<dict>value).items():
                if not (self.add(name, is_ours, depth + 1) and self.add(item, is_ours, depth + 1)):
                    return False
            self.facts.push_back(b"}")
        elif kind is Array:
            return self.add_usm(value)
        elif kind is tensors.tensor_type or kind is tensors.parameter_type:
            return self.add_tensor(value)
        else:
            return self.add_object(value, is_ours, depth)
        return True

    cdef bint add_object(self, value, bint is_ours, int depth) except -1:
        kind = type(value)
        self.add_other(kind)
        if hasattr(kind, "_key_parts"):
            return self.add(value._key_parts, is_ours, depth + 1)
        if isinstance(value, tuple):
            return self.add_items(value, is_ours, depth)
        if isinstance(value, cnp.generic):
            self.add_other(value.tobytes())
            return True
        if is_ours and hasattr(kind, "__dataclass_fields__") and kind.__dataclass_params__.eq:
            fields = [getattr(value, name) for name in kind.__dataclass_fields__]
            return self.add_items(fields, is_ours, depth)
        if is_ours or kind is type or isinstance(value, cnp.dtype):
            self.add_other(value)
            return True
        tensors.meet(kind)
        return False

    cdef bint add_items(self, items, bint is_ours, int depth) except -1:
        for item in items:
            if not self.add(item, is_ours, depth + 1):
                return False
            if not is_ours and self.facts.size() > MAX_KEY_BYTES:
                return False
        self.facts.push_back(b")")
        return True

    cdef bint add_numpy(self, cnp.ndarray array) except -1:
        cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(array)
        cdef int rank = cnp.PyArray_NDIM(array)
        cdef int head[4]
        head[0] = rank
        head[1] = dtype.type_num
        head[2] = cnp.PyArray_ISNOTSWAPPED(array)
        head[3] = cnp.PyArray_FLAGS(array) & ~cnp.NPY_ARRAY_OWNDATA
        self.add_bytes(b"N", head, sizeof(head))
        self.facts.append(<char *>cnp.PyArray_DIMS(array), rank * sizeof(cnp.npy_intp))
        self.facts.append(<char *>cnp.PyArray_STRIDES(array), rank * sizeof(cnp.npy_intp))
        return self.add_address(array, <size_t>cnp.PyArray_DATA(array))

    cdef bint add_usm(self, array) except -1:
        cdef Memory memory = array._memory
        cdef size_t head[4]
        cdef Py_ssize_t number
        cdef tuple shape, strides
        cdef cnp.dtype dtype
        shape, strides, dtype = array._geometry
        cdef size_t address = array._pointer
        head[0] = len(shape)
        head[1] = dtype.type_num
        head[2] = <size_t><void *>memory.queue  # which is never freed
        # Only memory that is lent can be read-only.
        head[3] = memory.lent + 2 * (dtype.byteorder == b">") + 4 * (address % dtype.itemsize)
        self.add_bytes(b"A", head, sizeof(head))
        self.add_text(memory.block.usm_type)
        for numbers in (shape, strides):
            for number in <tuple>numbers:
                self.facts.append(<char *>&number, sizeof(number))
        return self.add_address(array, address)

    cdef bint add_tensor(self, tensor) except -1:
        cdef DLTensor view
        cdef int32_t head[4]
        if not tensors.read(tensor, &view):
            return False
        cdef size_t address = <size_t>view.data + view.byte_offset
        head[0] = view.ndim
        head[1] = view.type_code
        head[2] = view.bits
        head[3] = address % max(view.bits // 8, 1)
        self.add_bytes(b"T", head, sizeof(head))
        self.facts.append(<char *>view.shape, view.ndim * sizeof(int64_t))
        self.facts.append(<char *>view.strides, view.ndim * sizeof(int64_t))
        return self.add_address(tensor, address)

    cdef bint add_address(self, array, size_t address) except -1:
        """The key tells which arrays start at one address, since a shortcut confuses those."""
        cdef size_t first = 0
        if self.arrays is None:
            return True
        while first < self.addresses.size() and self.addresses[first] != address:
            first += 1
        self.facts.push_back(<char>first)
        self.addresses.push_back(address)
        self.arrays.append(array)
        return self.addresses.size() <= MAX_KEY_ARRAYS

    cdef add_text(self, str text):
        cdef Py_ssize_t size
        cdef const char *encoded = PyUnicode_AsUTF8AndSize(text, &size)
        self.add_bytes(b"s", &size, sizeof(size))
        self.facts.append(encoded, size)

    cdef add_other(self, value):
        self.facts.push_back(b"o")
        if self.others is None:
            self.others = []
        self.others.append(value)

    cdef inline void add_bytes(self, char tag, const void *start, size_t size) noexcept:
        self.facts.push_back(tag)
        self.facts.append(<const char *>start, size)


cdef CallKey key_of(context, arguments):
    """None for a call with an odd argument, which the checks in Python take or name."""
    cdef CallKey key = CallKey.__new__(CallKey)
    try:
        return key if key.add_call(context, arguments) else None
    except Exception:
        return None


def shortcut_key(context, arguments):
    """A call's key, and the addresses of its arrays in their order. The key may be None."""
    cdef CallKey key = key_of(context, arguments)
    return (None, []) if key is None else (key.hashable(), key.addresses)


def call_key(context, inputs, outs):
    """A key that holds the arrays' kinds and geometries, and nothing about their addresses."""
    cdef CallKey key = key_of((context, inputs, outs), None)
    return None if key is None else key.hashable()
