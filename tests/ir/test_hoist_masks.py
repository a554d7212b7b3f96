"""What `hoist_send_masks` computes at the top of a group, and what it leaves."""

import pytest
from listing import listing

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir import hoist_send_masks


@pytest.fixture
def k():
    return ir.Builder("kernel")


def copy(k, at, mask):
    x = k.buffer("x", ir.Scalar.F32)
    k.store(x, at, ir.load(x, 0, 16, mask=mask), mask=mask)


def read(k, mask):
    k.run("use", ir.load(k.buffer("x", ir.Scalar.F32), 0, mask.type.lanes, mask=mask))


def hoisted(k, split_by_and):
    return str(hoist_send_masks(k.finish().body, "group", split_by_and))


@pytest.mark.parametrize("split_by_and", [False, True])
def test_a_mask_is_one_word_at_the_top_of_its_group_and_only_there(k, split_by_and):
    a, n = map(k.argument, "an")
    mask = ir.ramp(a, 16) < n
    with k.loop("i", n):
        read(k, mask)
        with k.group("group"), k.loop("j", n) as j:
            copy(k, j, mask)
        with k.group("other"):
            read(k, mask)
    assert hoisted(k, split_by_and) == listing("""
        for i in range(0, n, 1):
            use(x[0, lanes 16, if ramp<s64x16>(a, 1) < s64x16(n)])
            group:
                let mask: u16 = bits(ramp<s64x16>(a, 1) < s64x16(n))
                for j in range(0, n, 1):
                    x[j, lanes 16, if lanes<boolx16>(mask)] = x[0, lanes 16, if lanes<boolx16>(mask)]
            other:
                use(x[0, lanes 16, if ramp<s64x16>(a, 1) < s64x16(n)])
    """)  # noqa: E501


def three_conditions(k):
    lanes = ir.ramp(k.argument("a"), 8)
    a, b, c = lanes < 1, lanes < 2, lanes < 3
    with k.group("group"):
        for mask in ((a & b) & c, c & a, b):
            read(k, mask)


def test_a_conjunction_becomes_three_sub_masks_that_others_reuse(k):
    three_conditions(k)
    assert hoisted(k, split_by_and=True) == listing("""
        group:
            let mask: u16 = bits(ramp<s64x8>(a, 1) < s64x8(1))
            let mask.1: u16 = bits(ramp<s64x8>(a, 1) < s64x8(2))
            let mask.2: u16 = bits(ramp<s64x8>(a, 1) < s64x8(3))
            use(x[0, lanes 8, if lanes<boolx8>((mask & mask.1) & mask.2)])
            use(x[0, lanes 8, if lanes<boolx8>(mask.2 & mask)])
            use(x[0, lanes 8, if lanes<boolx8>(mask.1)])
    """)


def test_without_splitting_each_mask_is_kept_whole(k):
    three_conditions(k)
    lines = hoisted(k, split_by_and=False).splitlines()
    assert [line.count("&") for line in lines[1:4]] == [2, 1, 0]
    assert [line.split()[-1] for line in lines[4:]] == [
        f"lanes<boolx8>({name})])" for name in ("mask", "mask.1", "mask.2")
    ]


def test_only_splitting_frees_the_fixed_part_of_a_changing_mask(k):
    a, n = map(k.argument, "an")
    with k.group("group"), k.loop("i", n) as i:
        read(k, k.let("inside", (i < a) & (k.let("row", a * 2) < n)))
    assert hoisted(k, split_by_and=False) == str(k.finish().body)
    assert hoisted(k, split_by_and=True) == listing("""
        group:
            let mask: bool = (a * 2) < n
            for i in range(0, n, 1):
                use(x[0, if mask & (i < a)])
    """)


def test_an_inner_group_takes_what_the_outer_one_cannot(k):
    a, n = map(k.argument, "an")
    with k.group("group"), k.loop("i", n) as i, k.group("group"):
        read(k, (ir.ramp(a, 4) < n) & (i < a))
    assert hoisted(k, split_by_and=True) == listing("""
        group:
            let mask: u16 = bits(ramp<s64x4>(a, 1) < s64x4(n))
            for i in range(0, n, 1):
                group:
                    let mask.1: bool = i < a
                    use(x[0, lanes 4, if boolx4(mask.1) & lanes<boolx4>(mask)])
    """)


def test_masks_that_read_memory_change_or_may_trap_stay(k):
    n, count = k.argument("n", low=0), k.mutable("count", 0)
    with k.group("group"), k.when(n > 0):
        k.assign(count, count + 1)
        for value in (count, ir.load(k.buffer("limits", ir.Scalar.S64), 0), 9 // n):
            read(k, value < n)
    assert hoisted(k, split_by_and=True) == str(k.finish().body)
