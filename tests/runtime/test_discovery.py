import subprocess

import dpctl
import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved

import dnnlpy as dn

FRESH = {"OCL_ICD_FILENAMES": None, "DNNLPY_DEVICE": None}


def test_importing_loads_nothing_heavy_yet_lets_dpctl_and_dpnp_see_the_cpu(python):
    script = """
        import sys, dnnlpy as dn
        heavy = {"dpctl", "dpnp", "torch", "dask", "rich", "dnnlpy._runtime.native"}
        assert not heavy & sys.modules.keys() and dn.cache_info() == (0, 0, 0)
        import dpctl, dpnp
        assert dpctl.has_cpu_devices() and dpnp.empty(1, device="cpu").sycl_device.is_cpu
        assert dn.empty(1, "float32").device.arch is dn.Arch.cpu
    """
    assert python(script, **FRESH).stderr == ""


@pytest.mark.parametrize(
    "first",
    [
        # What a library that is linked against OpenCL does.
        "ctypes.CDLL('libOpenCL.so.1').clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))",
        "dn._runtime.loader.native()",
    ],
)
def test_the_cpu_is_found_whatever_uses_opencl_first(first, python):
    script = f"""
        import ctypes, dnnlpy as dn
        {first}
        assert dn.empty(1, "float32", device="cpu").device.arch is dn.Arch.cpu
    """
    python(script, **FRESH)


def test_a_later_library_cannot_bring_in_a_loader_or_a_tbb_that_hides_the_cpu(python, tmp_path):
    """Empty libraries stand in for ocl-icd and for OpenVINO's TBB."""
    names = ["libOpenCL.so.1", "libtbb.so.12"]
    for name in names:
        command = ["g++", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{name}", "-o", name]
        subprocess.run(command, cwd=tmp_path, check=True)
    script = f"""
        import ctypes, dnnlpy as dn
        for name in {names}:
            ctypes.CDLL(name)
        assert dn.empty(1, "float32", device="cpu").device.arch is dn.Arch.cpu
    """
    python(script, **FRESH, LD_LIBRARY_PATH=str(tmp_path))


FALLS_BACK = """
    {}
    import numpy as np, dnnlpy as dn, warnings
    warnings.simplefilter("always")
    assert dn.devices() == []
    assert dn.matmul([[2]], [[3]]) == 6
    assert dn.Pooling([[[1, 2]]], "max", 2).path == "reference"
    assert type(dn.asarray([1.0])) is type(dn.empty(1, "float32")) is np.ndarray
    dn.synchronize()
    try:
        dn.matmul([[2]], [[3]], device="cpu")
    except dn.DeviceError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("first", "advice"),
    [
        ("import sys; sys.modules['dpctl'] = None", "pip install dpctl intel-opencl-rt"),
        ("import dpctl; dpctl.get_devices()", "import dnnlpy first"),
    ],
)
def test_without_a_device_the_reference_runs_and_warns_once(first, advice, python, tmp_path):
    done = python(
        FALLS_BACK.format(first),
        **FRESH,
        OCL_ICD_VENDORS=str(tmp_path),  # hides the system's drivers
        ONEAPI_DEVICE_SELECTOR="opencl:cpu",
    )
    assert done.stderr.count("FallbackWarning") == 1
    assert "script.py:6: FallbackWarning" in done.stderr
    assert advice in done.stderr and advice in done.stdout


@pytest.mark.parametrize("name", ["gpu:99", "level_zero:cpu", "banana", "", "cpu\0"])
def test_a_missing_device_is_an_error(name, device):
    for x in (X, dn.asarray(X, device=device)):
        with pytest.raises(dn.DeviceError, match=r"no SYCL device matches .*found: .*opencl:cpu:0"):
            dn.conv(x, W, device=name)


def test_every_way_to_name_a_device(device):
    found = dn.empty(1, "float32", device=device).device
    assert found in dn.devices() and found.name and isinstance(found.arch, dn.Arch)
    sycl = dpctl.SyclDevice(device)
    assert (found.queue.sycl_device, found.backend) == (sycl, sycl.backend.name)
    queue = dpctl.SyclQueue(sycl)
    for name in (found, found.filter, found.queue, sycl, queue) * 2:
        assert dn.asarray(X, device=name).device == found
        assert_equal(dn.conv(X, W, BIAS, padding=1, device=name), convolved(X))
    assert dn.asarray(X, device=queue).device.queue == queue


def test_the_environment_is_read_at_every_call(on_device, monkeypatch, capsys):
    def conv():
        assert_equal(dn.conv(X, W, BIAS, padding=1), convolved(X))

    op = dn.Convolution(X, W, BIAS, padding=1)
    conv(), conv(), op(X), op(X)
    monkeypatch.setenv("DNNLPY_VERBOSE", "1")
    conv(), conv(), op(X)
    assert capsys.readouterr().err.count("dnnlpy: ran ") == 3
    monkeypatch.delenv("DNNLPY_VERBOSE")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="DNNLPY_ARCH is 'z80'"):
        patch.setenv("DNNLPY_ARCH", "z80")
        conv()
    monkeypatch.setenv("DNNLPY_DEVICE", "gpu:99")
    with pytest.raises(dn.DeviceError, match="'gpu:99'"):
        conv()
    monkeypatch.setenv("DNNLPY_DEVICE", "reference")
    assert type(dn.asarray(X)) is np.ndarray


def test_the_reference_takes_and_gives_arrays_on_a_device(device):
    x, out = dn.asarray(X, device=device), dn.empty(X.shape, "float32", device=device)
    y = dn.conv(x, W, BIAS, padding=1, device="reference")
    assert isinstance(y, dn.Array)
    assert dn.conv(y, W, BIAS, padding=1, device="reference", out=out) is out
    assert_equal(out, convolved(convolved(X)))
