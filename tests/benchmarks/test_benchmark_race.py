from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.contestants import CONTESTANTS, Contestant
from benchmarks.networks import alone, conv
from benchmarks.race import Race, RaceError
from benchmarks.suites import Pace
from benchmarks.workloads import Product

PRODUCT, PACE = Product("small", 16), Pace(rounds=3, seconds=0.001)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slightly_off", "faulty and numpy disagree on small by 1.0e-03"),
        ("not_a_number", "disagree on small by nan"),
        ("short", "240 values against 256"),
        ("raising", "ValueError: no such layout"),
        ("dying", "faulty died with status 3"),
    ],
)
def test_a_faulty_contestant_is_caught(fault, message):
    here = {"PYTHONPATH": str(Path(__file__).parent)}
    contestants = {**CONTESTANTS, "faulty": Contestant(f"fake_contestants:{fault}", 2e-4, here)}
    with closing(Race(contestants)) as race, pytest.raises(RaceError, match=message):
        race.time(PRODUCT, ["faulty", "numpy"], PACE)


def test_contestants_get_equal_turns_and_are_stopped_between_them():
    with closing(Race()) as race:
        timing = race.time(*alone([conv((1, 8, 6, 6), 8, 3)]), ["dnnlpy", "dpctl"], PACE)
        processes = [worker.process for worker in race.processes.values()]
        for process in processes:
            assert "State:\tT" in Path(f"/proc/{process.pid}/status").read_text()
    assert [len(turns) for turns in timing.turns.values()] == [3, 3]
    assert timing.path not in ("", "reference")
    assert [process.poll() for process in processes] == [-9, -9]
