"""The CPU runtime's files leave the resident set, and the runtime goes on working."""

import re
from pathlib import Path

import numpy as np
import pytest

import dnnlpy as dn
from dnnlpy._runtime import loader, start_up_pages


@pytest.mark.skipif(loader.CPU_RUNTIME is None, reason="needs Intel's CPU runtime")
def test_the_runtimes_code_is_released_and_still_runs():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    dn.matmul(x, x.T, device="cpu")
    start_up_pages.release()
    mappings = Path("/proc/self/smaps").read_text()
    (resident,) = re.findall(r"r-xp .*/libintelocl\.so.*\n(?:.*\n)*?Rss: +(\d+) kB", mappings)
    assert int(resident) < 10_000  # starting it leaves 26,000
    np.testing.assert_array_equal(dn.matmul(x, x.T, device="cpu"), x @ x.T)
