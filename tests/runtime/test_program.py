"""Programs of several plans, and the arena that holds their temporaries."""

import gc
import itertools
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_layer import BIAS, W, X, assert_equal, convolved

import dnnlpy as dn
from dnnlpy._runtime import arena, discovery
from dnnlpy._runtime.arena import Lifetime, plan_arena
from dnnlpy._runtime.linker import PlacedPlan, link, pack
from dnnlpy.codegen._plan import Place

SPANS = st.tuples(st.integers(0, 5000), st.integers(0, 12), st.integers(0, 6))


@given(st.lists(SPANS, max_size=30))
def test_temporaries_that_are_live_together_never_overlap(spans):
    lives = {i: Lifetime(size, first, first + more) for i, (size, first, more) in enumerate(spans)}
    offsets, total = plan_arena(lives)
    assert all(at % 64 == 0 and at + lives[i].size <= total for i, at in offsets.items())
    for a, b in itertools.permutations(lives, 2):
        if lives[a].first <= lives[b].first <= lives[a].last:
            low, high = sorted((a, b), key=offsets.get)
            assert offsets[low] + lives[low].size <= offsets[high]


def test_a_chain_needs_room_for_two_and_takes_what_was_freed_last():
    assert plan_arena({i: Lifetime(2**20, i, i + 1) for i in range(100)})[1] < 2.01 * 2**20
    lasts = {"early": 0, "between": 9, "late": 1}
    offsets, _ = plan_arena(
        {name: Lifetime(64, 0, last) for name, last in lasts.items()} | {"new": Lifetime(64, 2, 2)}
    )
    assert offsets["new"] == offsets["late"]


def test_planning_is_linear_among_many_gaps_that_are_too_small():
    def seconds(count):
        lives = {i: Lifetime(64, 0, i % 2 * count) for i in range(count)}
        lives |= {-i: Lifetime(4096, i, count) for i in range(1, count)}
        start = time.process_time()
        plan_arena(lives)
        return time.process_time() - start

    assert min(seconds(20_000) for _ in range(2)) < 30 * seconds(2_000)


@pytest.fixture(params=[False, True], ids=["in place", "staged"])
def three_layers(request, device, monkeypatch):
    """Makes a program from "x" to "y", through the two halves of one temporary."""
    if request.param:
        monkeypatch.setattr(dn.Device, "_reads_host", False)
    found = discovery.resolve(device)
    plan = dn.Convolution(X, W, BIAS, padding=1, device=device)._example_call.plan
    constants = {"w": W.copy(), "b": np.concatenate([BIAS * 0, BIAS])}
    layer = {"weights": Place("w"), "bias": Place("b", BIAS.nbytes)}

    def make(is_packed=False, size=2 * X.nbytes):
        packed = pack(found, found.target, PlacedPlan(plan, layer), constants) if is_packed else {}
        own = layer | {name: Place(name) for name in packed}
        ends = [Place("x"), Place("t"), Place("t", X.nbytes), Place("y")]
        plans = [PlacedPlan(plan, own | {"src": a, "dst": b}) for a, b in itertools.pairwise(ends)]
        return link(found, found.target, plans, ["x", "y"], constants | packed, {"t": size})

    return make


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_program_runs_its_plans_in_order(three_layers, is_packed):
    program = three_layers(is_packed)
    for kind in (np.array, dn.asarray):
        y = kind(np.full_like(X, np.nan))
        program.run_on([kind(X)], [y], are_new=True)
        assert_equal(y, convolved(convolved(convolved(X))))
    seconds = program.time_each([X, np.empty_like(X)], 3)
    assert len(seconds) == 3 and min(seconds) > 0


def test_an_arena_beyond_memory_is_refused(three_layers):
    with pytest.raises(MemoryError, match="the temporary arrays need"):
        three_layers(size=2**50)


def test_a_program_outlives_a_smaller_arena_and_a_large_one_is_freed(three_layers):
    small, y = three_layers(), np.empty_like(X)
    others = [three_layers(size=size) for size in (2**26, arena.MAX_SMALL_ARENA + 1)]
    for program in (small, *others):
        program.run_on([X], [y])
        assert_equal(y, convolved(convolved(convolved(X))))
    assert (small.device._stream, True) in arena._shared
    del others, program
    gc.collect()
    assert (small.device._stream, True) not in arena._shared


@pytest.mark.parametrize("step", [2, -1, 50])
def test_staging_keeps_the_gaps_of_out(device, monkeypatch, step):
    monkeypatch.setattr(dn.Device, "_reads_host", False)
    whole = np.full((2, 4, 9 * abs(step)), 7, "float32")
    expected = whole.copy()
    expected[..., ::step] = convolved(X[::-1])
    dn.Convolution(X, W, BIAS, padding=1, device=device)(X[::-1], out=whole[..., ::step])
    assert_equal(whole, expected)
