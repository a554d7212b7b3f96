"""Expressions as OpenCL C."""

import functools

from dnnlpy.codegen._emit import program
from dnnlpy.codegen._target import Target
from dnnlpy.ir import _dsl as ir


def test_nested_calls_are_spelled_in_linear_time():
    """If each level spelled its operands twice, this would never finish."""
    k = ir.Builder("largest")
    x = k.buffer("x", ir.Scalar.S32)
    k.store(x, 0, functools.reduce(ir.maximum, (ir.load(x, i) for i in range(41))))
    assert program([k.finish()], Target.from_isa("avx2")).count("max(") >= 40
