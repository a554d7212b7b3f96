"""A file that is invalid gets an error that names the cause."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_models import floats, function, ints, noise, one_node, parsed, run_node

import dnnlpy as dn


def _with_weights():
    return parsed("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=floats(1, 2, 3, 4))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Relu(ghost)", "'ghost' is not an input"),
        ("z = Relu(x)", "'y' is not an input"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("y = Add(x)", "1 inputs, and must have at least 2"),
        ("y = Relu(x, x)", "at most 1"),
        ("y, z = Relu(x)", "2 outputs"),
        ('y = Where(x, "", x)', "input X is missing"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ('y = Softmax<axis = "last">(x)', "has type STRING; it must be INT"),
        ("y = Softmax<axis = 0, axis = 0>(x)", "twice"),
        ("i = Cast<to = 7>(x) y = Add(x, i)", "types float32 and int64"),
        ("y = Gather(x, x)", "indices may not have type float32"),
        ("y = Cast<to = 0>(x)", "does not name an element type"),
        ("y = Constant()", "0 values"),
    ],
)
def test_invalid_nodes(body, message):
    with pytest.raises(ValueError, match=message) as caught:
        dn.load(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}"))
    assert not isinstance(caught.value, dn.UnsupportedError)


@pytest.mark.parametrize(
    ("op", "constants", "options"),
    [
        ("Reshape", (ints(5, -1),), {}),
        ("Reshape", (ints(1, 1, 1, 0),), {}),
        ("Squeeze", (ints(1),), {}),
        ("Transpose", (), {"perm": [0, 0, 1]}),
        ("Slice", (ints(0), ints(1), ints(0), ints(0)), {}),
        ("Split", (ints(1, 1),), {"outputs": 2, "axis": 2}),
        ("Softmax", (), {"axis": 3}),
        ("Expand", (ints(-1, 1, 1),), {}),
        ("Tile", (ints(1, -1, 1),), {}),
        ("Conv", (noise(1, 2, 2),), {"strides": [0]}),
        ("Conv", (noise(1, 2, 2),), {"group": 0}),
        ("Conv", (noise(1, 2, 2),), {"kernel_shape": [3]}),
        ("Resize", (None, floats(1, 1, np.nan)), {}),
        ("Einsum", (), {"equation": "abc->aa"}),
    ],
)
def test_an_error_about_shapes_names_the_node(op, constants, options):
    with pytest.raises(ValueError, match=f"^{op} node 'y0': "):
        run_node(op, noise(1, 2, 3), *constants, **options)


@pytest.mark.parametrize(
    ("dims", "message"),
    [([5], "holds 16 bytes, not 20"), ([-2, -2], "negative"), ([2**40, 2**40], "holds 16 bytes")],
)
def test_a_tensor_whose_data_does_not_match_its_shape(dims, message):
    model = _with_weights()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match=message):
        dn.load(model)


def test_every_truncation_of_a_file(tmp_path):
    model = one_node("Add", noise(4), noise(4))
    whole = model.SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            dn.load(tmp_path / "m.onnx")


def test_damaged_bytes_give_only_clear_errors(tmp_path):
    text = """(float[1,2,4] x) => (float[?,?] y) {
        c = Conv<pads = [1, 1], auto_pad = "NOTSET">(x, w)
        p = MaxPool<kernel_shape = [2]>(c)
        f = local.F(p)
        y = Reshape(f, shape)
    }"""
    functions = function("F (a) => (b) { b = Softmax<axis = 1>(a) }")
    whole = parsed(text, 18, functions, w=noise(2, 2, 1), shape=ints(2, -1)).SerializeToString()
    rng = random.Random(0)
    ran = 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        with contextlib.suppress(ValueError, MemoryError):
            model = dn.load(tmp_path / "m.onnx", device="reference")
            if [port.dtype for port in model.inputs.values()] == [np.float32]:
                model(noise(1, 2, 4))
                ran += 1
    assert 0 < ran < 600


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, "missing"),
        ({"location": "."}, "not a plain file"),
        ({"location": "../outside"}, "outside"),
        ({"location": "{outside}"}, "outside"),
        ({"location": "link"}, "symbolic link"),
        ({"location": "up/outside"}, "symbolic link"),
        ({"location": "data", "offset": "4"}, "too short"),
        ({"location": "data", "offset": "-4"}, "offset '-4'"),
        ({"location": "data", "length": "8"}, "it needs 16"),
    ],
)
def test_external_data(entries, message, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "outside", folder / "data"):
        path.write_bytes(bytes(16))
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    model = _with_weights()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.format(outside=tmp_path / "outside"))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=message):
        dn.load(folder / "m.onnx")
    with pytest.raises(ValueError, match="by its path"):
        dn.load(onnx.load(folder / "m.onnx", load_external_data=False))


@pytest.mark.parametrize(
    ("count", "body", "message"),
    [
        (2, "y = local.F0(x)", "recursive"),
        (2000, "y = local.F{next}(x)", "nested"),
        (50, "t = local.F{next}(x) y = local.F{next}(t)", "expand to over"),
    ],
)
def test_functions_without_end(count, body, message):
    bodies = [*(body.format(next=i + 1) for i in range(count)), "y = Relu(x)"]
    functions = "".join(function(f"F{i} (x) => (y) {{ {each} }}") for i, each in enumerate(bodies))
    with pytest.raises(ValueError, match=message):
        dn.load(parsed("(float[2] x) => (float[2] y) { y = local.F0(x) }", functions=functions))


@pytest.mark.parametrize(
    "body",
    [
        "y = Expand(x, huge)",
        "y = Tile(x, huge)",
        "y = ConstantOfShape(huge)",
        "y = Resize(x, , , huge)",
        "y = Resize(x, , scales)",
        "pads = Concat<axis = 0>(huge, huge) y = Pad(x, pads)",
        "y = Range(zero, far, one)",
    ],
)
def test_sizes_beyond_memory(body):
    constants = {"huge": ints(2**40, 2**40), "scales": floats(1e30, 1e30), "far": np.float32(1e30)}
    constants |= {"zero": np.float32(0), "one": np.float32(1)}
    model = parsed(f"(float[1,1] x) => (float[?,?] y) {{ {body} }}", **constants)
    with pytest.raises(MemoryError):
        dn.load(model)(noise(1, 1))


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range(index, device):
    text = "(int64[N] i) => (float[N] y) { y = Gather(w, i) }"
    model = dn.load(parsed(text, w=floats(1, 2, 3, 4)), device=device)
    with pytest.raises(IndexError):
        model(ints(0, index))
    assert model(ints(0, -1)).tolist() == [1, 4]
