"""Arrays in every layout, each against a page that faults when touched."""

import ctypes
import mmap

import numpy as np
from hypothesis import strategies as st

LAYOUTS = ("channels_last", "plain", "every_other", "reversed")
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded(shape, dtype, at_end):
    """A dense array whose last byte, or first, touches an inaccessible page."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, room + mmap.PAGESIZE):
        assert _mprotect(pages.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - size if at_end else 0)
    return pages[start : start + size].view(dtype).reshape(shape)


def placed(values, layout="plain", at_end=True):
    shape = values.shape
    if layout == "channels_last" and len(shape) > 1:
        array = np.moveaxis(guarded((shape[0], *shape[2:], shape[1]), values.dtype, at_end), -1, 1)
    elif layout == "every_other":
        array = guarded((*shape[:-1], max(2 * shape[-1] - 1, 0)), values.dtype, at_end)[..., ::2]
    else:
        array = guarded(shape, values.dtype, at_end)
        array = np.flip(array) if layout == "reversed" else array
    array[...] = values
    return array


def whole_numbers(shape, dtype="float32", seed=0, most=4):
    """Small enough that every sum of their products is exact."""
    low = 0 if np.dtype(dtype).kind == "u" else -most
    return np.random.default_rng(seed).integers(low, most + 1, shape).astype(dtype)


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@st.composite
def arrays(draw, shape, dtype="float32", layouts=LAYOUTS, most=4):
    values = whole_numbers(shape, dtype, draw(st.integers(0, 99)), most)
    return placed(values, draw(st.sampled_from(layouts)), draw(st.booleans()))


@st.composite
def results(draw, like, layouts=LAYOUTS):
    """An `out` that holds what no right answer does."""
    stale = np.full(like.shape, 101 if like.dtype.kind in "iu" else np.nan, like.dtype)
    return placed(stale, draw(st.sampled_from(layouts)), draw(st.booleans()))


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
