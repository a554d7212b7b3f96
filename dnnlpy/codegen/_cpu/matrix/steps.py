"""Cuts a sum into AMX's steps of up to 16 words, and estimates the time that those take.

The cut decides the order of a sum and the packing of the weights. So it follows from the weights'
shape alone.
"""

import math
from typing import NamedTuple

from ..._plan import ceil_div
from .registers import ROW_BYTES, SIDE

# These are fitted to a plain kernel's times on one core of an Intel Xeon (Emerald Rapids), whose
# peak is a step in 64 cycles. A step multiplies 32 rows by 32 columns, over 16 words.
STEP_CYCLES = 80
PARTS_STEP_CYCLES = 90  # for each product of two parts
TILE_CYCLES = 330  # to store the sums of those rows and columns, and for a light epilogue
SPLIT_CYCLES = 12  # to split a vector of float32 into parts; this is counted from its instructions
STREAM_CYCLES = 0.14  # for each byte of weights from beyond the core's caches

MIN_COLUMNS = 9  # products with fewer have kernels of their own
ALIGNING_COLUMNS = 256  # with so many, rows that do not start on cache lines repay a copy
_FMA_TERMS = 28  # float32 products in a cycle of that core's vectors, whose peak is 32
_FMA_EPILOGUE_TERMS = 8
_SHARED_ROWS = 512  # cores share out the columns of so few, and each splits all of them
_MIN_PARTS_GAIN = 1.2  # the model is rough, and parts take half as much memory again
_MIN_WORDS = 8  # in a sum; vectors do fewer in the time that it takes to store a tile
_MIN_STEP_WORDS = 3  # a step takes the same time however short it is
_MAX_EXTRA_STEPS = 1.25  # what reading the rows where they lie, with no copy, is worth


class Steps(NamedTuple):
    """A run of adjacent words of A, as `number` steps of `words` each."""

    number: int
    words: int

    @classmethod
    def padded(cls, words: int) -> "Steps":
        """Each starts on a cache line. The last may reach past the run, which needs zeros there."""
        return cls(ceil_div(words, SIDE), min(words, SIDE))

    @classmethod
    def exact(cls, words: int) -> "Steps":
        """They read nothing but the run."""
        size = next(size for size in range(SIDE, 0, -1) if words % size == 0)
        return cls(words // size, size)

    @classmethod
    def exact_if_cheap(cls, words: int) -> "Steps":
        exact, padded = cls.exact(words), cls.padded(words)
        return exact if exact.number <= _MAX_EXTRA_STEPS * padded.number else padded

    @property
    def run_words(self) -> int:
        return self.number * self.words


def beats_vectors(words: int, steps: int) -> bool:
    """Whether AMX is the faster way to a sum of so many words, which it takes in so many steps."""
    return words >= max(_MIN_WORDS, _MIN_STEP_WORDS * steps)


def row_pitch(size: int) -> int:
    """The bytes from one staged row of `size` bytes to the next.

    No row crosses more cache lines than it must, and long ones do not crowd a few of the sets.
    """
    if size <= ROW_BYTES:
        return 1 << (size - 1).bit_length()
    lines = ceil_div(size, ROW_BYTES)
    return (lines + (lines % 4 == 0)) * ROW_BYTES


def panel_cycles(rows: int, steps: int, products: int = 1) -> float:
    """The time that so many rows take with one panel of 32 columns, whose weights are not cached.

    `products` is 1, or else the number of products of parts that stand for one of float32.
    """
    step = STEP_CYCLES if products == 1 else products * PARTS_STEP_CYCLES
    multiplying = ceil_div(rows, SIDE) / 2 * (steps * step + TILE_CYCLES)
    parts = {1: 1, 3: 2, 6: 3}[products]
    return math.hypot(multiplying, STREAM_CYCLES * parts * steps * 2 * SIDE * ROW_BYTES)


class LayerSizes(NamedTuple):
    """What a product's time follows from."""

    rows: int
    columns: int
    terms: int  # of each sum
    steps: int  # that AMX takes for them
    split: int  # how many elements of A are split into parts
    slots: int  # that AMX multiplies for the rows

    def cycles_in_parts(self, products: int) -> float:
        panels = ceil_div(self.columns, 2 * SIDE)
        cores = 2 if self.rows <= _SHARED_ROWS else 1
        splitting = cores * SPLIT_CYCLES * self.split / SIDE
        return panels * panel_cycles(self.slots, self.steps, products) + splitting

    def gains_by_parts(self, products: int) -> bool:
        """Whether they are clearly faster than the vectors' multiply-adds."""
        multiplying = self.rows * self.columns * (self.terms + _FMA_EPILOGUE_TERMS) / _FMA_TERMS
        plain = math.hypot(multiplying, STREAM_CYCLES * 4 * self.terms * self.columns)
        return _MIN_PARTS_GAIN * self.cycles_in_parts(products) < plain
