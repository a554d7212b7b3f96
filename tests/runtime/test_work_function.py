"""A CPU kernel's code is mapped without the driver, which loads whatever is not understood."""

import ctypes
from collections import OrderedDict

import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved

import dnnlpy as dn
from dnnlpy._runtime import compiler, discovery, kernels, work_function
from dnnlpy.codegen._libraries import library

# It needs a table of constants, the C library and the runtime's mathematical library.
SOURCE = """
constant float table[5] = {3, 1, 4, 1, 5};
typedef struct { ulong address; } scalars;
DN_WORK_FUNCTION work(const scalars *arguments, const long n) {
    global float *p = (global float *)arguments->address;
    __builtin_memcpy(p + 8, p, n * 4);
    p[0] = table[n] * cos(p[0]);
}
kernel void enter(const scalars p) { DN_ENTER(work, p); }
"""


@pytest.fixture(scope="module")
def binary():
    return compiler.binary_for(discovery.resolve("cpu"), library("cpu.cl") + SOURCE)


def test_a_mapped_function_finds_its_constants_and_libraries(binary):
    function = work_function.mapped(binary, "work")
    values = np.arange(1, 17, dtype="float32")
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_long)(function.address)
    call(ctypes.byref(ctypes.c_void_p(values.ctypes.data)), 2)
    assert values[0] == pytest.approx(4 * np.cos(1))
    assert values[8:11].tolist() == [1, 2, 11]
    with open("/proc/self/maps") as maps:
        spans = [line.replace("-", " ", 1).split()[:3] for line in maps]
    assert [m for a, b, m in spans if int(a, 16) <= function.address < int(b, 16)] == ["r-xp"]


def test_what_is_not_understood_is_not_mapped(binary):
    assert work_function.mapped(binary, "another") is None
    for name in (b"memcpy", b"__ocl_svml_", b".ocl.obj"):
        assert work_function.mapped(binary.replace(name, name.upper()), "work") is None
    for size in range(0, len(binary) - 8, 97):
        assert work_function.mapped(binary[:size], "work") is None


@pytest.mark.parametrize("is_understood", [True, False])
def test_a_layer_runs_whoever_loads_its_kernels(is_understood, monkeypatch):
    monkeypatch.setattr(kernels, "_kernels", OrderedDict())
    if not is_understood:
        monkeypatch.setattr(work_function, "mapped", lambda *_: None)
    assert_equal(dn.Convolution(X, W, BIAS, padding=1, device="cpu")(X), convolved(X))
    handles = [kernel.handle for kernel in kernels._kernels.values()]
    assert {isinstance(each, work_function.WorkFunction) for each in handles} == {is_understood}
