"""Fuzzes the parsers of keys and tuning tables. It needs atheris, and is not part of the tests:

python tests/fuzz/fuzz_tables.py -max_total_time=30
"""

import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dnnlpy.tuning", "dnnlpy._problems"]):
    from dnnlpy.tuning import ConvKey
    from dnnlpy.tuning._table import Table

SEEDS = (
    (Path(__file__).parents[1] / "tuning" / "version1.table").read_bytes(),
    b"xe_hpg dpas fwd s8:s8:s32 mb32(blocked) ic64ih56oc64oh56kh3ph1",
    b"cpu mad bwd_w f32:*:x16 mb0+ g2ic0id4ih0iw4oc2od1oh1ow1kd1kh2kw3sd2dw1pw-3_ndeconv",
)


def parse(data):
    """Any text is refused with a ValueError, or gives what prints and reads back the same."""
    text = data.decode("utf-8-sig", "surrogateescape")
    try:
        key = ConvKey.parse(text)
    except ValueError:
        pass
    else:
        assert ConvKey.parse(str(key)) == key
        assert ConvKey.parse(str(key).replace(f" {key.desc}", f" {key.canonical_desc}")) == key
        assert key.to_filter().distance(key) == 0
    try:
        table = Table.parse(text, "input")
    except ValueError as error:
        assert re.match(r"input:[0-9]+: ", str(error))
    else:
        assert str(Table.parse(str(table), "again")) == str(table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], parse)
        atheris.Fuzz()
