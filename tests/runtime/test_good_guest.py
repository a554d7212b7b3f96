"""dnnlpy leaves the process's signal handlers alone, and runs on any of its threads."""

import pytest
from tolerances import F32_LARGE

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize("first", ["dn.devices()", "import dpnp; dpnp.ones(1)"])
def test_every_signal_handler_stays(first, python, tmp_path):
    script = f"""
    import ctypes, faulthandler, os, signal
    import numpy as np, dnnlpy as dn

    def handlers():
        actions = {{number: (ctypes.c_size_t * 32)() for number in signal.valid_signals()}}
        for number, action in actions.items():
            assert ctypes.CDLL(None).sigaction(number, None, action) == 0
        return {{number: action[0] for number, action in actions.items()}}

    received = []
    caught = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
    for number in caught:
        signal.signal(number, lambda number, frame: received.append(number))
    faulthandler.enable()
    before = handlers()
    {first}
    dn.max_pool(np.ones((1, 4, 8), "f"), 2)
    assert dn.cache_info().builds and handlers() == before
    for number in caught:
        signal.raise_signal(number)
    assert received == caught
    """
    python(script, DNNLPY_CACHE_DIR=str(tmp_path), CL_DISABLE_STACK_TRACE=None)


def test_threads_with_small_stacks_find_the_device_build_and_run(python, tmp_path):
    script = f"""
    import os, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, dnnlpy as dn

    def work(_):
        # Winograd in 3D has the largest private arrays.
        x, w = np.ones((1, 64, 24, 24, 24), "f"), np.full((64, 64, 3, 3, 3), 0.5, "f")
        op = dn.Convolution(x, w, padding=1, algorithm="winograd")
        for y in [op(x), op(x), op(dn.asarray(x))]:
            np.testing.assert_allclose(np.asarray(y)[..., 1:-1, 1:-1, 1:-1], 864, rtol={F32_LARGE})

    def threads_after_work():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))
        return len(os.listdir("/proc/self/task"))

    threading.stack_size(128 * 1024)
    counts = [threads_after_work() for _ in range(4)]
    assert counts[-1] <= counts[0] + 4  # the last two threads and their helpers may be ending
    """
    python(script, DNNLPY_CACHE_DIR=str(tmp_path))


def test_threads_mix_dpnp_and_dnnlpy(python):
    script = """
    import faulthandler, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, dnnlpy as dn, dpnp

    host = np.ones((1, 32, 20), "f")
    op = dn.Pooling(host, "max", 2)
    requests = [
        lambda: op(dpnp.asarray(host) + 1) * 2,
        lambda: dpnp.asarray(op(dn.asarray(dpnp.asarray(host) + 1))) * 2,
        lambda: dpnp.asarray(op(dn.asarray(host + 1))) * 2,
        lambda: op(dpnp.asarray(dn.asarray(dpnp.asarray(host))) + 1) * 2,
        # dpnp keeps memory from DLPack alive with a host task that takes the GIL.
        lambda: op(dpnp.from_dlpack(dn.asarray(host), device="cpu") + 1) * 2,
    ]

    def work(seconds):
        end = time.monotonic() + seconds
        while True:
            assert all((request().asnumpy() == 4).all() for request in requests)
            if time.monotonic() > end:
                return

    work(0)
    faulthandler.dump_traceback_later(120, exit=True)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [3] * 3))
    """
    python(script)
