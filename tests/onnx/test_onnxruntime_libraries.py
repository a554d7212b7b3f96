"""Real libraries, unchanged, give the same answers on dnnlpy and on ONNX Runtime."""

import importlib.util
import itertools
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx.helper import make_tensor_value_info
from tolerances import F32_LARGE, F32_MODEL

import dnnlpy.onnxruntime

ROOT = Path(__file__).parents[2]
DRIFTING_PHASE = 2e-2  # Kokoro's source is the sine of a float32 sum that reaches 1e5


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


@pytest.mark.slow
def test_kokoro_given_the_phases_of_its_source(on_device):
    """Where the source is silent, those are phases of rounding noise, which no runtimes share."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    graph = model.graph
    layers = [node for node in graph.node if node.op_type == "Conv" and "noise_convs" in node.name]
    graph.output.append(make_tensor_value_info(layers[0].input[0], onnx.TensorProto.FLOAT, None))
    rng = np.random.default_rng(0)
    feed = {
        "input_ids": np.array([[0, *rng.integers(43, 68, 15), 0]]),
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    expected, spectrum = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    graph.input.append(make_tensor_value_info("given", onnx.TensorProto.FLOAT, spectrum.shape))
    for layer in layers:
        layer.input[0] = "given"
    session = dnnlpy.onnxruntime.InferenceSession(model.SerializeToString())
    wave, own = session.run(None, feed | {"given": spectrum})
    assert np.linalg.norm(wave - expected) < F32_MODEL * np.linalg.norm(expected)
    assert np.isfinite(own).all()
    magnitudes, own_magnitudes = spectrum[:, :11], own[:, :11]
    assert np.linalg.norm(own_magnitudes - magnitudes) < DRIFTING_PHASE * np.linalg.norm(magnitudes)
