"""Maps a CPU kernel's machine code into the process, straight from the runtime's binary.

The dispatcher only needs the address of a kernel's work function. The runtime takes 10 ms and a
megabyte to give that, since it parses the binary's intermediate code twice and sets up a compiler.
Yet the binary also holds a finished ELF object, which lacks nothing but a few addresses.
"""

import ctypes
import functools
import mmap
import struct
from typing import NamedTuple

from . import loader

_OBJECT_SECTION = b".ocl.obj"
_RELOCATABLE_X86_64 = struct.pack("<HH", 1, 62)  # an ELF header's type and machine
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # a section's flags
_ABSOLUTE_64 = 1  # the one kind of relocation that the runtime's code model has
_FROM_LIBC = ("memcpy", "memmove", "memset")


class WorkFunction(NamedTuple):
    address: int
    owner: object  # of the code's memory


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int  # 0 if another library defines it
    offset: int
    size: int


class _Elf:
    def __init__(self, image: bytes) -> None:
        if not image.startswith(b"\x7fELF\x02\x01"):
            raise ValueError("not a little-endian ELF file of 64 bits")
        table, count, self._names = struct.unpack_from("<Q12xHH", image, 40)
        rows = struct.iter_unpack("<IIQQQQIIQQ", image[table : table + 64 * count])
        self.sections = list(map(_Section._make, rows))
        self._image = image

    def content(self, section: _Section) -> bytes:
        return self._image[section.offset : section.offset + section.size]

    def text(self, table: int, offset: int) -> bytes:
        start = self.sections[table].offset + offset
        return self._image[start : self._image.index(0, start)]

    def named(self, name: bytes) -> bytes:
        (section,) = (each for each in self.sections if self.text(self._names, each.name) == name)
        return self.content(section)


def mapped(binary: bytes, name: str) -> WorkFunction | None:
    """None if the binary has anything that is not understood here. Then the runtime loads it."""
    try:
        return _mapped(_Elf(binary).named(_OBJECT_SECTION), name.encode())
    except (ValueError, LookupError, AttributeError, OSError, struct.error):
        return None


def _mapped(image: bytes, name: bytes) -> WorkFunction:
    if image[16:20] != _RELOCATABLE_X86_64:
        raise ValueError("not an object for x86-64")
    elf = _Elf(image)
    starts, size = _layout(elf)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for number, start in starts.items():
        memory[start : start + elf.sections[number].size] = elf.content(elf.sections[number])

    (table,) = (section for section in elf.sections if section.kind == _SYMTAB)
    symbols = list(map(_Symbol._make, struct.iter_unpack("<IBBHQQ", elf.content(table))))

    def address_of(symbol: _Symbol) -> int:
        if symbol.section:
            return base + starts[symbol.section] + symbol.offset
        return _outside(elf.text(table.link, symbol.name).decode())

    for section in elf.sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", elf.content(section)):
                if kind != _ABSOLUTE_64:
                    raise ValueError(f"a relocation of kind {kind}")
                address = address_of(symbols[symbol]) + addend
                struct.pack_into("<Q", memory, starts[section.info] + offset, address)
    span = ctypes.c_void_p(base), ctypes.c_size_t(size)
    if _libc().mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError("the memory may not be run")
    (function,) = (each for each in symbols if elf.text(table.link, each.name) == name)
    return WorkFunction(address_of(function), memory)


def _layout(elf: _Elf) -> tuple[dict[int, int], int]:
    """Where each section of code or constants starts, by its number, and where the last ends."""
    starts, end = {}, 0
    for number, section in enumerate(elf.sections):
        if section.flags & _LOADED and section.size:
            if section.kind != _PROGBITS or section.flags & _WRITTEN:
                raise ValueError("a section that is neither code nor constants")
            starts[number] = end + -end % max(section.alignment, 64)
            end = starts[number] + section.size
    return starts, end


@functools.cache
def _outside(name: str) -> int:
    """The address of a function of the C library, or of the runtime's mathematical one."""
    if name in _FROM_LIBC:
        library = _libc()
    elif name.startswith("__ocl_svml_") and loader.CPU_RUNTIME:
        family = name.split("_")[4]  # of CPUs
        library = ctypes.CDLL(str(loader.CPU_RUNTIME.with_name(f"libocl_svml_{family}.so")))
    else:
        raise LookupError(f"only the runtime knows {name}")
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
