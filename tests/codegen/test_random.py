"""Random numbers: the published answers, the distributions, and the same bits on any device."""

import numpy as np
import pytest
import scipy.stats
from tolerances import F32_NORM

import dnnlpy as dn
from dnnlpy._primitives.dispatch import call
from dnnlpy._problems.random import Random
from dnnlpy._reference.random import normal_pair, philox

KEY = np.array([-123456789012345, 2**62 + 7])


def drawn(count, dtype, *options, key=KEY, device="reference"):
    return call(Random(count, np.dtype(dtype), *options), {"src": key}, None, device, key)


@pytest.mark.parametrize(
    ("bits", "words"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_answers_that_its_authors_publish(bits, words):
    counter = np.array([bits], np.uint64)
    assert [word.item() for word in philox(bits, counter, counter)] == words


def test_a_normal_pair_is_box_and_mullers():
    words = np.random.default_rng(0).integers(0, 2**32, (2, 5000), np.uint32)
    words[0, :40] >>= np.arange(40, dtype=np.uint32)
    uniform = ((words[0] >> 1).astype(np.float32) + 0.5).astype(float) / 2**31
    radius, angle = np.sqrt(-2 * np.log(uniform)), ((words[1] >> 8) / 2**24 - 0.5) * np.pi
    expected = radius * np.sin(angle), radius * np.cos(angle) * np.where(words[1] & 1, -1, 1)
    np.testing.assert_allclose(normal_pair(*words), expected, rtol=0, atol=F32_NORM)


@pytest.mark.parametrize(
    ("options", "law"),
    [(("normal", 3, 2), scipy.stats.norm(3, 2)), (("uniform", -1, 4), scipy.stats.uniform(-1, 5))],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_distributions(dtype, options, law):
    x = drawn(200_000, dtype, *options)
    assert scipy.stats.kstest(x, law.cdf).pvalue > 0.001
    others = [np.roll(x, lag) for lag in (1, 16, 32, 48, 64)]
    others += [drawn(x.size, dtype, *options, key=KEY + step) for step in ([1, 0], [0, 1])]
    assert np.abs(np.corrcoef(x, others)[0, 1:]).max() < 4 / x.size**0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_uniform_number_is_rounded_up_to_the_end(dtype):
    x = drawn(50_000, dtype, "uniform")
    assert x.max() == np.nextafter(*np.array([1, 0], x.dtype))


@pytest.mark.parametrize("arch", [None, "unknown"])
@pytest.mark.parametrize(
    ("dtype", "distribution"),
    [("float32", "normal"), ("float16", "uniform"), ("float64", "uniform")],
)
def test_the_kernels_give_the_bits_of_the_reference(device, monkeypatch, arch, dtype, distribution):
    if arch:
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    expected = drawn(30_011, dtype, distribution, 0.3, 1.7)
    threads = dn.get_num_threads()
    try:
        for count, used in [(30_011, threads), (30_011, 1), (21, threads)]:
            dn.set_num_threads(used)
            found = drawn(count, dtype, distribution, 0.3, 1.7, device=device)
            assert found.tobytes() == expected[:count].tobytes()
    finally:
        dn.set_num_threads(threads)
