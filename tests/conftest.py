import os

import pytest
from hypothesis import HealthCheck, settings

import dnnlpy as dn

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


@pytest.fixture(scope="session", autouse=True)
def _own_files(request, tmp_path_factory):
    """Tests leave the user's kernel cache and tuning table alone."""
    os.environ.setdefault("DNNLPY_CACHE_DIR", str(request.config.cache.mkdir("dnnlpy")))
    os.environ["DNNLPY_TUNING_TABLE"] = str(tmp_path_factory.mktemp("tuning") / "user.table")


@pytest.fixture(scope="session")
def device(request):
    """The filter of the device under test. A missing device is a failure, not a skip."""
    name = request.config.getoption("--device")
    assert isinstance(dn.empty(1, "float32", device=name), dn.Array)
    return name
