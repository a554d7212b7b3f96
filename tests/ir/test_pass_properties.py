"""Random IR means the same before and after each pass."""

import functools
import random

import numpy as np
import pytest
from random_ir import declarations, observe, random_kernel

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir import hoist_exprs, hoist_send_masks
from dnnlpy.ir._bounds import bounds
from dnnlpy.ir._cse import merge_common_exprs
from dnnlpy.ir._expr import Op
from dnnlpy.ir._interpreter import Interpreter, UndefinedError
from dnnlpy.ir._pipeline import optimise
from dnnlpy.ir._rules import simplified
from dnnlpy.ir._simplify import simplify
from dnnlpy.ir._unroll import unroll_loops

SEEDS = range(60)
PASSES = {
    "unroll": lambda kernel: unroll_loops(kernel.body),
    "simplify": lambda kernel: simplify(kernel.body),
    "merge": lambda kernel: merge_common_exprs(kernel.body),
    "hoist": lambda kernel: hoist_exprs(kernel.body, kernel.reserved_regs, 16, 32),
    "whole masks": lambda kernel: hoist_send_masks(kernel.body, ir.MASK_GROUP, False),
    "split masks": lambda kernel: hoist_send_masks(kernel.body, ir.MASK_GROUP, True),
    "all": lambda kernel: optimise(kernel, 16, 32).body,
}


@functools.cache
def original(seed):
    kernel = random_kernel(seed)
    return kernel, {run: observe(kernel, kernel.body, run) for run in (2 * seed, 2 * seed + 1)}


@pytest.mark.parametrize("name", PASSES)
def test_pass_keeps_the_meaning(name):
    changed = 0
    for seed in SEEDS:
        kernel, runs = original(seed)
        body = PASSES[name](kernel)
        declared = declarations(body)
        assert len(set(declared)) == len(declared), f"seed {seed}"
        for run, expected in runs.items():
            assert observe(kernel, body, run) == expected, f"seed {seed}"
        changed += str(body) != str(kernel.body)
    assert changed >= len(SEEDS) / 4


def test_output_does_not_depend_on_addresses():
    """Else the kernel cache would miss in every new process."""
    for seed in SEEDS[:20]:
        assert str(optimise(random_kernel(seed), 16, 32)) == str(
            optimise(original(seed)[0], 16, 32)
        )


def random_tree(rng, leaves, lanes, depth, boolean=False):
    """One expression twice: as written, and built through the rules."""
    number, truth = ir.Type(ir.Scalar.S32, lanes), ir.Type(ir.Scalar.BOOL, lanes)
    if boolean and depth <= 0:
        return (ir.Const(rng.random() < 0.5, truth),) * 2
    if depth <= 0 or (not boolean and rng.random() < 0.15):
        leaf = rng.choice([*leaves, *(ir.Const(rng.randint(-2, 4), number) for _ in range(2))])
        return leaf, leaf
    if boolean:
        op = rng.choice(["lt", "le", "eq", "ne", "and", "or", "not"])
        kinds = {"and": [True, True], "or": [True, True], "not": [True]}.get(op, [False, False])
    else:
        op = rng.choice(["add", "add", "sub", "mul", "mul", "div", "mod", "min", "max", "select"])
        kinds = [True, False, False] if op == "select" else [False, False]
    parts = [random_tree(rng, leaves, lanes, depth - 1, kind) for kind in kinds]
    written, simple = zip(*parts, strict=True)
    result = truth if boolean else number
    return Op(op, written, result), simplified(Op(op, simple, result))


@pytest.mark.parametrize("lanes", [1, 4])
def test_rules_and_ranges_hold(lanes):
    rng, draw = random.Random(lanes), np.random.default_rng(lanes)
    ranges = [(-4, 4), (0, 3), (1, 5), (4, 6), (-3, -1)]
    leaves = [ir.Var("x", ir.Type(ir.Scalar.S32, lanes), low, high) for low, high in ranges]
    simpler = 0
    for _ in range(1200):
        written, simple = random_tree(rng, leaves, lanes, 3, boolean=rng.random() < 0.3)
        machine = Interpreter({x: draw.integers(x.low, x.high + 1, lanes) for x in leaves}, {})
        try:
            expected = machine.value(written)
        except UndefinedError:
            continue
        assert machine.value(simple).tolist() == expected.tolist(), f"{written} became {simple}"
        for low, high in (bounds(written), bounds(simple)):
            assert low <= expected.min() and expected.max() <= high, str(written)
        simpler += simple != written
    assert simpler > 500
