"""Tables of spellings: how each family's compiler is best asked for the same thing."""

from typing import NamedTuple


class Macro(NamedTuple):
    """The call of a macro in `kernels/`, and the name of the function that it defines."""

    call: str
    function: str


class Dialect(NamedTuple):
    """None stands for the plain form of OpenCL C.

    GPUs move a vector at once only if they know it to be aligned, and Intel's to 4 bytes. So a GPU
    kernel must keep its vectors in local memory aligned, and a global address is tested.
    """

    local_vectors: Macro | None = None
    global_vectors: Macro | None = None
    narrow_loads: Macro | None = None  # of several words of bytes or halves, from global memory
    masked_vectors: Macro | None = None  # dense ones, with a mask for each lane
    least_masked_bytes: int = 1  # narrower elements are masked one by one
    float_to_narrow: Macro | None = None  # to integers of 8 or 16 bits
    float_to_double: Macro | None = None  # of vectors


_LOCAL = Macro("DN_ALIGNED_LOCAL({scalar}, {lanes})", "dn_{action}_local_{scalar}{lanes}")
_GLOBAL = Macro("DN_ALIGNED_GLOBAL({scalar}, {lanes})", "dn_{action}_global_{scalar}{lanes}")
_BY_WORDS = Macro("DN_BY_WORDS({scalar}, {lanes}, {words})", "dn_load_words_{scalar}{lanes}")
_MASKED = Macro(
    "DN_MASKED({space}, {scalar}, {lanes}, 0)", "dn_{action}_masked_{space}_{scalar}{lanes}"
)
_MASKED_IN_PARTS = _MASKED._replace(call="DN_MASKED({space}, {scalar}, {lanes}, 1)")
_TO_NARROW = Macro("DN_TO_NARROW({scalar}, {lanes}, {low}, {high})", "dn_to_{scalar}{lanes}")
_TO_DOUBLE = Macro("DN_TO_DOUBLE({lanes})", "dn_to_double{lanes}")

AVX512 = Dialect(masked_vectors=_MASKED, float_to_narrow=_TO_NARROW, float_to_double=_TO_DOUBLE)
AVX2 = AVX512._replace(masked_vectors=_MASKED_IN_PARTS, least_masked_bytes=4)
PORTABLE_GPU = Dialect(local_vectors=_LOCAL, global_vectors=_GLOBAL)
INTEL_GPU = Dialect(local_vectors=_LOCAL, narrow_loads=_BY_WORDS)
