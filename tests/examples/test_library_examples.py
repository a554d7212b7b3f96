"""`make ocr` and `make speak`."""

import importlib.util
import json
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def run_example(library, name, *arguments):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed; `make ocr` adds it")
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("target", "variable"), [("ocr", "IMAGE"), ("speak", "TEXT")])
def test_make_passes_text_as_it_is(target, variable, tmp_path):
    text = '-It\'s $5, "$(HOME)" or `pwd`; 100% #1 *\nand \\ more'
    program = tmp_path / "python"
    program.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[2:]))\n")
    program.chmod(0o755)
    command = ["make", "--assume-old=.venv/libraries.done", f"BIN={tmp_path}", target]
    printed = subprocess.check_output(
        [*command, f"{variable}={text}"], cwd=ROOT, env={"PATH": os.environ["PATH"]}
    )
    assert json.loads(printed) == ["--", text]


@pytest.mark.slow
def test_the_sample_page_is_read(on_device):
    assert "segmentation" in run_example("rapidocr_onnxruntime", "read_photo.py")


@pytest.mark.slow
def test_a_sentence_is_spoken(on_device, tmp_path):
    run_example("piper", "speak.py", f"--output={tmp_path / 'hello.wav'}", "Hello, and welcome.")
    with wave.open(str(tmp_path / "hello.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert 0.5 < samples.size / sound.getframerate() < 4
    assert samples.std() > 1000
