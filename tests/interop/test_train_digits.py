import re
import sys

import pytest

from examples import train_digits


def test_the_loss_follows_pytorchs(device, monkeypatch, capsys):
    monkeypatch.setenv("DNNLPY_DEVICE", device)
    monkeypatch.setattr(sys, "argv", ["", "--epochs=6"])
    train_digits.main()
    rows = re.findall(r"(\d+\.\d+)%? +(\d+\.\d+)", capsys.readouterr().out)
    *losses, accuracies = [tuple(map(float, row)) for row in rows]
    ours, theirs = zip(*losses, strict=True)
    assert len(ours) == 6
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours[-1] < ours[0] / 4
    assert accuracies[0] > 85
