"""How calls share the cores. Most programs here call Python for each step, which watches them."""

import ctypes
import os
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import dnnlpy as dn
from dnnlpy._runtime import arena, discovery, kernels, loader, threads

WORK_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_size_t), ctypes.c_long)
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def restored_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(arena, "_shared", {})


def program(step, workers, steps=1):
    """Each worker calls `step(the run's argument, its arena, the worker)` in each step."""
    device = discovery.resolve("cpu")
    function = WORK_FUNCTION(lambda pointers, worker: step(pointers[0], pointers[1], worker))
    kernel = SimpleNamespace(address=ctypes.cast(function, ctypes.c_void_p).value, held=function)
    launch = (kernel, [0, 1], [0, 0], struct.pack("2q", 0, 0), True, (workers, 1, 1), (1, 1, 1))
    return loader.native().LaunchList(
        device._stream.native, [launch] * steps, 1, [0], arena.Arena(device, 4096, True), False,
        kernels.dispatcher(device),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("limit", "workers", "at_once"), [(1, 1, 1), (3, 1, 3), (8, 2, 4), (5, 3, 1), (3, 3, 3)]
)
def test_as_many_calls_run_at_once_as_the_threads_allow(limit, workers, at_once):
    dn.set_num_threads(limit)
    lock, is_full, at_work, seen = threading.Lock(), threading.Event(), Counter(), []

    def step(run, memory, worker):
        with lock:
            at_work[run, memory, worker] += 1
            seen.append(list(at_work.elements()))
            if len({each[0] for each in seen[-1]}) >= at_once:
                is_full.set()
        if worker == 0:  # a helper must go on, to give way to a caller
            is_full.wait(0.2)
        time.sleep(0.001)
        with lock:
            at_work[run, memory, worker] -= 1

    launches = program(step, workers, steps=3)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda run: launches.run([run], True), range(1, 41)))
    assert {run for each in seen for run, _, _ in each} == set(range(1, 41))
    assert max(len({run for run, _, _ in each}) for each in seen) == at_once
    for each in seen:
        runs, arenas, _ = map(set, zip(*each, strict=True))
        assert len(set(each)) == len(each) <= limit and len(arenas) == len(runs)
    (shared,) = arena._shared.values()
    assert at_once <= len(list(shared.spares)) <= limit


@needs_two_cores
def test_the_caller_starts_at_once_and_a_helper_joins_it():
    dn.set_num_threads(2)
    both, by_worker = threading.Barrier(2, timeout=20), {}

    def step(run, memory, worker):
        by_worker[worker] = threading.get_ident()
        both.wait()

    program(step, workers=2).run([0], True)
    assert by_worker[0] == threading.get_ident() != by_worker[1]


@needs_two_cores
def test_a_call_that_nobody_waits_for_is_queued_unless_it_was_short():
    dn.set_num_threads(1)
    may_end, ran_on = threading.Event(), []

    def step(is_long, memory, worker):
        if is_long:
            may_end.wait(20)
        ran_on.append(threading.get_ident())

    launches = program(step, workers=1)
    launches.run([1], False)
    launches.run([0], False)
    assert not ran_on
    may_end.set()
    for _ in range(100):  # a busy machine may make any one of them long
        dn.synchronize()
        ran_on.clear()
        launches.run([0], False)
        if ran_on == [threading.get_ident()]:
            return
    pytest.fail("a short call never ran at once")


def test_idle_threads_sleep_and_leave_the_device_to_others(python):
    script = """
    import threading, time, numpy as np, dnnlpy as dn, dpctl.memory
    a = np.ones((320, 320), "float32")
    op = dn.Matmul(a, a, device="cpu")
    for count in (dn.get_num_threads(), 1):
        dn.set_num_threads(count)
        for _ in range(50):
            op(a)
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.02

    def forever():
        while True:
            op(a)

    dn.set_num_threads(64)
    threading.Thread(target=forever, daemon=True).start()
    memory = dpctl.memory.MemoryUSMShared(2**20, queue=dpctl.SyclQueue("cpu"))
    for value in range(10):
        memory.memset(value)
        assert memory.tobytes()[-1] == value
    """
    assert python(script).stderr == ""


CHANGING_SIZES = """
    import sys, time, numpy as np, dnnlpy as dn
    from concurrent.futures import ThreadPoolExecutor
    random = np.random.default_rng(0)
    weights = random.standard_normal((64, 64), np.float32) / 8

    def layers(x):
        for _ in range(4):
            x = dn.softmax(x @ weights, axis=1) + x
        return x

    models = [dn.compile(layers, device="cpu", threads=count) for count in (1, None)]
    inputs = [random.standard_normal((rows, 64), np.float32) for rows in range(200, 2000, 29)]
    for x in inputs[:2] * 2:  # so that the rows are free
        for model in models:
            model(x)
    expected = [models[0](x).tobytes() for x in inputs]
    sys.setswitchinterval(1e-5)

    def calls(seed, seconds):
        picks, end = np.random.default_rng(seed), time.monotonic() + seconds
        while time.monotonic() < end:
            i, model, kind, repeats = picks.integers([len(inputs), 2, 8, 3])
            x = inputs[i] if kind else dn.asarray(inputs[i], device="cpu")
            for _ in range(1 + repeats):
                assert np.asarray(models[model](x)).tobytes() == expected[i]

    with ThreadPoolExecutor(8) as pool:
        for share in (0.4, 0.6):
            list(pool.map(calls, range(8), [share * {seconds}] * 8))
            print(int(open("/proc/self/statm").read().split()[1]) * 4096)
"""


@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_eight_threads_with_changing_sizes_get_one_threads_bits_in_flat_memory(python, seconds):
    before, after = map(int, python(CHANGING_SIZES.format(seconds=seconds)).stdout.split())
    assert after - before < 2**24
