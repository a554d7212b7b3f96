"""The HTTP service of docs/services.md, started as that page starts it."""

import http.client
import io
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from tolerances import F32_SUM

import dnnlpy as dn
from examples import serve


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


W = noise(4, 3)


@pytest.fixture(scope="module")
def port(tmp_path_factory, device):
    path = tmp_path_factory.mktemp("service") / "model.dnn"
    text = "g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    dn.load(model).save(path)
    command = [sys.executable, serve.__file__, path, "--port=0", "--max-bytes=4096"]
    environment = os.environ | {"DNNLPY_DEVICE": device}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, _, number = process.stdout.readline().rpartition(":")
            assert address == "Serving on http://127.0.0.1"
            yield int(number)
        finally:
            process.terminate()


def ask(port, body=None, path="/predict", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        answer = response.status, json.load(response)
    connection.close()
    return answer


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_it_describes_the_model(port):
    assert ask(port, path="/")[1]["inputs"] == {"x": {"shape": ["n", 4], "dtype": "float32"}}


def test_requests_side_by_side_get_their_own_answers(port):
    inputs = [noise(n, 4) for n in range(2, 10)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: ask(port, json.dumps({"x": x.tolist()})), inputs))
    answers.append(ask(port, npy(inputs[0]), Content_Type="application/x-npy"))
    for x, (status, answer) in zip([*inputs, inputs[0]], answers, strict=True):
        assert status == 200
        np.testing.assert_allclose(answer["y"], x @ W, F32_SUM, F32_SUM)


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason"),
    [
        ('{"x": [[1, 2]]}', {}, 400, "shape"),
        ('{"z": [[1, 2, 3, 4]]}', {}, 400, "no input 'z'"),
        ("[1]", {}, 400, "must be an object"),
        (npy(np.array([None])), {"Content_Type": "application/x-npy"}, 400, "allow_pickle"),
        (pickle.dumps(W), {"Content_Type": "application/x-npy"}, 400, "magic"),
        ("", {"Content_Length": "4097"}, 413, "4096"),
        ("", {"Content_Length": "-1"}, 411, "length"),
        ("", {"path": "/other"}, 404, "only"),
    ],
    ids=["shape", "name", "list", "objects", "pickle", "long", "negative", "path"],
)
def test_a_bad_request_is_refused(port, body, headers, status, reason):
    found, answer = ask(port, body, **headers)
    assert found == status
    assert reason in answer["error"]
