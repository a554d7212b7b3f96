import pytest


@pytest.fixture(params=["reference", "device"])
def where(request, device):
    """Runs a test on the reference, and on the device under test."""
    return device if request.param == "device" else "reference"
