"""Real libraries, unchanged, give the same answers on dnnlpy and on ONNX Runtime."""

import importlib.util
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from tolerances import F32_LARGE, F32_MODEL

ROOT = Path(__file__).parents[2]


@pytest.fixture
def answers(python, tmp_path, on_device):
    """Gives a job's answers for some of its inputs: on dnnlpy, and then on ONNX Runtime."""

    def on(runtime, job, inputs):
        path = tmp_path / "answers"
        python(f"""
            import pickle, sys
            sys.path.insert(0, {str(ROOT)!r})
            if {runtime!r} != "onnxruntime":
                import dnnlpy.onnxruntime
                dnnlpy.onnxruntime.install()
            from benchmarks.library_jobs import {job}

            serve, inputs = {job}()
            with open({str(path)!r}, "wb") as file:
                pickle.dump([serve(inputs[i]) for i in {inputs}], file)
            assert sys.modules["onnxruntime"].__name__ == {runtime!r}
        """)
        return pickle.loads(path.read_bytes())

    return lambda job, *inputs: [on(r, job, inputs) for r in ("dnnlpy.onnxruntime", "onnxruntime")]


def needs_package(name):
    is_missing = importlib.util.find_spec(name) is None
    return pytest.mark.skipif(is_missing, reason=f"{name} is not installed; `make bench` adds it")


def test_magika(answers):
    ours, theirs = ([*itertools.chain(*lists)] for lists in answers("magika", 0, 2, 3, 4))
    assert [label for label, _ in ours] == [label for label, _ in theirs]
    np.testing.assert_allclose([s for _, s in ours], [s for _, s in theirs], atol=F32_MODEL)


def test_silero_vad(answers):
    ours, theirs = answers("silero_vad", 0, 1)
    assert all(theirs)
    assert ours == theirs


@pytest.mark.slow
@needs_package("faster_whisper")
def test_faster_whisper(answers):
    ours, theirs = answers("faster_whisper", 0, 1, 4)
    assert all(theirs)
    assert ours == theirs


@pytest.mark.slow
@needs_package("rapidocr_onnxruntime")
def test_rapidocr(answers):
    ours, theirs = answers("rapidocr", 0, 2)
    assert all(theirs)
    assert ours == theirs


@pytest.mark.slow
@needs_package("piper")
def test_piper(answers):
    for ours, theirs in zip(*answers("piper", 0, 2, 3), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) < F32_LARGE * np.linalg.norm(theirs)
