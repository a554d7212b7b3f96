"""Which schedule a convolution gets. A small model stands in, so that the real ones may change."""

import numpy as np
import pytest
from tuning_requests import request_of

import dnnlpy as dn
from dnnlpy.codegen._cpu.convolution import planning as _cpu
from dnnlpy.codegen._schedule import Schedule
from dnnlpy.tuning import _choose, _revision, _store
from dnnlpy.tuning._table import Table

DEFAULT = Schedule.of("direct", rows=1, depth=5)
WINOGRAD = Schedule.of("winograd", tile=2)
SPACE = {"direct": {"rows": range(1, 9), "depth": range(9)}, "winograd": {"tile": (2, 4)}}


class Model:
    def default(self, problem, target, reused):
        return WINOGRAD if problem.algorithm == "winograd" else DEFAULT

    def candidates(self, problem, target):
        return [DEFAULT, WINOGRAD]

    def applies(self, problem, target, schedule):
        return problem.algorithm in ("auto", schedule.algorithm) and schedule != DEFAULT.but(rows=8)


def line(choices, batch="mb2+", types="f32:f32:*", layout="plain"):
    return f"cpu:avx2 mad fwd {types} {batch}(blocked) ic2iw9oc2ow7kw3pw0 {layout} {choices}\n"


def chosen(batch=4, algorithm="auto", reused=True):
    x, w = np.zeros((batch, 2, 9), np.float32), np.zeros((2, 2, 3), np.float32)
    return _choose.choose(*request_of("cpu", dn.conv, x, w, algorithm=algorithm)[:3], reused)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(_cpu, "SPACE", SPACE)
    monkeypatch.setattr(_choose, "model_of", lambda target: Model())
    monkeypatch.setattr(_store, "shipped", Table)
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(tmp_path / "user.table"))
    return tmp_path / "user.table"


def test_a_miss_goes_to_the_model(table):
    assert chosen() == DEFAULT
    table.write_text(line("direct rows=2", "mb5+") + line("direct rows=3", layout="channels_last"))
    assert chosen() == DEFAULT


def test_the_nearest_match_wins_and_of_equals_the_users(table, monkeypatch):
    shipped = Table.parse(line("direct rows=2", "mb2+") + line("direct rows=3", "mb4+"), "shipped")
    monkeypatch.setattr(_store, "shipped", lambda: shipped)
    table.write_text(line("direct rows=4", "mb2+") + line("direct rows=5", "mb8+"))
    assert [chosen(batch).get("rows") for batch in (1, 2, 3, 4, 7, 9)] == [1, 4, 4, 3, 3, 5]


def test_of_equals_the_narrowest_wins(table):
    table.write_text(line("direct rows=2") + line("direct rows=3", types="f32:f32:f32"))
    assert chosen() == DEFAULT.but(rows=3)


def test_an_entry_that_does_not_apply_gives_way_to_the_next(table):
    table.write_text(line("direct rows=8", "mb4+") + line("direct rows=2 depth=0"))
    assert chosen() == Schedule.of("direct", rows=2, depth=0)


def test_an_entry_changes_the_algorithm_only_where_it_was_open_and_weights_are_kept(table):
    table.write_text(line("winograd tile=4"))
    assert chosen() == chosen(algorithm="winograd", reused=False) == WINOGRAD.but(tile=4)
    assert chosen(algorithm="direct") == chosen(reused=False) == DEFAULT


def test_a_forced_entry_is_no_reason_to_prefer_its_algorithm(table):
    table.write_text(line("winograd(forced) tile=4"))
    assert (chosen(), chosen(algorithm="winograd")) == (DEFAULT, WINOGRAD.but(tile=4))
    table.write_text(line("direct(forced) rows=2") + line("winograd tile=4"))
    assert (chosen(), chosen(algorithm="direct")) == (WINOGRAD.but(tile=4), DEFAULT.but(rows=2))


def test_a_change_of_the_table_is_noticed(table):
    revisions = [_revision.revision()]
    for rows in (2, 3):
        _store.save(table, Table.parse(line(f"direct rows={rows}"), "new"))
        revisions.append(_revision.revision())
        assert chosen().get("rows") == rows
    assert len(set(revisions)) == 3
    table.write_text("broken")
    with pytest.raises(ValueError, match=r"user\.table:1: "):
        chosen()
    table.unlink()
    assert chosen() == DEFAULT


def test_a_table_that_is_a_folder_is_named(table):
    table.mkdir()
    with pytest.raises(ValueError, match=r"user\.table cannot be read"):
        chosen()


def test_forcing():
    with _choose.forcing(WINOGRAD):
        assert chosen() == WINOGRAD
        assert _revision.revision() is not None
        with pytest.raises(ValueError, match="does not apply"):
            chosen(algorithm="direct")
    assert (chosen(), _revision.revision()) == (DEFAULT, None)
