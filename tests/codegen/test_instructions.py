"""The instruction table: its rules, its emulations, and that a tile needs nothing but a row."""

import dataclasses

import numpy as np
import pytest
from placement import assert_same, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._problems.types import BYTES, FLOATS
from dnnlpy.codegen import Target, _instructions
from dnnlpy.codegen._emit import library
from dnnlpy.codegen._instructions import INSTRUCTIONS
from dnnlpy.ir._dsl import Scalar

VNNI = next(row for row in INSTRUCTIONS if row.name == "vnni")


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"sums": Scalar.F32}, "all floats or all integers"),
        ({"weights": Scalar.S16}, "one size"),
        ({"depth": 3}, "whole words"),
        ({"tile": (0, 8)}, "must hold a sum"),
        ({"emulation": None}, "needs a library and an emulation"),
    ],
)
def test_a_row_that_cannot_work_is_refused(change, rule):
    with pytest.raises(ValueError, match=f"instruction vnni: .*{rule}"):
        dataclasses.replace(VNNI, **change)


def test_every_named_file_ships():
    names = {name for row in INSTRUCTIONS for name in (row.library, row.emulation) if name}
    assert names and all("static inline" in library(n) or "DN_DPAS" in library(n) for n in names)


def test_tuning_keys_name_the_instructions_as_they_always_have():
    vnni = Target(dn.Arch.cpu, dp4a=True)
    for src in BYTES + FLOATS:
        for weights in BYTES + FLOATS:
            expected = "dp4a" if src in BYTES and weights in BYTES else "mad"
            assert vnni.instruction(src, weights) == expected


def test_a_new_row_reaches_convolutions_and_products(monkeypatch):
    """The row is VNNI under another feature, and runs through its emulation on any CPU."""
    row = dataclasses.replace(VNNI, name="trial", feature="trial")
    monkeypatch.setattr(_instructions, "INSTRUCTIONS", (row, *INSTRUCTIONS))
    own = dn.empty(1, "f", device="cpu").device.target
    target = dataclasses.replace(own, more_features=("trial",), more_emulated=("trial",))
    monkeypatch.setattr(dn.Device, "target", target)
    x = placed(whole_numbers((1, 22, 9), "uint8", most=255), "channels_last")
    w = whole_numbers((16, 22, 3), "int8", most=127)
    quant = dn.Quant(src_zero_point=200)
    for kind, operands in (dn.Convolution, (x, w)), (dn.Matmul, (x[0].T, w[..., 0].T)):
        op = kind(*operands, quant=quant, device="cpu")
        assert "DN_EMULATE_VNNI" in op.source and "llvm.x86" not in op.source
        expected = kind(*operands, quant=quant, device="reference")(operands[0])
        assert np.abs(expected).max() > 2**15
        assert_same(op(operands[0]), expected)
