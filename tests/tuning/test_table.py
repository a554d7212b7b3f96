"""Tables as text and as files."""

import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dnnlpy.tuning import _store
from dnnlpy.tuning._table import Entry, Table

FROZEN = Path(__file__).with_name("version1.table")  # as first released; never edit it
FILTER = "xe_hpg dpas fwd x8:x8:* mb32+(blocked) ic64ih56oc64oh56kh3ph1"
LINE = f"{FILTER} plain direct columns=32 rows=64"
HEADER = "# dnnlpy tuning table, version 1\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my.table"


def lines(table):
    return list(map(str, table))


def test_a_table_of_version_1_reads_and_prints_the_same():
    table = _store.read(FROZEN)
    assert str(table) == FROZEN.read_text()
    entry = list(table)[-1]
    assert (str(entry.filter), entry.layout, entry.forced) == (FILTER, "channels_last", True)
    assert entry.schedule.algorithm == "direct"
    assert entry.schedule.get("rows") == 128


def test_shipped_tables_are_sorted_and_round_trip():
    files = Path(__file__).parents[2].glob("kernels/*.table")
    texts = [file.read_text() for file in files]
    tables = [Table.parse(text, "shipped") for text in texts]
    assert list(map(str, tables)) == texts
    assert lines(_store.shipped()) == sorted(line for table in tables for line in lines(table))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b" \t\n\n  "),
        lambda text: text.replace(b" ", b"\t "),
        lambda text: text.replace(b"\n", b"\n# caf\xe9\n"),
        lambda text: text.rstrip() + b" # the last",
        lambda text: b"\n".join(reversed(text.splitlines())),
        lambda text: text + text,
        lambda text: text.partition(b"\n")[2],
    ],
)
def test_how_a_file_was_saved_changes_nothing(path, change):
    path.write_bytes(change(FROZEN.read_bytes()))
    assert lines(_store.read(path)) == lines(_store.read(FROZEN))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("what\x1b[2J", r"'what\\x1b\[2J' is no entry"),
        (LINE.replace("mb32", "32"), "batch '32"),
        (LINE.replace("plain", "nhwc"), "layout must be one of"),
        (LINE.replace("direct", "fft"), "algorithm must be one of"),
        (LINE.replace("rows=64", "lines=64"), "not 'lines'"),
        (LINE.replace("rows=64", "rows=63"), r"rows=63 must be in \(16, "),
        (LINE.replace("rows=64", "rows=6.4"), "name=integer"),
        (LINE + " rows=64", "rows is given twice"),
        (LINE.replace("rows=64", "rows=32"), "line 2 has this filter and layout too"),
        (HEADER.replace("1", "2"), "format version 2, and this dnnlpy reads version 1"),
    ],
)
def test_a_bad_line_is_reported_and_the_file_is_left_alone(path, line, cause):
    path.write_text(text := f"{HEADER}{LINE}\n\n{line}\n")
    with pytest.raises(ValueError, match=rf"my\.table:4: .*{cause}"):
        _store.save(path, [Entry.parse(LINE)])
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf16_table_says_so_and_is_left_alone(path, encoding):
    path.write_text(HEADER + LINE, encoding)
    with pytest.raises(ValueError, match=r"my\.table .*UTF-16.*save it as UTF-8"):
        _store.save(path, [Entry.parse(LINE)])
    assert path.read_text(encoding) == HEADER + LINE


def test_saving_merges_sorts_and_keeps_comments_links_and_permissions(path):
    other = LINE.replace("xe_hpg", "xe_hp")
    path.write_bytes(f"# caf\xe9\n{LINE}\n# the end\n".encode("latin-1"))
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    _store.save(link, [Entry.parse(LINE.replace("=64", "=32")), Entry.parse(other)])
    assert path.read_text("latin-1") == (
        f"{HEADER}{other}\n# caf\xe9\n{LINE.replace('=64', '=32')}\n# the end\n"
    )
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def saver(path, code):
    prelude = (
        "import os, sys; from dnnlpy.tuning._store import save; "
        "from dnnlpy.tuning._table import Entry; _, path, line = sys.argv\n"
    )
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, "-c", prelude + code, path, LINE], cwd=root)


def test_tuners_that_save_at_once_lose_nothing(path):
    code = "for i in range({}, 45, 3): save(path, [Entry.parse(line.replace('mb32', f'mb{{i}}'))])"
    assert [each.wait() for each in [saver(path, code.format(n)) for n in range(3)]] == [0, 0, 0]
    assert sorted(entry.filter.batch for entry in _store.read(path)) == list(range(45))


def test_a_process_killed_while_saving_leaves_the_old_table(path):
    path.write_bytes(FROZEN.read_bytes())
    code = "os.fsync = lambda _: os.kill(os.getpid(), 9); save(path, [Entry.parse(line)])"
    assert saver(path, code).wait() == -signal.SIGKILL
    assert path.read_bytes() == FROZEN.read_bytes()
    _store.save(path, [Entry.parse(LINE)])  # neither its lock nor its draft is in the way
    assert LINE in lines(_store.read(path))


def test_a_full_disk_leaves_the_old_table(path, monkeypatch):
    def full(_):
        raise OSError(28, os.strerror(28))

    path.write_bytes(FROZEN.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        _store.save(path, [Entry.parse(LINE)])
    assert path.read_bytes() == FROZEN.read_bytes()


def test_csv():
    Table([Entry.parse(LINE)]).write_csv(file := io.StringIO())
    assert file.getvalue().splitlines() == [
        "hardware,instruction,direction,types,batch,desc,layout,algorithm,parameters",
        FILTER.replace(" ", ",") + ",plain,direct,columns=32 rows=64",
    ]
