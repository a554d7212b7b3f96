"""A call of one worker runs on the thread that makes it, with no launch."""

import ctypes
import ctypes.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dnnlpy as dn

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
FE_UPWARD = 0x800


def layers(x):
    for _ in range(4):
        x = dn.softmax(x @ WEIGHTS, axis=1) + x
    return x


def test_calls_side_by_side_keep_their_temporaries_apart():
    model = dn.compile(layers, device="cpu", threads=1)
    inputs = list(np.random.default_rng(1).standard_normal((4, 900, 64), np.float32))
    expected = [dn.compile(layers, device="cpu")(x).tobytes() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: model(x).tobytes(), inputs * 50)) == expected * 50


def test_the_callers_rounding_mode_changes_no_result_and_is_kept():
    model = dn.compile(layers, device="cpu", threads=1)
    x = np.random.default_rng(1).standard_normal((900, 64), np.float32)
    expected = model(x)
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    libm.fesetround(FE_UPWARD)
    try:
        found, rounded_up = model(x), np.float32(1) + np.float32(1e-20)
    finally:
        libm.fesetround(0)
    assert rounded_up > 1 and found.tobytes() == expected.tobytes()


def test_it_waits_for_queued_work_on_its_inputs():
    model = dn.compile(lambda host, queued: host + queued, device="cpu", threads=1)
    ones = dn.asarray(np.ones((600, 600), np.float32), device="cpu")
    for _ in range(5):
        assert (model(np.float32(1), dn.matmul(ones, ones)) == 601).all()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_wrong_number_of_threads(threads):
    with pytest.raises((ValueError, TypeError), match="threads"):
        dn.compile(layers, threads=threads)
