"""An entry may leave parameters out, whatever the real cost models think of its algorithm."""

import numpy as np
import pytest
from tuning_requests import request_of

import dnnlpy as dn
from dnnlpy.tuning import _choose

CPU_CHOICES = [
    "direct",
    "direct rows=4",
    "direct block=20 vectors=1",
    "winograd",
    "winograd rows=3",
    "winograd tile_h=2",
    "winograd tile_w=6",
]


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The schedule of a 3x3 layer under a table with these choices for it."""
    table = tmp_path / "user.table"
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(table))

    def chosen(choices, arch, channels, size, **keywords):
        x = np.zeros((1, channels, size, size), "f")
        w = np.zeros((channels, channels // keywords.get("groups", 1), 3, 3), "f")
        request = request_of(arch, dn.conv, x, w, padding=1, **keywords)._replace(reused=True)
        key = _choose.key_of(*request[:3])
        table.write_text(f"{key.to_filter()} {request.tensors['src'].layout} {choices}\n")
        return _choose.tuned_or_modelled(request)

    return chosen


def assert_follows(schedule, choices):
    algorithm, *given = choices.split()
    assert schedule.algorithm == algorithm
    assert set(given) <= {f"{name}={value}" for name, value in schedule.parameters}


@pytest.mark.parametrize("choices", CPU_CHOICES)
@pytest.mark.parametrize(("channels", "size"), [(64, 14), (32, 1), (512, 2), (512, 56)])
def test_on_the_cpu(chosen, choices, channels, size):
    assert_follows(chosen(choices, "cpu", channels, size), choices)


def test_a_depthwise_layer(chosen):
    assert_follows(chosen("depthwise block=9", "cpu", 64, 14, groups=64), "depthwise block=9")


@pytest.mark.parametrize("choices", ["direct rows=16", "direct rows=128", "direct columns=32"])
@pytest.mark.parametrize("arch", ["unknown", "xe_hpg"])
def test_on_a_gpu(chosen, arch, choices):
    assert_follows(chosen(choices, arch, 64, 14), choices)


def test_an_algorithm_that_does_not_apply_is_still_passed_over(chosen):
    assert chosen("winograd rows=3", "cpu", 64, 14, stride=3).algorithm == "direct"
    assert chosen("winograd rows=3", "cpu", 64, 14, algorithm="direct").algorithm == "direct"
