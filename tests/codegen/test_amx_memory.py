"""AMX loads whole bands and steps. These tests hold it to its own scratch and packed weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from placement import assert_same, guarded, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._graph import ops
from dnnlpy._operations import plan
from dnnlpy._primitives.binding import bind
from dnnlpy._primitives.dispatch import call
from dnnlpy._problems import conv, gemm
from dnnlpy._problems.window import Window
from dnnlpy._runtime import isa, threads
from dnnlpy._runtime.array import geometry
from dnnlpy._runtime.discovery import with_threads
from dnnlpy._runtime.linker import PlacedPlan, link
from dnnlpy.codegen._plan import Place, Plan

TYPES = pytest.mark.parametrize("types", [(bfloat16, bfloat16), ("uint8", "int8")], ids=str)


@pytest.fixture(autouse=True)
def _tiles(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "amx")


def run_guarded(operation, reused=True, **inputs):
    """Each buffer of the plan starts as NaN, and ends at a page that faults when touched."""
    binding = bind(operation, {name: geometry(x) for name, x in inputs.items()}, [])
    device = dn.empty(1, "f", device="cpu").device
    with threads.exactly(1):
        target = with_threads(isa.completed(device.target, device, binding.wanted_features))
    made = plan(binding.problem, binding.tensors, target, binding.schedule(target, reused))
    assert "dn_amx_dot" in str(made.launches[-1].kernel)
    arrays = dict(inputs)
    for name, size in {**made.scratch, **made.packed}.items():
        arrays[name] = guarded((max(size, 1),), "uint8", at_end=True)
        arrays[name][...] = 255
    expected = call(operation, inputs, None, "reference", inputs["src"])
    arrays["dst"] = np.zeros_like(expected)
    launches = Plan(made.path, made.prepare + made.launches)
    places = {name: Place(name) for name in arrays}
    program = link(device, target, [PlacedPlan(launches, places)], list(arrays))
    program.run(list(arrays.values()), wait=True)
    assert_same(arrays["dst"], expected)


@TYPES
@settings(max_examples=25)
@given(data=st.data())
def test_convolutions(types, data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    channels, groups, taps = draw(64, 80, 128), draw(1, 1, 2), draw(1, 3)
    shape = draw(1, 3), groups * channels, draw(2, 5), draw(3, 7, 16, 70)
    x = placed(whole_numbers(shape, types[0]), "channels_last", at_end=draw(False, True))
    w = whole_numbers((groups * 40, channels, taps, taps), types[1], seed=1)
    dilation = draw(1, 9)
    window = Window(draw(1, 1, 2), taps // 2 * dilation, dilation)
    run_guarded(conv.Forward(window, groups, False, ops.DEFAULT, (), "direct"), src=x, weights=w)


@TYPES
@settings(max_examples=15)
@given(
    terms=st.sampled_from([1, 3]),
    m=st.sampled_from([1, 16, 45]),
    k=st.sampled_from([36, 100, 128, 4160]),
    reused=st.booleans(),
    at_end=st.booleans(),
)
def test_products(types, terms, m, k, reused, at_end):
    a = placed(whole_numbers((terms, m, k), types[0]), at_end=at_end)
    b = placed(whole_numbers((terms, k, 40), types[1], seed=1), at_end=at_end)
    run_guarded(gemm.Brgemm(ops.DEFAULT, (), 1, 0), reused, src=a, weights=b)
