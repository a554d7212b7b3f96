"""The ways to multiply one group of a row by codes: in floats, or with the row rounded to bytes.

A group's products are summed from zero, then scaled and added to the totals. Every kernel does
that in the same order, so a row's result does not depend on how many rows there are.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....ir import _dsl as ir
from ..._instructions import ADD_PAIRS, WIDEN_PAIRS, Instruction
from ..._quantized import PackedMatrix

F32, S32 = ir.Scalar.F32, ir.Scalar.S32
_QUAD = 4  # the bytes of a word
_LARGEST_BYTE = 127
_LEAST_RANGE = 2.0**-120  # its reciprocal, times the largest byte, is finite
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B40_0000  # adding it leaves an integer in the low bits


@dataclass(frozen=True)
class Arithmetic(abc.ABC):
    """A step multiplies one staged word of a row by `digits` unpacked words of each column."""

    matrix: PackedMatrix
    lanes: int

    @property
    @abc.abstractmethod
    def scalar(self) -> ir.Scalar:
        """The type of staged words, of unpacked words and of a group's sums."""

    @property
    @abc.abstractmethod
    def steps(self) -> int:
        """How many a group takes."""

    @property
    @abc.abstractmethod
    def tile_rows(self) -> int:
        """How many rows of two vectors of sums the registers hold."""

    @property
    def digits(self) -> int:
        return 1

    @property
    def staged_words(self) -> int:
        """The size of one group of a row."""
        return self.steps

    @abc.abstractmethod
    def stage(self, k: ir.Builder, parts: Sequence[ir.Expr], to: ir.Buffer, at: ir.Expr) -> None:
        """Stores a group of a row, which is given as vectors of floats."""

    @abc.abstractmethod
    def unpack(self, words: ir.Expr, zero: ir.Expr) -> list[list[ir.Expr]]:
        """The digits of each step that these packed words hold."""

    @abc.abstractmethod
    def multiply_add(self, a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr: ...

    @abc.abstractmethod
    def unscaled(
        self, sums: Sequence[ir.Expr], zero: ir.Expr, staged: ir.Buffer, at: ir.Expr
    ) -> ir.Expr:
        """From each digit's sums, the group's products with `code - zero`, as floats."""


@dataclass(frozen=True)
class InFloats(Arithmetic):
    @property
    def scalar(self) -> ir.Scalar:
        return F32

    @property
    def steps(self) -> int:
        return self.matrix.packing.group

    @property
    def tile_rows(self) -> int:
        return 6 if self.lanes == 8 else 12

    def stage(self, k: ir.Builder, parts: Sequence[ir.Expr], to: ir.Buffer, at: ir.Expr) -> None:
        for i, part in enumerate(parts):
            k.store(to, at + i * part.type.lanes, part)

    def unpack(self, words: ir.Expr, zero: ir.Expr) -> list[list[ir.Expr]]:
        return [[code - zero] for code in self.matrix.codes(words)]

    def multiply_add(self, a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr:
        return ir.fma(a, b, sums)

    def unscaled(
        self, sums: Sequence[ir.Expr], zero: ir.Expr, staged: ir.Buffer, at: ir.Expr
    ) -> ir.Expr:
        return sums[0]


@dataclass(frozen=True)
class InBytes(Arithmetic):
    """The codes are the instruction's unsigned operand, and the row is its signed one.

    A staged group is its bytes, their scale, and the sum of the values that they stand for. That
    sum is already multiplied by the zero point, if all blocks have the same one.
    """

    instruction: Instruction

    @property
    def scalar(self) -> ir.Scalar:
        return S32

    @property
    def steps(self) -> int:
        return self.matrix.packing.group // _QUAD

    @property
    def tile_rows(self) -> int:
        return (4 if self.lanes == 8 else 8) // self.digits

    @property
    def staged_words(self) -> int:
        return self.steps + 2

    def stage(self, k: ir.Builder, parts: Sequence[ir.Expr], to: ir.Buffer, at: ir.Expr) -> None:
        packing, lanes = self.matrix.packing, parts[0].type.lanes
        as_integers = ir.Type(S32, lanes)
        # As integers, magnitudes keep their order. A NaN is the largest, and reaches the scale.
        magnitudes = [ir.bitcast(part, as_integers) & 0x7FFF_FFFF for part in parts]
        largest = k.let("largest", ir.bitcast(across(k, ir.maximum, magnitudes), ir.Type(F32)))
        largest = k.let("range", ir.select(largest < _LEAST_RANGE, _LEAST_RANGE, largest))
        inverse = k.let("inverse", _LARGEST_BYTE / largest)
        # One mask takes every second code of 4 bits from a word, so the bytes go in that order.
        fields = 8 // packing.bits
        order = sorted(range(lanes), key=lambda i: (i // packing.per_word, i % fields))
        rounded = []
        for i, part in enumerate(parts):
            low_bits = ir.bitcast(ir.fma(part, inverse, _ROUNDER), as_integers)
            rounded.append(k.let("rounded", low_bits - _ROUNDER_BITS))
            quads = ir.shuffle(k.let("bytes", ir.cast(rounded[-1], ir.Scalar.S8)), *order)
            k.store(to, at + i * lanes // _QUAD, ir.bitcast(quads, ir.Type(S32, lanes // _QUAD)))
        scale = k.let("scale", largest * (1 / _LARGEST_BYTE))
        total = ir.cast(across(k, ir.Expr.__add__, rounded), F32) * scale
        share = total * (-1 if self.matrix.zeros else -packing.middle)
        for i, factor in enumerate((scale, share)):
            k.store(to, at + self.steps + i, ir.bitcast(factor, ir.Type(S32)))

    def unpack(self, words: ir.Expr, zero: ir.Expr) -> list[list[ir.Expr]]:
        bits, signed = self.matrix.packing.bits // self.digits, ir.Type(S32, self.lanes)
        mask = (2**bits - 1) * 0x0101_0101
        fields = [ir.bitcast((words // 2**shift) & mask, signed) for shift in range(0, 8, bits)]
        return [fields[i : i + self.digits] for i in range(0, len(fields), self.digits)]

    def multiply_add(self, a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr:
        return self.instruction(b, a, sums)

    def unscaled(
        self, sums: Sequence[ir.Expr], zero: ir.Expr, staged: ir.Buffer, at: ir.Expr
    ) -> ir.Expr:
        scale, share = (
            ir.bitcast(ir.load(staged, at + self.steps + i), ir.Type(F32)) for i in range(2)
        )
        products = ir.cast(self._whole(sums), F32)
        return ir.fma(products, scale, share * zero if self.matrix.zeros else share)

    def _whole(self, sums: Sequence[ir.Expr]) -> ir.Expr:
        return sums[0]


@dataclass(frozen=True)
class InBytePairs(InBytes):
    """For AVX2, which adds products of bytes in 16 bits.

    Those hold half a group's products with codes of 4 bits: 16 * 15 * 127 is 30,480. A code of 8
    bits is taken as two such digits.
    """

    @property
    def digits(self) -> int:
        return -(-self.matrix.packing.bits // 4)

    def multiply_add(self, a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr:
        return ir.call(ADD_PAIRS, b, a, sums)

    def _whole(self, sums: Sequence[ir.Expr]) -> ir.Expr:
        weights = (ir.Const(16**digit, ir.Type(S32)) for digit in range(self.digits))
        widened = (ir.call(WIDEN_PAIRS, *pair) for pair in zip(sums, weights, strict=True))
        return functools.reduce(ir.Expr.__add__, widened)


def across(
    k: ir.Builder, combine: Callable[[ir.Expr, ir.Expr], ir.Expr], parts: Sequence[ir.Expr]
) -> ir.Expr:
    """Combines all lanes of all the vectors."""
    value = k.let("lanes", functools.reduce(combine, parts))
    while (half := value.type.lanes // 2) > 0:
        halves = (ir.shuffle(value, *range(first, first + half)) for first in (0, half))
        value = k.let("lanes", combine(*halves))
    return value
