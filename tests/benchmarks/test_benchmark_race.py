from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from benchmarks.agreement import DisagreementError, check_model
from benchmarks.contestants import CONTESTANTS, Contestant, Runner
from benchmarks.networks import alone, conv
from benchmarks.race import Race, RaceError
from benchmarks.suites import Pace
from benchmarks.worker import Worker
from benchmarks.workloads import Product

PRODUCT, PACE = Product("small", 16), Pace(rounds=3, seconds=0.001)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slightly_off", "faulty and numpy disagree by 1.0e-03"),
        ("not_a_number", "disagree by nan"),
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


def test_a_contestant_that_this_cpu_cannot_run_gets_no_turns():
    here = {"PYTHONPATH": str(Path(__file__).parent)}
    contestants = {**CONTESTANTS, "absent": Contestant("fake_contestants:unavailable", 2e-4, here)}
    with closing(Race(contestants)) as race:
        timing = race.time(PRODUCT, ["numpy", "absent"], PACE)
    assert {name: len(turns) for name, turns in timing.turns.items()} == {"numpy": 3, "absent": 0}


def test_every_call_is_waited_for():
    events = []
    worker = Worker()
    worker.runner = Runner(lambda: events.append("run"), np.asarray, lambda: events.append("wait"))
    worker.turn(0.001)
    assert len(events) > 2
    assert events == ["run", "wait"] * (len(events) // 2)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ({"dnnlpy": 1e-4, "openvino": 0}, None),
        ({"dnnlpy": 3e-4, "openvino": 3e-4}, "dnnlpy and PyTorch disagree by 3.0e-04"),
        ({"dnnlpy-bf16": 0.009, "openvino-bf16": 0.001}, None),
        ({"dnnlpy-bf16": 0.14, "openvino-bf16": 0.1}, None),
        ({"dnnlpy-bf16": 0.16, "openvino-bf16": 0.1}, "errs by 16.00%, over 15.00%"),
        ({"dnnlpy-bf16": np.nan}, "disagree by nan"),
    ],
)
def test_a_model_is_held_to_pytorchs_result(errors, message):
    results = {name: np.full(4, 1.0 + error) for name, error in errors.items()}
    if message is None:
        assert check_model(results, np.ones(4), CONTESTANTS) == pytest.approx(errors)
    else:
        with pytest.raises(DisagreementError, match=message):
            check_model(results, np.ones(4), CONTESTANTS)


def test_contestants_get_equal_turns_and_are_stopped_between_them():
    with closing(Race()) as race:
        timing = race.time(*alone([conv((1, 8, 6, 6), 8, 3)]), ["dnnlpy", "dnnlpy-1-thread"], PACE)
        processes = [worker.process for worker in race.processes.values()]
        for process in processes:
            assert "State:\tT" in Path(f"/proc/{process.pid}/status").read_text()
    assert [len(turns) for turns in timing.turns.values()] == [3, 3]
    assert timing.path not in ("", "reference")
    assert [process.poll() for process in processes] == [-9, -9]
