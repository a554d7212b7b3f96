"""RNN, GRU and LSTM: against ONNX Runtime on the reference, and against that on the device."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from node_cases import node_cases, run_case
from onnx import helper, numpy_helper, shape_inference
from onnx_models import assert_as_oracle, oracle
from onnxruntime.quantization import quantize_dynamic
from tolerances import BF16_ROUNDING, F16_ROUNDING, F32_FUNCTION, F32_SUM, F64_FUNCTION

import dnnlpy as dn

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")


def arrays_for(op, steps, batch, hidden, directions=1, inputs=5, seed=0, dtype=np.float32):
    """Every input of the operator. The lengths include 0 and the longest where the batch allows."""
    rng = np.random.default_rng(seed)
    width = GATES[op] * hidden
    shapes = {
        "X": ((steps, batch, inputs), 1),
        "W": ((directions, width, inputs), inputs**-0.5),
        "R": ((directions, width, hidden), hidden**-0.5),
        "B": ((directions, 2 * width), 0.3),
        "initial_h": ((directions, batch, hidden), 0.5),
    }
    if op == "LSTM":
        shapes |= {"initial_c": shapes["initial_h"], "P": ((directions, 3 * hidden), 0.5)}
    arrays = {n: rng.normal(0, scale, shape).astype(dtype) for n, (shape, scale) in shapes.items()}
    lengths = rng.integers(0, steps + 1, batch, np.int32)
    lengths[:1], lengths[2:3] = steps, 0
    return arrays | {"sequence_lens": lengths}


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def layer(op, arrays, constants=WEIGHTS, outputs=None, **attributes):
    """A model of one node whose steps and batch are free, and the arrays to call it with."""
    names = [name if name in arrays else "" for name in INPUTS[: 8 if op == "LSTM" else 6]]
    outputs = outputs or ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    fed = [name for name in names if name and name not in constants]
    attributes.setdefault("hidden_size", arrays["R"].shape[-1])

    def port(name):
        shape = list(arrays[name].shape)
        free = {"X": (0, 1), "sequence_lens": (0,)}.get(name, (1 - attributes.get("layout", 0),))
        for axis in () if name in WEIGHTS else free:
            shape[axis] = None
        code = helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
        return helper.make_tensor_value_info(name, code, shape)

    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, **attributes)],
        op,
        list(map(port, fed)),
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(arrays[name], name) for name in constants if name in arrays],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    return model, *(arrays[name] for name in fed)


def assert_close(results, expected, tolerance=F32_SUM):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), tolerance, tolerance)


def assert_as_reference(device, model, *inputs):
    expected = dn.load(model, device="reference")(*inputs)
    assert_close(dn.load(model, device=device)(*inputs), expected)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("seed", range(20))
def test_random_layers_as_onnx_runtime(op, seed):
    rng = np.random.default_rng(seed)
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    steps, batch, hidden = map(int, rng.integers(1, 9, 3))
    arrays = arrays_for(op, steps, batch, hidden, 1 + (direction == "bidirectional"), seed=seed)
    arrays = without(arrays, *(name for name in INPUTS[3:] if rng.random() < 0.35))
    attributes = {"clip": 0.7} if rng.random() < 0.4 else {}
    if flag := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op):
        attributes[flag] = int(rng.integers(2))
    constants = WEIGHTS if seed % 2 else ()
    assert_as_oracle(*layer(op, arrays, constants, direction=direction, **attributes))


# Between them they hold every activation, and the two directions differ.
ACTIVATIONS = {
    "LSTM": {
        "activations": ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "Elu", "ScaledTanh"],
        "activation_alpha": [0.3, 0.1, 0.8, 0.9],
        "activation_beta": [0.4, 1.2],
    },
    "GRU": {
        "activations": ["Sigmoid", "ThresholdedRelu", "Affine", "Softplus"],
        "activation_alpha": [0.2, 0.1],
        "activation_beta": [0.5],
    },
    "RNN": {"activations": ["Relu", "Tanh"]},
}


def with_activations(op):
    arrays = arrays_for(op, 4, 3, 5, directions=2)
    return layer(op, arrays, direction="bidirectional", clip=2.0, **ACTIVATIONS[op])


@pytest.mark.parametrize("op", GATES)
def test_activations_as_onnx_runtime(op):
    assert_as_oracle(*with_activations(op))


@pytest.mark.slow
@pytest.mark.parametrize("op", GATES)
def test_activations_on_the_device(op, device):
    assert_as_reference(device, *with_activations(op))


@pytest.mark.parametrize("op", GATES)
def test_batch_first(op):
    arrays = arrays_for(op, 4, 3, 5, directions=2)
    y, *last = oracle(*layer(op, arrays, direction="bidirectional"))
    swapped = {n: a.swapaxes(0, 1) for n, a in arrays.items() if n[0] in "Xi"}
    model, *inputs = layer(op, arrays | swapped, direction="bidirectional", layout=1)
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)]
    assert_close(dn.load(model, device="reference")(*inputs), expected)


@pytest.mark.parametrize("outputs", [["Y"], ["", "Y_h"], ["", "", "Y_c"], ["Y", "", "Y_c"]])
def test_optional_outputs(outputs):
    assert_as_oracle(*layer("LSTM", arrays_for("LSTM", 3, 2, 4), outputs=outputs))


@pytest.mark.parametrize(
    ("op", "hidden", "attributes"),
    [
        ("LSTM", 21, {"direction": "bidirectional"}),
        ("LSTM", 133, {"direction": "reverse"}),  # from here on, cores share the hidden units
        pytest.param("GRU", 160, {"linear_before_reset": 1}, marks=pytest.mark.slow),
        ("GRU", 150, {"direction": "reverse"}),
        pytest.param("RNN", 260, {}, marks=pytest.mark.slow),
    ],
)
def test_every_height_of_tile_with_unequal_lengths(op, hidden, attributes, device):
    def case(steps, batch):
        directions = 1 + (attributes.get("direction") == "bidirectional")
        arrays = arrays_for(op, steps, batch, hidden, directions)
        weights = without(arrays_for(op, 1, 1, hidden, directions), "X", *INPUTS[4:7])
        return layer(op, arrays | weights, **attributes)

    model, reference = (dn.load(case(2, 2)[0], device=each) for each in (device, "reference"))
    for steps, batch in [(7, 2), (2, 3), (5, 4), (6, 5), (3, 6), (4, 13), (9, 1), (3, 101)]:
        inputs = case(steps, batch)[1:]
        assert_close(model(*inputs), reference(*inputs))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (np.float16, F16_ROUNDING),
        pytest.param(ml_dtypes.bfloat16, BF16_ROUNDING, marks=pytest.mark.slow),
        pytest.param(np.float64, F64_FUNCTION, marks=pytest.mark.slow),
    ],
)
def test_types(dtype, tolerance, device):
    arrays = arrays_for("LSTM", 6, 3, 9, dtype=dtype)
    model, *inputs = layer("LSTM", arrays)
    exact, *wide = layer(
        "LSTM", {n: a.astype(float) if a.ndim > 1 else a for n, a in arrays.items()}
    )
    expected = [each.astype(dtype) for each in dn.load(exact, device="reference")(*wide)]
    assert_close(dn.load(model, device=device)(*inputs), expected, tolerance)


def test_weights_as_inputs_and_batch_first(device):
    arrays = arrays_for("GRU", 4, 3, 20, directions=2)
    arrays |= {name: arrays[name].swapaxes(0, 1) for name in ("X", "initial_h")}
    options = {"direction": "bidirectional", "layout": 1, "linear_before_reset": 1}
    assert_as_reference(device, *layer("GRU", arrays, constants=(), **options))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_empty_input(steps, batch, device):
    arrays = arrays_for("LSTM", steps, batch, 21, directions=2)
    model, *inputs = layer("LSTM", arrays, direction="bidirectional")
    state = np.zeros((2, batch, 21), np.float32)
    expected = np.zeros((steps, 2, batch, 21), np.float32), state, state
    for each in (device, "reference"):
        assert_close(dn.load(model, device=each)(*inputs), expected, 0)


@pytest.mark.parametrize("length", [-1, 5, 2**31 - 1, -(2**31)])
def test_invalid_lengths(length, device):
    arrays = arrays_for("LSTM", 4, 3, 21, directions=2)
    arrays["sequence_lens"][1] = length
    for each, constants in [(device, WEIGHTS), ("reference", ()), (device, ("sequence_lens",))]:
        model, *inputs = layer("LSTM", arrays, constants, direction="bidirectional")
        with pytest.raises(IndexError, match=r"length of a sequence|has 4 steps"):
            dn.load(model, device=each)(*inputs)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 3}, "W has shape"),
        ({"hidden_size": -1}, "must be positive"),
        ({"direction": "bidirectional"}, "W has shape"),
        ({"direction": "sideways"}, "sideways"),
        ({"clip": -1.0}, "must be positive"),
        ({"activations": ["Tanh"]}, "must have 3"),
        ({"activations": ["Tanh", "Tanh", "Cosh"]}, "Cosh"),
    ],
)
def test_invalid_attributes(attributes, message):
    model, *inputs = layer("LSTM", arrays_for("LSTM", 2, 2, 4), **attributes)
    with pytest.raises(ValueError, match=message):
        dn.load(model, device="reference")(*inputs)


def test_steps_and_batch_stay_free(device):
    model = dn.load(
        layer("LSTM", arrays_for("LSTM", 2, 2, 133), direction="reverse")[0], device=device
    )
    for steps, batch in [(20, 3), (21, 4), (25, 3), (23, 5), (30, 4)]:
        model(*layer("LSTM", arrays_for("LSTM", steps, batch, 133))[1:])
    assert len(model._main.plans) <= 2


def test_bits_depend_on_neither_the_threads_nor_the_other_rows(device):
    arrays = without(arrays_for("LSTM", 40, 13, 133), *INPUTS[4:7])
    model = dn.load(layer("LSTM", arrays)[0], device=device)
    whole, before = model(arrays["X"])[0], dn.get_num_threads()
    try:
        for threads, rows in [(before, 2), (before, 5), (1, 5), (1, 13)]:
            dn.set_num_threads(threads)
            np.testing.assert_array_equal(model(arrays["X"][:, :rows])[0], whole[:, :, :rows])
    finally:
        dn.set_num_threads(before)


@pytest.mark.parametrize(("op", "hidden"), [("LSTM", 133), ("GRU", 5)])
def test_the_kernel_for_gpus(op, hidden, device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    arrays = arrays_for(op, 4, 3, hidden, directions=2)
    case = layer(op, arrays, direction="bidirectional")
    assert_as_reference(device, *case)
    assert dn.load(case[0], device=device).profile(*case[1:])[-1].path.startswith("unknown:")


def test_the_kernels_tanh_and_sigmoid(device):
    """They saturate exactly, so that a shut gate lets nothing through in a long sequence."""
    x = np.float32([*np.linspace(-12, 12, 20001), 1e-30, np.inf, -np.inf, np.nan])
    arrays = {"X": x.reshape(1, -1, 1), "W": np.ones((2, 1, 1), "f"), "R": np.zeros((2, 1, 1), "f")}
    model, _ = layer("RNN", arrays, direction="bidirectional", activations=["Tanh", "Sigmoid"])
    tanh, sigmoid = dn.load(model, device=device)(arrays["X"])[1][..., 0]
    np.testing.assert_allclose(tanh, np.tanh(x.astype(float)), rtol=F32_FUNCTION)
    np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-x.astype(float))), 0, F32_FUNCTION)
    assert (*tanh[-3:-1], *sigmoid[-3:-1]) == (1, -1, 1, 0)


def quantised(model, per_channel, folder):
    """As ONNX Runtime's own tool writes it."""
    path = folder / "quantised.onnx"
    quantize_dynamic(shape_inference.infer_shapes(model), path, per_channel=per_channel)
    return onnx.load(path)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm_is_as_near_to_the_float_one_as_onnx_runtimes(
    per_channel, tmp_path, device
):
    arrays = arrays_for("LSTM", 12, 4, 16, directions=2, inputs=24)
    model, *inputs = layer("LSTM", arrays, direction="bidirectional", activations=["Tanh"] * 6)
    exact = oracle(model, *inputs)
    model = quantised(model, per_channel, tmp_path)
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    results = dn.load(model, device=device if per_channel else "reference")(*inputs)
    for ours, theirs, wanted in zip(results, oracle(model, *inputs), exact, strict=True):
        assert np.linalg.norm(ours - wanted) <= np.linalg.norm(theirs - wanted)


@pytest.mark.slow
def test_node_cases_on_the_device(device):
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type in GATES]
    assert len(cases) >= 12
    for case in cases:
        run_case(case, device)
