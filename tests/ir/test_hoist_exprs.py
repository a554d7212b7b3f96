"""What `hoist_exprs` moves, where to, and what it leaves."""

import pytest
from listing import listing

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir import hoist_exprs
from dnnlpy.ir._stmt import Let


@pytest.fixture
def k():
    return ir.Builder("kernel")


def hoisted(k, reserved_regs=0, registers=128, register_bytes=32):
    return hoist_exprs(k.finish().body, reserved_regs, registers, register_bytes)


def test_parts_of_a_sum_go_as_far_out_as_each_can(k):
    a, b, n = map(k.argument, "abn")
    with k.loop("i", n) as i, k.loop("j", n) as j:
        k.run("use", a + j + i - b + 8)
        k.run("use", a + j + i - b + 16)
    assert str(hoisted(k)) == listing("""
        let hoisted: s64 = a - b
        for i in range(0, n, 1):
            let hoisted.1: s64 = hoisted + i
            for j in range(0, n, 1):
                use((hoisted.1 + j) + 8)
                use((hoisted.1 + j) + 16)
    """)


def test_a_chain_of_lets_takes_one_register(k):
    a, b, n = map(k.argument, "abn")
    with k.loop("i", n) as i, k.loop("j", n) as j:
        area = k.let("area", a * b)
        k.run("use", k.let("volume", area * n) * j + i)
    assert str(hoisted(k, 127)) == listing("""
        let volume: s64 = (a * b) * n
        for i in range(0, n, 1):
            for j in range(0, n, 1):
                use((volume * j) + i)
    """)


def test_float_sums_are_not_regrouped(k):
    x, y = (k.argument(name, ir.Scalar.F32) for name in "xy")
    with k.loop("i", 9) as i:
        k.run("use", x + ir.cast(i, ir.Scalar.F32) + y, x * y)
    assert str(hoisted(k)) == listing("""
        let hoisted: f32 = x * y
        for i in range(0, 9, 1):
            use((x + f32(i)) + y, hoisted)
    """)


@pytest.mark.parametrize("budget", [-1, 0, 1, 2, 3, 4])
def test_the_most_valuable_go_first(k, budget):
    a, b, n = k.argument("a"), k.argument("b", low=1), k.argument("n")
    with k.loop("i", n):
        k.run("use", a * b, a // b, a * a * a)
    lets = [str(s.value) for s in hoisted(k, 16 - budget, registers=16).body if isinstance(s, Let)]
    assert lets == ["a / b", "(a * a) * a", "a * b"][: max(budget, 0)]


def test_an_inner_loop_is_served_before_an_outer_one(k):
    a, b, n = k.argument("a"), k.argument("b", low=1), k.argument("n")
    with k.loop("i", n) as i:
        k.run("use", a // b)
        with k.loop("j", n):
            k.run("use", a * i)
    assert str(hoisted(k, 127)) == listing("""
        for i in range(0, n, 1):
            use(a / b)
            let hoisted: s64 = a * i
            for j in range(0, n, 1):
                use(hoisted)
    """)


def test_loops_in_a_row_each_have_the_whole_budget(k):
    a, b, n = map(k.argument, "abn")
    with k.loop("i", n):
        for value in (a * a, b * b):
            with k.loop("j", n):
                k.run("use", value)
    assert str(hoisted(k, 127)) == listing("""
        for i in range(0, n, 1):
            let hoisted: s64 = a * a
            for j in range(0, n, 1):
                use(hoisted)
            let hoisted.1: s64 = b * b
            for j.1 in range(0, n, 1):
                use(hoisted.1)
    """)


@pytest.mark.parametrize(
    ("scalar", "register_bytes", "fit"),
    [(ir.Scalar.S64, 32, 8), (ir.Scalar.S32, 4, 8), (ir.Scalar.S64, 4, 4), (ir.Scalar.S64, 2, 2)],
)
def test_a_value_costs_the_registers_that_it_fills(k, scalar, register_bytes, fit):
    with k.loop("i", 9):
        k.run("use", *(k.argument("a", scalar) * factor for factor in range(2, 14)))
    body = hoisted(k, 120, register_bytes=register_bytes).body
    assert sum(isinstance(stmt, Let) for stmt in body) == fit


def test_what_may_change_or_trap_stays(k):
    a, n = k.argument("a"), k.argument("n", low=0)
    memory, total = k.buffer("memory", ir.Scalar.S64), k.mutable("total", 0)
    with k.loop("i", n):  # which does not run where n is 0
        k.run("use", a // n, a % n, total * 2, ir.load(memory, a) * 2)
        k.run("use", ir.call("next", a, pure=False) * 2, ir.call("read", ir.address(memory, a)))
    assert hoisted(k) == k.finish().body


def test_a_range_that_holds_only_under_a_branch_moves_no_division(k):
    a, n = k.argument("a"), k.argument("n", low=0)
    with k.loop("i", 9) as i, k.when(i < n):
        k._add(Let(positive := ir.Var("positive", n.type, low=1), n))
        k.run("use", a // positive)
    assert hoisted(k) == k.finish().body
