"""The rows of a product on AMX, in *bands* of 16 that are evenly spaced in memory.

One instruction loads a band where it lies. A *slot* is one of its 16 places. A slot that holds no
row is multiplied all the same, so it must be readable memory, and its sums are never used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from ....ir import _dsl as ir
from ..shared.source import Source
from .registers import ROW_BYTES, SIDE

NO_LIMIT = 2**62  # in place of the last offset at which a band may start


def address_of(k: ir.Builder, buffer: ir.Buffer) -> ir.Expr:
    """As a number, so that a kernel can choose between two buffers as it runs."""
    return k.let("origin", ir.call("dn_address", ir.address(buffer, 0), pure=False))


def choose_place(k: ir.Builder, source: Source, patch: ir.Buffer) -> tuple[ir.Expr, ir.Expr]:
    """Whether to read the source in place, and the address of the buffer that is then read.

    The plan allows it by the argument "in_place". Only the kernel knows the source's alignment.
    """
    if not source.is_ready(patch.scalar):
        return ir.FALSE, address_of(k, patch)
    own = address_of(k, source.access.bind(k)[0])
    suits = ir.equal(own & (ROW_BYTES - 1), 0) | ir.equal(k.argument("needs_alignment"), 0)
    in_place = k.let("in_place", ir.unequal(k.argument("in_place"), 0) & suits)
    return in_place, k.let("origin", ir.select(in_place, own, address_of(k, patch)))


class Rows(Protocol):
    """Offsets are in elements of A."""

    @property
    def bands(self) -> ir.Expr: ...

    @property
    def spacing(self) -> ir.Expr:
        """Between two slots of a band."""

    def start(self, band: ir.Expr) -> ir.Expr:
        """Where its first slot lies."""

    def first(self, band: ir.Expr) -> ir.Expr:
        """The number of its first row. For the two bands after the last, the number of rows."""

    def slot(self, row: ir.Expr) -> ir.Expr:
        """Its place among the 32 of an even band and the following one."""


class EvenRows(NamedTuple):
    """`length` rows with no empty slot between them, in memory that has room for a whole band."""

    length: ir.Expr
    spacing: ir.Expr
    band_start: Callable[[ir.Expr], ir.Expr]

    @property
    def bands(self) -> ir.Expr:
        return ir.ceil_div(self.length, SIDE)

    def start(self, band: ir.Expr) -> ir.Expr:
        return self.band_start(band)

    def first(self, band: ir.Expr) -> ir.Expr:
        return ir.minimum(band * SIDE, self.length)

    def slot(self, row: ir.Expr) -> ir.Expr:
        return row & (2 * SIDE - 1)


class ListedRows:
    """Up to `capacity` rows in stretches that lie anywhere, such as the lines of an image.

    A band goes on into the next stretch if that starts on one of its slots. So any layout is right,
    and one whose lines follow each other at a multiple of the spacing wastes few slots.
    """

    def __init__(self, k: ir.Builder, capacity: int) -> None:
        self._k = k
        self._starts = k.allocate("band_starts", ir.Scalar.S64, capacity)
        self._firsts = k.allocate("band_firsts", ir.Scalar.S16, capacity + 2)
        self._slots = k.allocate("slots", ir.Scalar.U8, capacity)
        self._used = k.mutable("used_slots", 0)
        self._following = k.mutable("following", 0)  # where the next slot of the last band lies
        self.length = k.mutable("listed_rows", 0)
        self.spacing = k.mutable("spacing", 1)

    @property
    def bands(self) -> ir.Expr:
        return ir.ceil_div(self._used, SIDE)

    def start(self, band: ir.Expr) -> ir.Expr:
        return ir.load(self._starts, band)

    def first(self, band: ir.Expr) -> ir.Expr:
        return ir.cast(ir.load(self._firsts, band), ir.Scalar.S64)

    def slot(self, row: ir.Expr) -> ir.Expr:
        return ir.cast(ir.load(self._slots, row), ir.Scalar.S64)

    @contextmanager
    def listing(self, spacing: ir.Expr) -> Iterator[None]:
        """Forgets all rows. The block lists new ones, with a `spacing` above 0."""
        k = self._k
        k.assign(self.spacing, spacing)
        k.assign(self._used, 0)
        k.assign(self.length, 0)
        yield
        for band in range(2):
            k.store(self._firsts, self.bands + band, ir.cast(self.length, ir.Scalar.S16))

    @contextmanager
    def stretch(
        self, start: ir.Expr, length: ir.Expr, last_start: ir.Expr
    ) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Loops over `length` more rows. Gives each one's number, and its number in the stretch.

        A band that would start past `last_start` is moved back there, so that it stays inside A.
        Its rows must then lie on the slots that follow from there.
        """
        k = self._k
        used, spacing = self._used, self.spacing
        gap = k.let("gap", start - self._following)
        skipped = k.let("skipped", gap // spacing)
        free = k.let("free_slots", -used & (SIDE - 1))
        goes_on = (gap >= 0) & ir.equal(skipped * spacing, gap) & (skipped < free)
        k.assign(used, used + ir.select(goes_on, skipped, free))
        with k.loop("x", length) as x:
            row = k.let("row", self.length)
            with k.when(ir.equal(used & (SIDE - 1), 0)):
                at = k.let("at", start + x * spacing)
                k.store(self._starts, used // SIDE, ir.minimum(at, last_start))
                k.store(self._firsts, used // SIDE, ir.cast(row, ir.Scalar.S16))
                with k.when(at > last_start):
                    k.assign(used, used + (at - last_start) // spacing)
            k.store(self._slots, row, ir.cast(used & (2 * SIDE - 1), ir.Scalar.U8))
            yield row, x
            k.assign(used, used + 1)
            k.assign(self.length, row + 1)
        k.assign(self._following, start + length * spacing)
