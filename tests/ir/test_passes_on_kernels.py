"""The hoisting passes at work on a real convolution."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy._primitives.dispatch import capture_source
from dnnlpy.ir import _pipeline

SCRIPT = """
import sys
import numpy as np
import dnnlpy as dn

_, device, given, made = sys.argv
x, w = np.load(given).values()
op = dn.Convolution(x, w, padding=1, algorithm="direct", device=device)
np.savez(made, y=op(x), source=op.source)
"""

rng = np.random.default_rng(0)
X, W = rng.normal(size=(1, 16, 9, 9)).astype("f"), rng.normal(size=(16, 16, 3, 3)).astype("f")


@pytest.mark.parametrize("name", _pipeline.OPTIONAL_PASSES)
def test_switching_a_pass_off_changes_the_source_and_not_the_result(name, device, tmp_path):
    given, made = tmp_path / "given.npz", tmp_path / "made.npz"
    np.savez(given, X, W)
    subprocess.run(
        [sys.executable, "-c", SCRIPT, device, given, made],
        env=os.environ | {"DNNLPY_DISABLE_PASSES": name},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    op, without = dn.Convolution(X, W, padding=1, algorithm="direct", device=device), np.load(made)
    assert without["source"].item() != op.source
    assert without["y"].tobytes() == op(X).tobytes()
    np.testing.assert_allclose(op(X), dn.conv(X, W, padding=1, device="reference"), atol=F32_MODEL)


@pytest.mark.parametrize("arch", ["cpu", "unknown", "gen9", "xe_hpg"])
def test_each_pass_has_work_in_every_family(arch, monkeypatch):
    x = np.zeros((1, 56, 56, 64), "f").transpose(0, 3, 1, 2)
    with capture_source(arch) as sources:
        for disabled in ((), *zip(_pipeline.OPTIONAL_PASSES)):
            monkeypatch.setattr(_pipeline, "disabled_passes", lambda names=disabled: names)
            dn.conv(x, np.zeros((64, 64, 3, 3), "f"), padding=1, algorithm="direct")
    assert len(set(sources)) == 3
