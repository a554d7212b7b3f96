"""Takes the pages that the CPU runtime has read only to start out of the process's resident set.

The initialisers of its two copies of LLVM touch 85 MB of their files. A process that finds its
kernels on disk needs little of that again. Linux maps a page back in when it is next read.
"""

import ctypes
import mmap
import re
from pathlib import Path

# A library's read-only mapping, and how much of it is anonymous.
_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-[-x]p .*/lib(?:intelocl|common_clang)\.so.*\n"
    rb"(?:[A-Z].*\n)*?Anonymous: +(\d+) kB$",
    re.MULTILINE,
)


def release() -> None:
    try:
        mappings = _MAPPING.findall(Path("/proc/self/smaps").read_bytes())
    except OSError:
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for start, end, anonymous in mappings:
        # Anonymous pages differ from the file, as after a relocation, and would be lost.
        if not int(anonymous):
            advise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)
