"""Shapes that depend on data are sizes that are read between programs."""

import gc
import time

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_as_oracle, floats, ints, noise, one_node, parsed, plans_made

import dnnlpy as dn

DEVICES = pytest.mark.parametrize("device", ["reference", "cpu"])
COUNT = "above = Greater(x, zero) ones = Cast<to = 7>(above) n = ReduceSum(ones)"
CONSTANTS = {"zero": np.float32(0), "z": ints(0), "one": ints(1), "rest": ints(-1)}


def with_positives(count, length=40):
    x = -np.abs(noise(length))
    x[np.random.default_rng(count).permutation(length)[:count]] *= -1
    return x


@DEVICES
@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, z, n)",
        "m = Neg(n) y = Slice(x, m, rest)",
        "s = Concat<axis = 0>(n, one) y = Expand(x, s)",
        "y = Tile(x, n)",
        "p = Concat<axis = 0>(n, one) y = Pad(x, p)",
        "s = Concat<axis = 0>(n, n) c = ConstantOfShape(s) t = ReduceMax(x) y = Add(c, t)",
        "e = Squeeze(n) f = Cast<to = 1>(e) u = Exp(zero) y = Range(zero, f, u)",
        "i = NonZero(above) t = Transpose(i) g = GatherND(x, t) y = Sqrt(g)",
        "c = Compress(x, above) s = Concat<axis = 0>(one, n) y = Reshape<allowzero = 1>(c, s)",
    ],
)
def test_a_computed_size_makes_few_plans(body, device):
    model = parsed(f"(float[N] x) => (float[] y) {{ {COUNT} {body} }}", **CONSTANTS)
    calls = [(with_positives(n, 40 + n % 3),) for n in (7, 0, 1, 40, 2, *range(3, 39, 4))]
    with plans_made() as plans:
        assert_as_oracle(model, *calls[0], device=device, then=calls)
    assert device == "reference" or len(plans) <= 7


def test_arguments_that_decide_shapes_are_sizes_too(device):
    model = parsed(
        """(float[1,2,H,W] x, int64[1] end, float[4] scales) => (float[] a, float[] b) {
            a = Slice(x, z, end, last)
            b = Resize<mode = "linear">(x, , scales)
        }""",
        z=ints(0),
        last=ints(3),
    )
    calls = [(noise(1, 2, 9, 20), ints(n), floats(1, 1, 1 + n / 8, 2.5)) for n in range(3, 9)]
    with plans_made() as plans:
        assert_as_oracle(model, *calls[0], device=device, then=calls)
    assert len(plans) <= 2


def test_weights_behind_a_cut_are_still_constants(device):
    model = parsed(
        """(float[N,16] x, bool[N] keep) => (float[?,16] y) {
            t = Transpose(w)
            rows = Compress<axis = 0>(x, keep)
            y = MatMul(rows, t)
        }""",
        w=noise(16, 16),
    )
    with plans_made() as plans:
        assert_as_oracle(model, noise(9, 16), noise(9) > 0, device=device)
    assert [len(plan.graph.inputs) for plan in plans] == [1]


@DEVICES
@pytest.mark.parametrize("body", ["y = ConstantOfShape(n)", "y = Expand(t, n)", "y = Tile(t, n)"])
def test_a_computed_size_beyond_memory(body, device):
    text = f"(float[2] x) => (float[] y) {{ t = ReduceMax(x) n = Cast<to = 7>(t) {body} }}"
    model = dn.load(parsed(text), device=device)
    assert model(floats(5, 0)).shape == (5,)
    for size in (2**39, 2**60):
        with pytest.raises(MemoryError):
            model(floats(size, 0))
    with pytest.raises(ValueError):
        model(floats(-3, -4))
    assert model(floats(6, 0)).shape == (6,)


@pytest.mark.parametrize("seed", range(20))
def test_suppression_with_ties_and_empty_boxes(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([0, 1, 9, 400]))
    boxes = rng.integers(0, 9, (2, count, 4)).astype(np.float32)
    scores = rng.integers(0, 20, (2, 3, count)).astype(np.float32)
    limits = ints(rng.choice([0, 3, 999])), floats(rng.choice([0, 0.25, 0.5, 1])), floats(4)
    given = limits[: 3 - seed % 3 // 2]
    assert_as_oracle(
        one_node("NonMaxSuppression", boxes, scores, *given, center_point_box=seed % 2), boxes
    )


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(axis, is_sorted):
    x = np.random.default_rng(0).integers(-1, 1, (7, 2, 6)).astype(np.float32)
    x[4], x[..., 3] = x[1], x[..., 0]
    assert_as_oracle(one_node("Unique", x, outputs=4, sorted=is_sorted, **axis), x)


@pytest.mark.parametrize("x", [floats(), floats(0, -0.0), floats(np.nan, 0), np.float32(2)])
def test_nonzero_of_odd_arrays(x):
    assert_as_oracle(one_node("NonZero", np.asarray(x)), np.asarray(x))


def _seconds_to_load(count):
    """Each link cuts the model, and its shape depends on all links before it."""
    nodes = [helper.make_node("Shape", ["x0"], ["s0"])]
    for i in range(count):
        nodes += [
            helper.make_node("Unique", [f"x{i}"], [f"u{i}"]),
            helper.make_node("Shape", [f"u{i}"], [f"n{i}"]),
            helper.make_node("Min", [f"s{i}", f"n{i}"], [f"s{i + 1}"]),
            helper.make_node("Reshape", [f"u{i}", f"s{i + 1}"], [f"x{i + 1}"]),
        ]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [2])] for i in (0, count)]
    model = helper.make_model(helper.make_graph(nodes, "chain", *ends))
    gc.collect()
    start = time.process_time()
    dn.load(model, device="reference")
    return time.process_time() - start


def test_load_time_is_linear_in_the_cuts():
    assert _seconds_to_load(1_500) < 30 * _seconds_to_load(150)
