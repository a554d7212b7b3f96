"""Races that are held to AVX2, and races against peers that saturate."""

import argparse
from contextlib import closing
from pathlib import Path

from benchmarks import __main__ as command
from benchmarks import holds, report, saturation
from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.race import Race
from benchmarks.results import Results, Timing
from benchmarks.suites import SUITES, Pace

PACE = Pace(rounds=1, seconds=0)


def test_a_hold_reaches_our_kernels_and_leaves_out_who_cannot_be_held(monkeypatch):
    monkeypatch.setattr(holds, "has_avx512", lambda: True)
    monkeypatch.setenv("DNNLPY_CPU_ISA", "amx")
    with closing(Race(hold=holds.HOLDS["avx2"])) as race:
        timing = race.time(saturation.PROBE, ["dnnlpy-int8", "onnxruntime-int8"], PACE)
        assert list(race.processes) == ["dnnlpy-int8"]
    assert timing.path == "cpu:avx2:direct" and timing.turns["onnxruntime-int8"] == []


def test_only_a_cpu_with_avx512_runs_the_main_suites_again(monkeypatch):
    args = argparse.Namespace(hold=None, held_too=True, suites=["layers", "start"])
    for has_avx512, held in (False, {}), (True, {"avx2": ["layers"]}):
        monkeypatch.setattr(holds, "has_avx512", lambda found=has_avx512: found)
        assert command._passes(args) == {None: args.suites, **held}
    assert set(holds.HELD_SUITES) <= set(SUITES)


def test_a_peer_that_saturates_is_found_out_and_still_timed():
    here = {"PYTHONPATH": str(Path(__file__).parent)}
    fakes = {"openvino-int8": "saturating_bytes", "onednn-int8": "exact_bytes"}
    contestants = {
        name: Contestant(f"fake_contestants:{f}", 1e-2, here) for name, f in fakes.items()
    }
    with closing(Race({**CONTESTANTS, **contestants})) as race:
        timing = race.time(saturation.PROBE, list(fakes), PACE)
    assert timing.saturating == ["openvino-int8"] and all(timing.turns.values())


def test_the_report_gives_both_figures_and_names_the_hold():
    turns = {"dnnlpy-int8": [1], "openvino-int8": [0.5], "onnxruntime-exact-int8": [2]}
    timings = {SUITES["int8-full"].workloads[0].name: Timing(turns, saturating=["openvino-int8"])}
    scores = report.scores({"avx2/int8-full": Results(timings)})
    assert {score.comparison.title: score.ratio for score, _ in scores} == {
        "int8 with full-range weights / exact peers, held to AVX2": 2,
        "int8 with full-range weights, held to AVX2 (peers saturate)": 0.5,
    }
