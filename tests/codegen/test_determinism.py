"""The same bits on every run, at every thread count, and for direct sums at every position."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._runtime import threads
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning._choose import forcing

DIGEST = """
import hashlib, sys, numpy as np, dnnlpy as dn
dn.set_num_threads(int(sys.argv[1]))
rng = np.random.default_rng(0)
x, w = rng.standard_normal((3, 48, 30, 30), "f"), rng.standard_normal((64, 48, 3, 3), "f")
y = dn.conv(x, w, algorithm="direct")
a = rng.standard_normal((320, 320), "f")
found = [y, dn.conv(x, w), dn.Convolution(x, w)(x), dn.matmul(a, a), dn.avg_pool(x, 3)]
found += [dn.conv_backward_data(y, w, x.shape), *dn.conv_backward_weights(x, y, w.shape)]
print(hashlib.sha256(b"".join(array.tobytes() for array in found)).hexdigest())
"""


@pytest.fixture
def wide_vectors(monkeypatch):
    """How a layer is cut depends on the vectors' width, so it is the same on every machine."""
    own = dn.Device.target.fget
    wide = property(lambda device: dataclasses.replace(own(device), vector_bytes=64))
    monkeypatch.setattr(dn.Device, "target", wide)


def test_across_thread_counts_and_processes():
    def digest(cores, workers):
        env = os.environ | {"DPCPP_CPU_NUM_CUS": str(cores), "DNNLPY_DEVICE": "cpu"}
        return subprocess.check_output([sys.executable, "-c", DIGEST, str(workers)], env=env)

    assert digest(1, 1) == digest(2, 2) == digest(2, 48)


@pytest.mark.parametrize(("kernel", "groups"), [(3, 1), (1, 1), (3, 2), (3, 12), (3, 48)])
def test_direct_bits_depend_only_on_the_window(device, kernel, groups):
    x, w = normal((4, 48, 21, 23)), normal((48, 48 // groups, kernel, kernel), seed=1)
    options = {"groups": groups, "algorithm": "direct", "device": device}
    whole = dn.conv(x, w, **options)
    part = placed(x[2:3, :, 5:14, 3:20], "channels_last")
    expected = whole[2:3, :, 5 : 15 - kernel, 3 : 21 - kernel]
    assert_same(dn.conv(part, w, **options), expected)
    assert_same(dn.Convolution(part, w, **options)(part), expected)
    padded = dn.conv(x, w, padding=2, **options)
    assert_same(padded[:, :, 2:-2, 2:-2], whole)
    assert_same(padded, dn.conv(np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)]), w, **options))


@pytest.mark.parametrize(("rows", "vectors", "block"), [(4, 3, 7), (2, 1, 1), (7, 4, 512)])
def test_direct_bits_do_not_depend_on_tuning(rows, vectors, block):
    x, w = normal((2, 20, 31, 31)), normal((40, 20, 3, 3), seed=1)
    expected = dn.conv(x, w, padding=1, device="cpu")
    with forcing(Schedule.of("direct", rows=rows, vectors=vectors, block=block)):
        assert_same(dn.conv(x, w, padding=1, device="cpu"), expected)


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_other_vector_widths_and_many_cores(monkeypatch, vector_bytes):
    """The kernels of a larger CPU are plain OpenCL C, so they run on any."""
    x, w = placed(whole_numbers((2, 70, 14, 15)), "channels_last"), whole_numbers((70, 70, 3, 3))
    own = dn.empty(1, "f", device="cpu").device.target
    target = dataclasses.replace(own, vector_bytes=vector_bytes)
    monkeypatch.setattr(threads, "_chosen", 7)
    monkeypatch.setattr(dn.Device, "target", target)
    calls = [
        lambda **on: dn.conv(x, w, algorithm="direct", **on),
        lambda **on: dn.conv(x.astype("int8"), w.astype("int8"), **on),
        lambda **on: dn.conv(x, w[:, :1], groups=70, **on),
        lambda **on: np.rint(dn.conv(x, w, algorithm="winograd", **on)),
        lambda **on: dn.conv_backward_weights(x, x, w.shape, padding=1, **on)[0],
        lambda **on: dn.matmul(w.reshape(630, 70), w.reshape(70, 630), **on),
        lambda **on: dn.max_pool(x, 3, **on),
    ]
    for call in calls:
        assert_same(call(device="cpu"), call(device="reference"))


@pytest.mark.parametrize(
    ("weights", "groups", "algorithm", "dtype"),
    [
        ((250, 256, 3, 3), 1, "direct", "float32"),
        ((250, 256, 3, 3), 1, "winograd", "float32"),
        ((512, 128, 3, 3), 2, "direct", "int8"),
    ],
)
def test_slices_of_panels_change_no_bit(weights, groups, algorithm, dtype, monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx512")  # on AMX, so little work is not sliced
    x = placed((20 * normal((1, 256, 9, 9))).astype(dtype), "channels_last")
    w = (20 * normal(weights, seed=1)).astype(dtype)
    if algorithm == "winograd":
        w[70, 0, 0, 0] = np.inf  # only this channel's vector is computed again
    options = {"padding": 1, "groups": groups, "algorithm": algorithm, "device": "cpu"}
    with threads.exactly(1):
        op = dn.Convolution(x, w, **options)
        expected = op(x)
        whole_panels = op.source
    with threads.exactly(64):
        assert_same(op(x), expected)
        assert op.jobs >= 32
        is_sliced = dn.Convolution(x, w, **options).source != whole_panels
    assert is_sliced


@pytest.mark.parametrize(
    ("src", "weights", "groups", "fewest", "most"),
    [
        ((1, 2048, 7, 7), (512, 2048, 1, 1), 1, 28, 64),
        ((1, 256, 14, 14), (256, 256, 3, 3), 1, 28, 64),
        ((1, 144, 56, 56), (144, 1, 3, 3), 144, 24, 256),
        ((1, 16, 8, 8), (16, 16, 1, 1), 1, 1, 1),  # too small to repay waking a thread
    ],
)
def test_the_work_is_cut_for_the_threads(src, weights, groups, fewest, most):
    spec = dn.Spec(src, "float32", "channels_last")
    op = dn.Convolution(spec, normal(weights), padding="same", groups=groups, device="cpu")
    with threads.exactly(32):
        assert fewest <= op.jobs <= most


def test_a_small_layer_leaves_threads_idle(wide_vectors):
    spec = dn.Spec((1, 512, 14, 14), "float32", "channels_last")
    with threads.exactly(32):
        op = dn.Convolution(spec, normal((512, 1, 3, 3)), padding=1, groups=512, device="cpu")
        (launch,) = op._example_call.plan.launches
        assert 1 < launch.values["workers"] <= op.jobs < 32
