"""`dnnlpy tune`: once for real, and its decisions with a clock and candidates of the test's own."""

import csv
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tuning_requests import request_of

import dnnlpy as dn
from dnnlpy._cli import main, tune
from dnnlpy._timing import search
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning import _choose, _revision, _store, _table
from dnnlpy.verify._check import CheckOutcome

PROBLEM = ("--conv", "--alg=direct", "mb1ic8ih6oc32kh3ph1")
SCHEDULES = [Schedule.of("direct", number=number) for number in range(8)]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "user.table"
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(path))
    return path


@pytest.fixture
def run(device):
    return lambda *words: main(["tune", f"--device={device}", *words])


def test_what_is_saved_is_used(run, device, table, capsys, monkeypatch):
    model = _choose.model_of(dn.empty(1, "float32", device=device).device.target)
    every = model.candidates
    monkeypatch.setattr(model, "candidates", lambda *arguments: every(*arguments)[:2])
    monkeypatch.setattr(search._Contender, "is_clearly_faster", True)
    assert run(*PROBLEM, "--budget=600", "--dir=BWD_W", PROBLEM[-1], "--pool", "ic1iw4kw2") == 0
    assert capsys.readouterr().out.endswith("1 tuned, 0 failed, 2 skipped\n")

    def layer():
        src, w = dn.Spec((1, 8, 6, 6), "float32", "channels_last"), np.ones((32, 8, 3, 3), "f")
        return dn.Convolution(
            src, w, np.ones(32, "f"), padding=1, algorithm="direct", device=device
        )

    (entry,), tuned = _store.read(table), layer()
    assert (entry.filter, entry.layout) == (tuned.key.to_filter(), "channels_last")
    assert tuned._runner.schedule == entry.schedule
    problem = tuned._example_call.binding.problem
    other = next(s for s in model.candidates(problem, tuned._runner.target) if s != entry.schedule)
    _store.save(table, [_table.Entry(entry.filter, entry.layout, other, entry.forced)])
    assert layer()._runner.schedule == other

    assert main(["tune", "--export=user"]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["desc"], row["algorithm"]) == ("ic8ih6oc32oh6kh3ph1", "direct(forced)")


@pytest.fixture
def machine(monkeypatch):
    """Schedule i takes `times[i]` ms, times `noise()`. Checking it takes a second."""
    machine = SimpleNamespace(now=0.0, times=[10] * 8, noise=lambda: 1, wrong=(), interrupt=None)
    machine.checked = []
    model = SimpleNamespace(
        default=lambda *_: SCHEDULES[0], candidates=lambda *_: SCHEDULES, applies=lambda *_: True
    )
    request = request_of("cpu", dn.conv, np.zeros((1, 2, 9), "f"), np.zeros((2, 2, 3), "f"))

    def number():
        return _revision.revision().schedule.get("number")

    def work():
        machine.now += machine.times[number()] * machine.noise() / 1e3

    def check(case, device):
        if number() == machine.interrupt:
            raise KeyboardInterrupt
        machine.now += 1
        machine.checked.append(number())
        return (
            CheckOutcome("failed", ("[0] is 1",))
            if number() in machine.wrong
            else CheckOutcome("passed")
        )

    def prepare(case, device):
        return SimpleNamespace(run=work)

    clock = SimpleNamespace(perf_counter=lambda: machine.now)
    for module, name, value in [
        (search, "time", clock), (tune, "time", clock), (search, "check", check),
        (search, "prepare", prepare), (search, "_request_of", lambda *_: request),
        (search, "model_of", lambda _: model), (_choose, "model_of", lambda _: model),
        (_table, "space_of", lambda _: {"direct": {"number": range(8)}}),
        (_choose, "space_of", lambda _: {"direct": {"number": range(8)}}),
        (_store, "shipped", _table.Table),
    ]:  # fmt: skip
        monkeypatch.setattr(module, name, value)
    return machine


def saved(table):
    return [entry.schedule.get("number") for entry in _store.read(table)]


def test_the_fastest_right_candidate_wins(run, machine, table, capsys):
    machine.times, machine.wrong = [10, 12, 9, 1, 7, 8, 20, 9], (3,)
    assert run(*PROBLEM) == 1
    assert (saved(table), machine.checked) == ([4], list(range(8)))
    assert "FAILED, and left out: direct number=3\n    [0] is 1" in capsys.readouterr().out


def test_nothing_is_saved_where_the_default_is_wrong(run, machine, table):
    machine.wrong = (0,)
    assert (run(*PROBLEM), saved(table)) == (1, [])


def test_nothing_is_saved_unless_the_default_is_clearly_beaten(run, machine, table):
    machine.times[5] = 9.8
    assert (run(*PROBLEM), saved(table)) == (0, [])


def test_an_entry_that_is_no_longer_faster_is_removed(run, machine, table):
    machine.times[5] = 5
    assert (run(*PROBLEM), saved(table)) == (0, [5])
    machine.times[5] = 15
    assert (run(*PROBLEM), saved(table)) == (0, [])


def test_noise_and_drift_beat_no_default(run, machine, table):
    rng, calls = random.Random(0), itertools.count()
    machine.noise = lambda: rng.uniform(0.9, 1.1) * 0.995 ** next(calls)
    assert (run(*PROBLEM), saved(table)) == (0, [])


def test_the_budget_is_kept(run, machine, table, capsys):
    machine.times[2] = machine.times[7] = 5
    assert run(*PROBLEM, "--budget=5") == 0
    assert (saved(table), machine.checked) == ([2], [0, 1, 2, 3])
    assert machine.now <= 5
    assert run(*PROBLEM, *PROBLEM[-1:] * 9, "--budget=1") == 0
    assert saved(table) == [2]  # a short search does not undo a longer one
    assert capsys.readouterr().out.endswith("1 tuned, 0 failed, 9 skipped\n")


def test_an_interrupt_keeps_what_was_found(run, machine, table):
    machine.times[2], machine.times[6], machine.interrupt = 5, 1, 4
    assert (run(*PROBLEM), saved(table)) == (130, [2])


def test_a_bad_table_is_reported_before_any_work(run, machine, table, capsys):
    table.parent.mkdir()
    table.write_text("\nnonsense\n")
    assert (run(*PROBLEM), machine.checked) == (2, [])
    assert f"{table}:2: " in capsys.readouterr().err


def test_the_reference_is_refused(capsys):
    assert main(["tune", "--device=reference", *PROBLEM]) == 2
    assert "no parameters to tune" in capsys.readouterr().err
