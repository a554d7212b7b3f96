"""`dnnlpy tune` of release 0.1.0 wrote `released.table`, on a CPU with VNNI. Never edit it."""

from pathlib import Path

import pytest
from tuning_requests import noted_request

from dnnlpy._benchdnn.batch import Suite
from dnnlpy._timing.workload import prepare
from dnnlpy.tuning import _choose, _store

TABLE = Path(__file__).with_name("released.table")
# What was tuned for each line of the table.
PROBLEMS = [
    "--conv --alg=auto --dt=u8:s8:u8 mb1ic32ih8oc32kh1",
    "--conv --dir=BWD_D mb1ic16ih8oc32kh1",
    "--conv --alg=auto g32mb1ic32ih14oc32kh3ph1",
    "--deconv mb1ic16ih4oc16kh2sh2",
    "--conv --alg=direct --stag=abx mb1ic16ih8oc32kh3ph1",
    "--conv --alg=auto mb1ic64ih14oc64kh3ph1",
    "--conv --alg=wino mb2ic32iw30oc32kw5",
    "--conv --alg=auto --dt=bf16 mb1ic16ih8oc32kh1",
    "--conv --alg=auto mb1ic16ih8oc32kh1",
]


def test_it_reads_and_prints_the_same():
    table = _store.read(TABLE)
    assert str(table) == TABLE.read_text()
    assert len(list(table)) == len(PROBLEMS)
    assert {entry.schedule.algorithm for entry in table} == {"direct", "depthwise", "winograd"}


@pytest.mark.parametrize(("line", "problem"), list(enumerate(PROBLEMS)))
def test_each_entry_is_still_taken(line, problem, tmp_path, monkeypatch):
    entry = list(_store.read(TABLE))[line]
    # So that it also holds on a CPU without AVX-512 or VNNI.
    text = str(entry).replace("cpu:avx512", "cpu")
    (tmp_path / "table").write_text(f"{text}\n{text.replace('dp4a', 'mad')}\n")
    monkeypatch.setenv("DNNLPY_TUNING_TABLE", str(tmp_path / "table"))
    if not text.startswith("cpu"):
        monkeypatch.setenv("DNNLPY_ARCH", entry.filter.hardware)
    (case,) = Suite(problem.split())
    request = noted_request(lambda: prepare(case, "cpu").run())
    assert _store.lookup(_choose.key_of(*request[:3]), entry.layout)[0].schedule == entry.schedule
    assert _choose.tuned_or_modelled(request) == entry.schedule
