"""Rules, simplification, unrolling, common subexpressions, and the switch for passes."""

import pytest
from listing import listing

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir._cse import merge_common_exprs
from dnnlpy.ir._pipeline import disabled_passes
from dnnlpy.ir._simplify import simplify
from dnnlpy.ir._unroll import unroll_loops

INDEX, FLOAT = ir.Type(ir.Scalar.S64), ir.Type(ir.Scalar.F32)
X, Y, DIGIT = ir.Var("x", INDEX), ir.Var("y", INDEX), ir.Var("digit", INDEX, 0, 9)
REAL, NEXT = ir.Var("real", FLOAT), ir.call("next", pure=False)


@pytest.fixture
def k():
    return ir.Builder("kernel")


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        ((X + 3) - (Y + 1), "(x - y) + 2"),
        (2 * (X + 1) * 3, "(x * 6) + 6"),
        (X * 8 // 4, "x * 2"),
        (X * 6 // 4, "(x * 6) / 4"),
        (ir.index(-7) // 2, "-3"),
        (ir.index(-7) % 2, "-1"),
        (DIGIT % 10 + DIGIT // 10, "digit"),
        (ir.minimum(DIGIT, 9), "digit"),
        ((DIGIT < 10) & (X < 0), "x < 0"),
        (ir.cast(ir.index(300), ir.Scalar.U8), "255"),
        (REAL * 0 + 0, "(real * 0.0) + 0.0"),
        (ir.equal(REAL, REAL), "real == real"),
        (NEXT - NEXT, "next() - next()"),
        (NEXT * 0, "next() * 0"),
    ],
    ids=str,
)
def test_rule(expr, text):
    assert str(expr) == text


def test_equality_is_by_structure_and_variables_have_identity():
    assert X * Y + 1 == X * Y + 1
    assert ir.Var("x", INDEX) != X
    assert ir.Const(float("nan"), FLOAT) == ir.Const(float("nan"), FLOAT)
    assert ir.Const(0.0, FLOAT) != ir.Const(-0.0, FLOAT)


def test_simplify_removes_what_is_dead_or_trivial(k):
    n, out = k.argument("n"), k.buffer("out", ir.Scalar.S64)
    k.let("unused", n * n)
    k.let("effect", NEXT)
    with k.loop("never", 0):
        k.run("use", n)
    with k.loop("empty", n) as i, k.when(i < 3):
        k.let("unused", i * n)
    with k.loop("once", 5, start=4) as i:
        with k.when(i < 4):
            k.run("use", n)
        with k.otherwise():
            k.store(out, k.let("offset", n + i) + 1, n)
            k.store(out, 0, n, mask=ir.unequal(i * n, n * 4))
    assert str(simplify(k.finish().body)) == listing("""
        let effect: s64 = next()
        out[n + 5] = n
    """)


def test_a_copy_of_a_mutable_variable_is_not_trivial(k):
    total = k.mutable("total", 0)
    before = k.let("before", total)
    k.assign(total, 1)
    k.run("use", before)
    assert simplify(k.finish().body) == k.finish().body


def test_unrolling_leaves_a_tail_and_declares_a_buffer_once(k):
    with k.loop("i", k.argument("n", low=0), unroll=2) as i:
        k.store(k.allocate("tile", ir.Scalar.S64, 4), 0, i)
    assert str(unroll_loops(k.finish().body)) == listing("""
        private tile: s64[4]
        let i_split: s64 = (n / 2) * 2
        for i in range(0, i_split, 2):
            tile[0] = i
            tile[0] = i + 1
        for i.1 in range(i_split, n, 1):
            tile[0] = i.1
    """)


def test_common_subexpressions_reach_into_branches_and_not_into_loops(k):
    a, b = map(k.argument, "ab")
    k.run("use", a * b + 1, a * b + 2)
    k.run("use", k.let("again", a * b))
    with k.when(a < b):
        k.run("use", a * b)
    with k.loop("i", b):
        k.run("use", a * b)
    assert str(merge_common_exprs(k.finish().body)) == listing("""
        let common: s64 = a * b
        use(common + 1, common + 2)
        use(common)
        if a < b:
            use(common)
        for i in range(0, b, 1):
            use(a * b)
    """)


def test_what_may_change_or_is_guarded_is_not_merged(k):
    n, total = k.argument("n", low=0), k.mutable("total", 0)
    memory = k.buffer("memory", ir.Scalar.S64)
    for _ in range(2):
        k.run("use", total * 2, ir.load(memory, 0) * 2, NEXT * 2)
    k.run("use", ir.select(n > 0, 9 // n, 0), ir.select(n > 1, 9 // n, 0))
    assert merge_common_exprs(k.finish().body) == k.finish().body


def test_a_misspelt_pass_is_refused(monkeypatch):
    monkeypatch.setenv("DNNLPY_DISABLE_PASSES", "hoist_exprs, hoist_masks")
    with pytest.raises(ValueError, match="names 'hoist_masks'"):
        disabled_passes.__wrapped__()
