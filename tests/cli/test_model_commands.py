"""`bench` and `check` on a model's file."""

import csv

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from small_layer import BIAS, W

import dnnlpy as dn
from dnnlpy.verify._model import compare, compare_rounded

INPUT = "in=\x1b[2J"  # names in a file are untrusted text


def save(path, last="Relu"):
    nodes = [
        helper.make_node("Conv", [INPUT, "w", "b"], ["sums"], pads=[1, 1]),
        helper.make_node(last, ["sums"], ["=y"], name="=cmd()"),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 4, 9])],
        [helper.make_tensor_value_info("=y", TensorProto.FLOAT, ["batch", 4, 9])],
        [numpy_helper.from_array(W, "w"), numpy_helper.from_array(BIAS, "b")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, on_device):
    monkeypatch.chdir(tmp_path)
    save("small.onnx")
    save("unsupported.onnx", "Det")
    (tmp_path / "broken.onnx").write_bytes((tmp_path / "small.onnx").read_bytes()[:99])


def test_bench_prints_the_profile(cli):
    status, out, _ = cli(f"bench --max-ms-per-prb=1 small.onnx '--shape={INPUT}=2x4x9'")
    assert status == 0
    assert all(text in out for text in ("float32[2, 4, 9]", "relu", "A whole call takes"))
    assert "\x1b" not in out


def test_bench_csv_holds_no_name_from_the_file(cli):
    status, out, err = cli("bench --csv --max-ms-per-prb=1 small.onnx")
    (row,) = csv.DictReader(out.splitlines())
    assert (status, row["result"]) == (0, "1x4x9")
    assert float(row["time_ms"]) > 0
    assert "=" not in out
    assert "float32[1, 4, 9]" in err


def test_check_passes_and_catches_a_planted_fault(cli, monkeypatch):
    status, out, _ = cli("check small.onnx")
    assert (status, out.splitlines()[-1]) == (0, "1 passed, 0 failed")
    real = dn.Model.__call__

    def faulty(model, **inputs):
        return real(model, **inputs) * (1 if model._device == "reference" else 1.001)

    monkeypatch.setattr(dn.Model, "__call__", faulty)
    status, out, _ = cli("check small.onnx")
    assert (status, out.splitlines()[-1]) == (1, "0 passed, 1 failed")
    assert "FAILED: '=y': largest error 1.0e-03, allowed 2.0e-04" in out
    assert cli("check small.onnx --tolerance=0.01")[0] == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bench absent.onnx", "absent.onnx"),
        ("check broken.onnx", "broken.onnx"),
        ("check unsupported.onnx", "Det"),
        ("bench small.onnx --shape=z=1x4x9", "no input 'z'"),
        (f"bench small.onnx '--shape={INPUT}=1x5x9'", "has shape (1, 5, 9)"),
        ("bench small.onnx --shape=1x4x9", "NAME=1x3x224x224"),
        ("bench small.onnx --precision=int4", "float32"),
        ("check small.onnx --engine=gpu", "does not go with"),
        ("check --conv --precision=float32 ic1oc1iw1kw1", "need a model"),
    ],
)
def test_bad_input_runs_nothing(cli, command, cause):
    status, out, err = cli(command)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "passed"),
    [
        ([1, np.nan, np.inf], [1.0001, np.nan, np.inf], "float32", True),
        ([1, np.nan], [1, 2], "float32", False),
        ([1, 2], [1, np.nan], "float32", False),
        ([1, -np.inf], [1, np.inf], "float32", False),
        ([1e-3, 0], [0, 0], "float32", False),
        ([1, 1], [1], "float32", False),
        ([], [], "float32", True),
        ([1.005, 1], [1, 1], "float16", True),
        ([1.05, 1], [1, 1], "float16", False),
        ([10**6 + 1], [10**6], "int64", False),
    ],
)
def test_what_counts_as_equal(actual, expected, dtype, passed):
    assert compare(np.array(actual, dtype), np.array(expected, dtype)).passed == passed


def test_a_lower_precision_may_err_about_as_much_as_its_reference():
    exact = np.ones(4, "f")
    assert compare_rounded(exact * 0.92, exact * 1.05, exact).passed
    assert not compare_rounded(exact * 0.88, exact * 1.05, exact).passed
    assert not compare_rounded(exact * 0.98, exact, exact).passed
