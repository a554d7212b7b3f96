"""How a matrix of few bits is stored. Every kernel reads this one form where it lies.

Element (i, j) of the matrix is `(code - zero) * scale`. Each column is cut into blocks, and each
block has its own scale and zero. The arrays are cut into panels of `PANEL` columns, so that a
vector holds neighbouring columns and a panel is one run of memory:

    "weights"        int32 (panels, words, PANEL). A word holds a column's next codes, the first in
                     the low bits. Each block is padded to `Packing.padded_block` codes.
    "weight_scales"  float32, float16 or bfloat16 (panels, blocks, PANEL).
    "weight_zeros"   uint8 or float32, shaped as the scales. Without it, all are `Packing.middle`.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from . import huge_pages, types
from .result import require_shape
from .tensor import Spec, Tensor, dense
from .types import BF16, F16, F32, S32, U8

PANEL = 32
CODES, SCALES, ZEROS = NAMES = ("weights", "weight_scales", "weight_zeros")
_TYPES = {CODES: (S32,), SCALES: (BF16, F16, F32), ZEROS: (U8, F32)}  # the smallest first
_LONGEST_GROUP = 32

Array = NDArray[Any]
_packed: WeakValueDictionary[int, Array] = WeakValueDictionary()


class Format(NamedTuple):
    """A row of the table of formats."""

    middle: int  # the code that stands for 0 in a symmetric matrix
    shortest_group: int  # a block is padded to a multiple of so many codes


FORMATS = {2: Format(2, 16), 4: Format(8, 8), 8: Format(128, 8), 16: Format(0, 8)}  # by bits


class Packing(NamedTuple):
    """What kernels compile in."""

    bits: int
    block: int
    halves: types.DType | None = None  # codes of 16 bits are floats of this type

    @classmethod
    def of(cls, bits: int, block: int, depth: int) -> "Packing":
        """A block that is much longer than a column of `depth` codes is shortened."""
        return cls(bits, min(block, -(-max(depth, 1) // _LONGEST_GROUP) * _LONGEST_GROUP))

    @classmethod
    def of_halves(cls, dtype: types.DType) -> "Packing":
        """All its scales are 1."""
        return cls(16, 2 * _LONGEST_GROUP, dtype)

    @property
    def middle(self) -> int:
        return FORMATS[self.bits].middle

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def padded_block(self) -> int:
        unit = FORMATS[self.bits].shortest_group
        return -(-self.block // unit) * unit

    @property
    def block_words(self) -> int:
        return self.padded_block // self.per_word

    @property
    def group(self) -> int:
        """How many products a CPU adds before it scales their sum. It divides a padded block."""
        return math.gcd(self.padded_block, _LONGEST_GROUP)

    def blocks(self, depth: int) -> int:
        return -(-depth // self.block)

    def views(self, inputs: Mapping[str, Tensor], depth: int, columns: int) -> dict[str, Tensor]:
        """The matrix's arrays among the inputs, checked against its shape."""
        found = {name: inputs[name] for name in NAMES if name != ZEROS or name in inputs}
        for name, tensor in found.items():
            length = self.blocks(depth) * (self.block_words if name == CODES else 1)
            types.require(name, tensor.dtype, _TYPES[name])
            require_shape(name, tensor.shape, (-(-columns // PANEL), length, PANEL))
            if tensor.size and tensor != dense(Spec(tensor.shape, tensor.dtype)):
                raise ValueError(f"{name} must be dense")
        return found

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> dict[str, Array]:
        """From bytes of codes as (columns, blocks, bytes), and the others as (columns, blocks).

        Scales and zeros get the smallest type that holds all of them exactly.
        """
        columns, blocks, given = codes.shape
        size = 4 * self.block_words
        if given != size:
            codes = np.pad(codes[..., :size], ((0, 0), (0, 0), (0, max(size - given, 0))))
        words = np.ascontiguousarray(codes).reshape(columns, blocks * size).view(S32)
        arrays = {CODES: words, SCALES: _smallest(scales, _TYPES[SCALES])}
        if zeros is not None and np.any(zeros != self.middle):
            arrays[ZEROS] = _smallest(zeros, _TYPES[ZEROS])
        return {name: _in_panels(array) for name, array in arrays.items()}

    def pack_halves(self, columns: Array) -> dict[str, Array]:
        """From the matrix's transpose."""
        count, depth = columns.shape
        padded = np.zeros((count, self.blocks(depth), self.block), columns.dtype)
        padded.reshape(count, -1)[:, :depth] = columns
        return self.pack(padded.view(U8), np.ones(padded.shape[:2], F32), None)

    def unpack(self, arrays: Mapping[str, Array], columns: Array) -> tuple[Array, Array, Any]:
        """What `pack` was given, for the columns with these numbers."""
        found = {n: arrays[n][columns // PANEL, :, columns % PANEL] for n in NAMES if n in arrays}
        shape = (*found[SCALES].shape, 4 * self.block_words)
        codes = np.ascontiguousarray(found[CODES]).view(U8).reshape(shape)
        return codes, found[SCALES], found.get(ZEROS)

    def dequantize(self, arrays: Mapping[str, Array], columns: Array, depth: int) -> Array:
        """Those columns in float32, each as a row."""
        codes, scales, zeros = self.unpack(arrays, columns)
        codes = split_bytes(codes, self.bits) if self.halves is None else codes.view(self.halves)
        values = codes[..., : self.block].astype(F32)
        values -= self.middle if zeros is None else zeros[..., None]
        values *= scales.astype(F32)[..., None]
        return values.reshape(len(columns), scales.shape[1] * self.block)[:, :depth]


def split_bytes(packed: Array, bits: int) -> Array:
    """The codes along the last axis, a byte for each."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def join_codes(codes: Array, bits: int) -> Array:
    """The inverse of `split_bytes`. Zeros fill the last byte."""
    count = 8 // bits
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // count)), U8)
    for field in range(count):
        part = codes[..., field::count]
        packed[..., : part.shape[-1]] |= part << (field * bits)
    return packed


def is_packed(array: Array) -> bool:
    """Whether it is one that `pack` has made. Those never change, and so need no copies."""
    return _packed.get(id(array)) is array


def _smallest(array: Array, dtypes: tuple[types.DType, ...]) -> Array:
    exact = array.astype(F32, copy=False)
    with np.errstate(all="ignore"):
        narrowed = (exact.astype(dtype) for dtype in dtypes[:-1])
        return next((each for each in narrowed if np.array_equal(each.astype(F32), exact)), exact)


def _in_panels(rows: Array) -> Array:
    columns, length = rows.shape
    whole, rest = divmod(columns, PANEL)
    shape = (whole + bool(rest), length, PANEL)
    panels = huge_pages.zeros(math.prod(shape) * rows.itemsize).view(rows.dtype).reshape(shape)
    panels[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, length).swapaxes(1, 2)
    panels[whole:, :, :rest] = rows[whole * PANEL :].T
    _packed[id(panels)] = panels
    return panels
