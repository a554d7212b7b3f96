"""The CPU device's number of workers."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dnnlpy as dn
from dnnlpy._primitives import dispatch
from dnnlpy._primitives.calls import CallCache
from dnnlpy._runtime import machine, threads

VARIABLES = ("DNNLPY_NUM_THREADS", "DPCPP_CPU_NUM_CUS", "OMP_NUM_THREADS")
RANDOM = np.random.default_rng(0)
A = RANDOM.standard_normal((320, 320), "float32")


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.delitem(sys.modules, "distributed", raising=False)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    threads._default.cache_clear()
    yield
    threads._default.cache_clear()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (("3", "4", "5"), 3),
        (("", "4", "5"), 4),
        (("", "", "5,2"), 5),
        (("", "", "1"), 1),
        (("", "0", "many"), 77),
    ],
)
def test_the_order_of_the_defaults(monkeypatch, values, expected):
    monkeypatch.setattr(machine, "usable_cores", lambda: 77)
    for name, value in zip(VARIABLES, values, strict=True):
        monkeypatch.setenv(name, value)
    assert dn.get_num_threads() == expected
    dn.set_num_threads(9)
    assert dn.get_num_threads() == 9


def test_a_bad_count_is_refused(monkeypatch):
    for n, error in ((0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)):
        with pytest.raises(error, match="n must be"):
            dn.set_num_threads(n)
    monkeypatch.setenv("DNNLPY_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="DNNLPY_NUM_THREADS is '0'"):
        dn.get_num_threads()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("2:cpu,cpuacct:/out", {"cpu/cpu.cfs_quota_us": "40", "cpu/cpu.cfs_period_us": "10"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 16),
    ],
)
def test_affinity_and_quota(monkeypatch, tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert dn.get_num_threads() == expected


def test_dask_ignores_one_openmp_thread(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 77)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with threads.in_dask_task():
        assert dn.get_num_threads() == 77
    assert dn.get_num_threads() == 1
    threads._default.cache_clear()
    worker = SimpleNamespace(Worker=SimpleNamespace(_instances={"one"}))
    monkeypatch.setitem(sys.modules, "distributed", worker)
    assert dn.get_num_threads() == 77


def test_a_cap_holds_for_its_own_thread():
    dn.set_num_threads(4)
    with threads.at_most(3), threads.at_most(8), ThreadPoolExecutor(1) as pool:
        assert (dn.get_num_threads(), pool.submit(dn.get_num_threads).result()) == (3, 4)


def test_objects_and_remembered_calls_follow_it_and_keep_their_bits(monkeypatch):
    monkeypatch.setattr(dispatch, "_calls", CallCache(8))
    x = RANDOM.standard_normal((1, 64, 48, 48), "float32")
    w = RANDOM.standard_normal((64, 64, 3, 3), "float32")
    dn.set_num_threads(1)
    product, layer = dn.Matmul(A, A, device="cpu"), dn.Convolution(x, w, padding=1, device="cpu")
    calls = [
        (lambda: product(A), product._calls),
        (lambda: layer(x), layer._calls),
        (lambda: dn.matmul(A, A, device="cpu"), dispatch._calls),
    ]
    expected = [call().tobytes() for call, _ in calls]
    for n in (2, 3):
        dn.set_num_threads(n)
        assert [call().tobytes() for call, _ in calls] == expected
        for _, cache in calls:
            latest = [*cache._calls.values()][-1]
            assert max(launch.groups[0] for launch in latest.plan.launches) == n
        assert min(product.jobs, layer.jobs) >= n
    dn.set_num_threads(10**6)
    assert [call().tobytes() for call, _ in calls] == expected


def test_one_thread_uses_one_core(python):
    script = """
    import time, numpy as np, dnnlpy as dn
    a = np.ones((320, 320), "float32")
    op = dn.Matmul(a, a, device="cpu")
    op(a)
    dn.set_num_threads(1)
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(1500):
        op(a)
    print((time.process_time() - cpu) / (time.perf_counter() - wall))
    """
    assert float(python(script).stdout) < 1.3


def test_a_cpu_without_fma_is_warned_of_once(python):
    script = """
    import warnings, dnnlpy as dn
    from dnnlpy._runtime import machine
    if {patched}:
        machine.cpu_features = lambda: "flags : sse2 avx fma4"
    warnings.simplefilter("always")
    for _ in range(2):
        dn.Pooling(dn.Spec((0, 1, 4), "float32"), "max", 2, device="cpu")
    """
    cases = [(True, None, 1), (False, "corei7-avx", 1), (False, "core-avx2", 0)]
    for patched, arch, warned in cases:
        done = python(script.format(patched=patched), CL_CONFIG_CPU_TARGET_ARCH=arch)
        assert done.stderr.count("script.py:8: RuntimeWarning: the CPU device has no FMA") == warned
