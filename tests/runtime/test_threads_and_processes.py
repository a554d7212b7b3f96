import gc
import multiprocessing
import operator
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved, ints

import dnnlpy as dn
from dnnlpy._runtime import kernels

pytestmark = pytest.mark.usefixtures("on_device")

SETUP = """
    import os, signal, sys, threading, time
    import numpy as np, dnnlpy as dn
    w = np.ones((4, 4, 3), "float32")
    x = dn.asarray(np.ones((2, 4, 100_000), "float32"))
    op = dn.Convolution(x, w, w[0, :, 0], padding=1)
"""


def test_eight_threads_share_a_primitive_and_the_functions():
    op = dn.Convolution(X, W, BIAS, padding=1)

    def work(seed):
        for i in range(60):
            x, w = ints(1 + i % 3, 4, 200 + seed, seed=i), ints(4, 4, 3, seed=seed)
            src = dn.asarray(x) if i % 2 else x
            assert_equal(op(op(src)), convolved(convolved(x)))
            assert_equal(dn.conv(src, w, BIAS, padding=1), convolved(x, w))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_call_sees_old_or_new_weights_and_never_a_mixture():
    op, done = dn.Convolution(X, W, BIAS, padding=1), threading.Event()

    def call():
        while not done.is_set():
            y = op(X)
            assert (y == convolved(X)).all() or (y == -convolved(X)).all()

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            for sign in (-1, 1) * 20:
                op.set_weights(sign * W, sign * BIAS)
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_a_finalizer_may_call_in_while_its_thread_is_building():
    results = []

    class Finalized:
        def __del__(self):
            results.append(dn.Convolution(X, W, BIAS, padding=1)(dn.asarray(X)))

    with kernels._lock:
        cycle = [Finalized(), dn.asarray(X)]
        cycle.append(cycle)
        del cycle
        gc.collect()
    assert_equal(results[0], convolved(X))


def test_spawned_workers_run_a_pickled_primitive_from_one_cold_cache(monkeypatch, tmp_path):
    op, sources = dn.Convolution(X, W, BIAS, padding=1), [ints(n, 4, 9) for n in range(1, 5)]
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for x, y in zip(sources, pool.map(operator.call, [op] * 4, sources), strict=True):
            assert_equal(y, convolved(x))
    assert list(tmp_path.rglob("*.bin")) and not list(tmp_path.rglob("partial*"))


def test_a_forked_child_works_or_says_why_not(python):
    script = f"""
    import os, sys, dnnlpy as dn
    if not os.fork():  # no device has been used yet
        sys.exit(dn.empty(1, "float32").size - 1)
    assert os.wait()[1] == 0
    {SETUP}
    y = [op(x) for _ in range(50)]
    if not os.fork():
        signal.alarm(120)
        for call in (lambda: op(x), lambda: np.asarray(x), lambda: dn.conv(w, w), dn.devices):
            try:
                call()
            except dn.DeviceError as error:
                print(error)
        del y, x, op
        sys.exit(int(dn.matmul([1], [0], device="reference")))
    assert os.wait()[1] == 0
    assert np.asarray(y[-1])[0, 0, 1] == 13
    """
    assert python(script).stdout.count("start workers with multiprocessing's 'spawn'") == 4


def test_interrupts_and_an_exit_with_work_queued_are_clean(python):
    script = f"""{SETUP}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    host = np.asarray(x)
    for turn in range(12):
        try:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                op(host if turn % 2 else x)
        except KeyboardInterrupt:
            assert (op(host)[..., 1:-1] == 13).all()

    def forever():
        while True:
            op(host)

    threading.Thread(target=forever, daemon=True).start()
    for _ in range(100):
        op(x)
    """
    assert python(script).stderr == ""


def test_memory_is_flat(python):
    script = f"""{SETUP}
    host = np.ones((2, 4, 9), "float32")
    x, other = dn.asarray(host), dn.asarray(host[:1])

    def growth(step, count):
        resident = []
        for turns in (count // 5, count):
            for i in range(turns):
                step(i)
            dn.synchronize()
            resident.append(int(open("/proc/self/statm").read().split()[1]) * 4096)
        print(resident[1] - resident[0])

    growth(lambda i: op((x, other, host)[i % 3]), 100_000)
    growth(lambda i: dn.Convolution(x, w, w[0, :, 0], padding=1)(x), 2_000)
    """
    assert all(int(grown) < 2**21 for grown in python(script).stdout.split())


def test_arrays_dropped_while_queued_are_neither_freed_nor_overwritten():
    op, kept = dn.Convolution(X, W, BIAS, padding=1), []
    sources = [ints(1, 4, 50_000 + 16 * i) for i in range(80)]  # more sizes than are kept spare
    resident = [dn.asarray(x) for x in sources]
    while resident:
        kept.append(op(op(resident.pop(0))))
    del op
    for x, y in zip(sources, kept, strict=True):
        assert_equal(np.asarray(y)[..., -50:], convolved(convolved(x[..., -60:]))[..., -50:])
