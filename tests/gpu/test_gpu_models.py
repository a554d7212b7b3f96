"""Whole models in every family, on the device under test through DNNLPY_ARCH."""

import numpy as np
import pytest

import dnnlpy as dn
from benchmarks.gpu_models import SMALL_MODELS
from dnnlpy._runtime.stream import Stream

FAMILIES = [arch.name for arch in dn.Arch if arch is not dn.Arch.cpu]


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("arch", FAMILIES)
def test_a_model_is_right_in_every_family(arch, name, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    small = SMALL_MODELS[name]
    small.require_right(small.compiled(device)(small.x))


@pytest.mark.filterwarnings("ignore:.*no bfloat16 instructions")
@pytest.mark.parametrize(("arch", "name"), [("xe_hpg", "convolutional"), ("xe2", "transformer")])
def test_a_model_is_right_in_bfloat16(arch, name, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    small = SMALL_MODELS[name]
    small.require_right(small.compiled(device, "bfloat16")(small.x), "bfloat16")


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_data_stays_on_the_device(name, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    small = SMALL_MODELS[name]
    model = small.compiled(device)
    x = dn.asarray(small.x, device=device)
    assert all(row.path.startswith("unknown:") for row in model.profile(x))
    with monkeypatch.context() as patch:
        for method in ("copy", "wait"):
            patch.delattr(Stream, method)
        y = model(x)
    assert isinstance(y, dn.Array)
    small.require_right(np.asarray(y))
