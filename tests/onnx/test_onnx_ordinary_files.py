"""Files as converters and caches leave them, which ONNX Runtime accepts."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_as_oracle, assert_node, floats, ints, noise, parsed, run_node

import dnnlpy as dn

X = noise(2, 4, 7, 6)
DOUBLE = floats(1, 1, 2, 2)


def _adding():
    return parsed("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(1, 2))


def _cache(root, subfolder):
    """A Hugging Face cache: the model and its data are both links into one folder of blobs."""
    blobs, folder = root / "blobs", root / "snapshots" / "main" / subfolder
    blobs.mkdir()
    folder.mkdir(parents=True)
    onnx.save(_adding(), blobs / "m", save_as_external_data=True, location="w", size_threshold=0)
    for name, blob in (("m", "aa"), ("w", "bb")):
        (blobs / name).rename(blobs / blob)
        (folder / name).symlink_to(blobs / blob)
    return folder


@pytest.mark.parametrize("subfolder", ["", "onnx"])
def test_external_data_in_a_hugging_face_cache(subfolder, tmp_path):
    folder = _cache(tmp_path, subfolder)
    assert dn.load(folder / "m", device="reference")(floats(0, 0)).tolist() == [1, 2]


def test_a_blob_may_not_lead_out_of_the_cache(tmp_path):
    folder = _cache(tmp_path, "onnx")
    (tmp_path / "blobs" / "bb").rename(tmp_path / "outside")
    (tmp_path / "blobs" / "bb").symlink_to(tmp_path / "outside")
    with pytest.raises(ValueError, match="outside the model's folder"):
        dn.load(folder / "m")


def test_a_link_to_a_model_finds_the_data_beside_its_target(tmp_path):
    folder = _cache(tmp_path, "")
    (folder / "w").unlink()
    (tmp_path / "blobs" / "bb").rename(tmp_path / "blobs" / "w")
    assert dn.load(folder / "m", device="reference")(floats(0, 0)).tolist() == [1, 2]


@pytest.mark.parametrize("unused", [np.array(["cat"], object), np.complex64([1])])
def test_what_no_output_needs_may_have_any_type(unused):
    model, tensor = _adding(), numpy_helper.from_array(unused, "labels")
    model.graph.initializer.append(tensor)
    model.graph.input.append(helper.make_tensor_value_info("extra", tensor.data_type, [1]))
    model.graph.node.append(helper.make_node("Constant", [], ["dead"], value=tensor))
    model.graph.node.append(helper.make_node("Unique", ["extra"], ["also_dead"]))
    assert dn.load(model, device="reference")(floats(0, 0)).tolist() == [1, 2]


def test_an_unused_input_of_a_supported_type_is_still_passed():
    model = _adding()
    model.graph.input.append(helper.make_tensor_value_info("extra", TensorProto.INT64, [1]))
    assert_as_oracle(model, floats(0, 0), ints(5))


def test_the_last_initializer_of_a_name_counts():
    model = _adding()
    model.graph.initializer.append(numpy_helper.from_array(floats(3, 4), "w"))
    assert_as_oracle(model, floats(0, 0))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "options",
    [
        *({"auto_pad": each, "pads": [1, 1, 1, 0]} for each in ("", "VALID", "SAME_LOWER")),
        {"kernel_shape": [8, 8], "strides": [2, 3]},
        {"kernel_shape": [9, 2], "strides": [9, 2], "pads": [1, 0, 0, 0]},
    ],
)
def test_odd_pooling(op, options):
    assert_node(op, X, **{"kernel_shape": [3, 2]} | options)


@pytest.mark.parametrize(
    ("op", "x", "constants", "options"),
    [
        ("Conv", X, (noise(3, 4, 3, 3), None), {"auto_pad": ""}),
        ("Squeeze", noise(1, 3, 1), (ints(),), {}),
        ("Resize", X, (floats(), floats(), ints(2, 4, 3, 9)), {"nearest_mode": ""}),
        ("Resize", X, (None, DOUBLE), {"mode": "linear", "nearest_mode": ""}),
        ("LayerNormalization", X, (noise(6), floats()), {}),
        ("BatchNormalization", X, abs(noise(4, 4, 7, 6)), {"opset": 7, "spatial": 0}),
        ("PRelu", noise(3), (noise(2, 3),), {}),
        ("Relu", X, (), {"__note": 1}),
    ],
)
def test_odd_nodes(op, x, constants, options):
    assert_node(op, x, *constants, **options)


def test_a_negative_class_is_out_of_range_in_the_first_one_hot():
    result = run_node("OneHot", ints(1, -1), ints(2), floats(0, 1), opset=9)
    assert result.tolist() == [[0, 1], [0, 0]]
