"""Fuzzes the descriptor and batch-file parsers. It needs atheris, and is not part of the tests:

python tests/fuzz/fuzz_parsers.py -max_total_time=60
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dnnlpy"]):
    from dnnlpy._benchdnn.batch import Suite
    from dnnlpy._benchdnn.errors import InputError

SEEDS = (
    b'--conv --dir=FWD_I,BWD_W --mb=0,3 --cfg=u8s8f32 --stag=axb g2ic4oc6id5kd3sd2dd1n"a*2"',
    b"--deconv --dt=f16, \\\n bf16 # note\n--match=.*kh3 ic1oc1ih5oh9kh3iw4kw2pw1 --reset",
    b"--pool --cfg=S8U8 --alg=avg_p --tag=aBx16b --attr-post-ops=add:f32:per_oc+sum:2:1 ic3iw9kw2",
    b"--brgemm --bs=2 --ld=:9: --alpha=1e+1 --attr-post-ops=select:f32.2.abx:0+clip:0:6 2x3:3x4_nx",
    b"--conv --attr-scales=src:common:2+wei:per_oc:f16 --attr-zero-points=dst:2 ic1oc1iw1kw1",
    b"--conv --strides=::,1x1:: --attr-dropout=0 -v1 ic1oc1iw1kw1 --batch=input",
)


def parse(data):
    """Any file is refused with an InputError, or gives problems that print and read back."""
    if b"/" in data:  # so that --batch stays inside the scratch folder
        return
    Path("input").write_bytes(data)
    try:
        suite = Suite(["--batch=input"])
    except InputError:
        return
    for case in suite.sample(3):
        (again,) = Suite(case.words)
        assert again == case, case.words
        assert case.unsupported or min(case.flops, case.bytes, case.repeats) >= 0


if __name__ == "__main__":
    findings = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("corpus").mkdir()
        for number, seed in enumerate(SEEDS):
            Path("corpus", str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, f"-artifact_prefix={findings}/", "-timeout=10", "corpus"], parse)
        atheris.Fuzz()
