"""A call gives what it would give with empty caches, whatever calls came before it."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_layer import BIAS, W, X, channels_last

import dnnlpy as dn
from dnnlpy._primitives import dispatch, options
from dnnlpy._primitives.calls import CallCache
from dnnlpy._runtime import arena

pytestmark = pytest.mark.usefixtures("on_device")

BYTES = np.uint8([[[1, 2, 4, 7]]])
ZEROS = np.full((1, 1, 4), -0.0, "float32")
MATRICES = np.ones((2, 3, 3), "float32")


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, "uint8"), 1)
    moved[...] = array
    return moved


def with_environment(variables):
    with mock.patch.dict(os.environ, variables):
        return dn.conv(X, W, BIAS, padding=1)


def in_place(shift):
    memory = np.arange(16, dtype="float32").reshape(1, 1, 16)
    return dn.max_pool(memory[..., :4], 1, out=memory[..., shift : shift + 4])


# Each is a call of one argument, and values for it that `==` or a careless key would confuse.
FAMILIES = [
    (lambda t: dn.avg_pool(BYTES, 2, dtype=t), [None, "float64", np.dtype("f8"), float, 0, False]),
    (lambda n: dn.avg_pool(BYTES, n), [1, True, 1.0, (1,), (True,), (1.0,), [1], np.int8(1), 2]),
    (lambda flag: dn.avg_pool(BYTES, 3, ceil_mode=flag), [False, 0, 0.0, None, True, 1, 1.0]),
    (lambda b: dn.max_pool(ZEROS, 1, post_ops=[dn.post.linear(1, b)]), [0.0, -0.0, 0, False, 1]),
    (lambda a: dn.max_pool(ZEROS, 1, post_ops=[dn.post.linear(a, -0.0)]), [0.0, -0.0]),
    (lambda alpha: dn.brgemm(MATRICES, MATRICES, alpha=alpha), [0.0, -0.0, 0, np.float32(-0.0)]),
    (
        lambda make: dn.conv(make(X.copy()), W, BIAS, padding=1),
        [np.asarray, dn.asarray, unaligned, read_only, channels_last, lambda x: x.astype(">f4")],
    ),
    (
        lambda make: dn.conv(X, W, BIAS, padding=1, out=make(X.copy())),
        [np.asarray, dn.asarray, unaligned, read_only, lambda y: (y,), lambda y: y.view("u4")],
    ),
    (in_place, [0, 1, 8]),
    (
        with_environment,
        [{}, {"DNNLPY_DEVICE": "reference"}, {"DNNLPY_DEVICE": "none"}, {"DNNLPY_ARCH": "none"}],
    ),
]
CALLS = [(call, value) for call, values in FAMILIES for value in values]


def outcome(call, value):
    try:
        result = call(value)
    except (TypeError, ValueError, dn.DeviceError) as error:
        return type(error), str(error)
    host = np.asarray(result)
    return type(result), host.dtype.name, host.shape, host.strides, host.tobytes()


def forget():
    dispatch._calls = CallCache(dispatch.MAX_FUNCTION_CALLS)
    for parser in vars(options).values():
        getattr(getattr(parser, "__wrapped__", None), "cache_clear", lambda: None)()


@pytest.fixture
def alone(on_device):
    """What each call gives with empty caches."""
    outcomes = []
    for call in CALLS:
        forget()
        outcomes.append(outcome(*call))
    return outcomes


def test_any_two_calls_of_a_family(alone):
    for i, j in itertools.permutations(range(len(CALLS)), 2):
        if CALLS[i][0] is CALLS[j][0]:
            forget()
            order = (i, i, i, j, j, j, i)  # the third of a kind takes a shortcut
            found = [outcome(*CALLS[n]) for n in order]
            assert found == [alone[n] for n in order], (CALLS[i][1], CALLS[j][1])


@settings(max_examples=60)
@given(order=st.lists(st.integers(0, len(CALLS) - 1), min_size=10, max_size=60))
def test_any_sequence_of_calls(alone, order):
    forget()
    assert [outcome(*CALLS[i]) for i in order] == [alone[i] for i in order]


def test_what_earlier_calls_left_in_the_arena_is_never_read():
    x = np.random.default_rng(0).standard_normal((1, 64, 15, 13), "float32")
    w = x.reshape(-1)[: 37 * 9 * 32].reshape(37, 32, 3, 3)
    calls = [
        lambda: dn.conv(x[:, :32], w, padding=1),
        lambda: dn.conv(X, W, BIAS, padding=1),
        lambda: dn.brgemm(MATRICES, MATRICES, alpha=0.5),
    ]
    for call in calls:
        expected = call()
        held = [array for each in arena._shared.values() for array in (each.array, *each.spares)]
        arenas = [array for array in held if array is not None]
        assert arenas
        for array in arenas:
            nans = np.full(array.size, 0xFF, "uint8")
            array.device._stream.copy(array._pointer, nans.ctypes.data, nans.size)
        assert call().tobytes() == expected.tobytes()


def test_an_empty_example_fixes_the_algorithm_as_any_other_does():
    random = np.random.default_rng(0)
    w, x = random.standard_normal((64, 64, 3, 3), "f"), random.standard_normal((1, 64, 48, 48), "f")
    fresh, used = (dn.Convolution(x[:0], w, padding=1) for _ in range(2))
    used(x[..., :1, :1])
    assert used(x).tobytes() == fresh(x).tobytes()
