import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

import dnnlpy as dn
from dnnlpy._runtime import builders

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the SYCL filter of the device to test")


def pytest_runtest_setup(item):
    """pip cannot install the GPU tools. CI does, and there their tests never skip."""
    for mark in item.iter_markers("needs"):
        if not shutil.which(mark.args[0]) and not os.environ.get("CI"):
            pytest.skip(f"{mark.args[0]} is not installed")


@pytest.fixture(scope="session", autouse=True)
def _own_files(request, tmp_path_factory):
    """Tests leave the user's kernel cache and tuning table alone."""
    if "DNNLPY_CACHE_DIR" not in os.environ:
        os.environ["DNNLPY_CACHE_DIR"] = str(request.config.cache.mkdir("dnnlpy"))
    os.environ["DNNLPY_TUNING_TABLE"] = str(tmp_path_factory.mktemp("tuning") / "user.table")


@pytest.fixture(scope="session", autouse=True)
def _no_builders_on_busy_cores():
    if "PYTEST_XDIST_WORKER" in os.environ:
        builders.MOST = 0


@pytest.fixture(autouse=True)
def _own_thread_limits():
    """A Dask cluster leaves OMP_NUM_THREADS=1 behind, which would hold later tests to one core."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    unset = [name for name in names if name not in os.environ]
    yield
    for name in unset:
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def device(request):
    """The filter of the device under test. A missing device is a failure, not a skip."""
    name = request.config.getoption("--device")
    assert isinstance(dn.empty(1, "float32", device=name), dn.Array)
    return name


@pytest.fixture
def on_device(device, monkeypatch):
    """Makes the device under test the default, in this process and in its children."""
    monkeypatch.setenv("DNNLPY_DEVICE", device)


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new interpreter, which must succeed, and gives what it wrote."""

    def run(script, **variables):
        """A variable that is None is removed."""
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
        done = subprocess.run(
            [sys.executable, path], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def disassembly(python, tmp_path):
    """Runs a script that leaves a CPU kernel in `binary`, and gives its instructions as text."""

    def run(script, **variables):
        path = tmp_path / "kernel.bin"
        saving = f"import pathlib; pathlib.Path({str(path)!r}).write_bytes(binary)"
        python(f"{textwrap.dedent(script)}\n{saving}", **variables)
        binary = path.read_bytes()
        path.write_bytes(binary[binary.index(b"\x7fELF", 4) :])  # the object inside the container
        return subprocess.check_output(["objdump", "-dw", path], text=True)

    return run
