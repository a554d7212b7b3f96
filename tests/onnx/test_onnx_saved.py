"""ONNX models, saved and pickled."""

import copy
import io
import pickle
import random

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import test_onnx_node_cases as cases
from decoders import decoder
from onnx_models import noise, parsed, plans_made
from saved.samples import CALLS, onnx_model

import dnnlpy as dn
from dnnlpy import _saved
from dnnlpy import onnxruntime as ort
from dnnlpy._saved import pickles


def product(seed=0):
    text = "(float[n, 20] x) => (float[n, 20] y) { y = MatMul(x, w) }"
    return parsed(text, w=noise(20, 20) + seed)


@pytest.mark.parametrize("count", [150, pytest.param(None, marks=pytest.mark.slow)])
def test_node_cases_pass_once_pickled(count, monkeypatch):
    load = dn.load
    monkeypatch.setattr(dn, "load", lambda *a, **k: pickle.loads(pickle.dumps(load(*a, **k))))
    plain = [case for case in cases._required() if "expanded" not in case.name]
    faults = cases._faults(random.Random(1).sample(plain, count or len(plain)), "reference")
    assert {name: faults[name] for name in faults.keys() - cases.MISSED} == {}


def test_ports_metadata_and_results_survive(tmp_path):
    model = dn.load(onnx_model(), device="reference")
    model.save(tmp_path / "model")
    again = dn.load(tmp_path / "model", device="reference")
    assert (again.inputs, again.outputs) == (model.inputs, model.outputs)
    for call in CALLS["onnx"]:
        np.testing.assert_equal(again(*call), model(*call))
    session = ort.InferenceSession(tmp_path / "model")
    peer = onnxruntime.InferenceSession(onnx_model().SerializeToString())
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}
    assert [x.shape for x in session.get_inputs()] == [x.shape for x in peer.get_inputs()]


def test_a_saved_decoder_generates_the_same_tokens(tmp_path):
    model = dn.load(decoder(), device="reference")
    model.save(tmp_path / "model")
    again = dn.load(tmp_path / "model", device="reference")
    found, expected = (list(dn.generate(m, [3, 1, 4], max_new_tokens=4)) for m in (again, model))
    assert found == expected


def test_4_bit_weights_are_saved_at_that_width_also_once_packed(device):
    codes = np.random.default_rng(0).integers(-8, 8, (64, 33)).astype(ml_dtypes.int4)
    text = """(float[1, 64] x) => (float[1, 33] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales)
        y = MatMul(x, w)
    }"""
    model = dn.load(parsed(text, 21, codes=codes, scales=noise(2, 33)), device=device)
    model(x := noise(1, 64))
    file = io.BytesIO()
    _saved.write(model._ports, file)
    assert (codes.view(np.uint8) & 15).tobytes() not in file.getvalue()
    source = _saved.read(file.getvalue())
    for again in (dn.Model(source, source.main, device, model._settings), copy.deepcopy(model)):
        np.testing.assert_array_equal(again(x), model(x))


def test_a_pickle_keeps_the_options_and_is_planned_once(device, monkeypatch):
    monkeypatch.setenv("DNNLPY_MODEL_CACHE_MIB", "0")
    model = dn.load(product(), device=dn.devices()[0], algorithm="direct", threads=1)
    content, x = pickle.dumps(model), noise(3, 20)
    expected = model(x)
    with plans_made() as plans:
        copies = [pickle.loads(content) for _ in range(3)]
        for each in copies:
            np.testing.assert_array_equal(each(x), expected)
    assert len(plans) == 1
    assert copies[0] is not copies[1]
    assert (copies[0]._device, copies[0]._settings) == (dn.devices()[0].filter, model._settings)


def test_only_a_few_unpickled_models_are_kept():
    x = noise(1, 20)
    for seed in range(2 * pickles.MAX_MODELS):
        model = dn.load(product(seed), device="reference")
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert len(pickles._latest) == pickles.MAX_MODELS


def test_a_session_pickles(tmp_path, on_device):
    onnx.save(product(), tmp_path / "model.onnx")
    options, feed = ort.SessionOptions(), {"x": noise(3, 20)}
    options.intra_op_num_threads = 1
    for given in (tmp_path / "model.onnx", product().SerializeToString()):
        session = ort.InferenceSession(given, options)
        again = pickle.loads(pickle.dumps(session))
        assert again.get_session_options().intra_op_num_threads == 1
        np.testing.assert_equal(again.run(None, feed), session.run(None, feed))
