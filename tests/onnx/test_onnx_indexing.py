"""Scatters, TopK and ReverseSequence against loops in Python, and LinearAttention's kernels."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_models import ints, noise, parsed
from tolerances import F32_SUM

import dnnlpy as dn

COMBINE = {
    "none": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def free_node(op, *inputs, outputs=1, opset=29, device="reference", **attributes):
    """A model of one node. All its inputs are the model's, and all their extents are free."""
    ports = [
        helper.make_tensor_value_info(
            f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for i, x in enumerate(inputs)
    ]
    names = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, [port.name for port in ports], names, **attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in names]
    graph = helper.make_graph([node], op, ports, results)
    proto = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return dn.load(proto, device=device)


def run(op, *inputs, **options):
    return free_node(op, *inputs, **options)(*inputs)


def indices_below(extents, shape):
    return np.random.default_rng(1).integers(np.negative(extents), extents, shape)


def scattered_elements(x, indices, updates, axis, reduction):
    result = x.copy()
    for place in np.ndindex(indices.shape):
        target = (*place[:axis], indices[place], *place[axis + 1 :])
        with np.errstate(over="ignore"):
            result[target] = COMBINE[reduction](result[target], updates[place])
    return result


def scattered_slices(x, indices, updates, reduction):
    result = x.copy()
    for place in np.ndindex(indices.shape[:-1]):
        target = tuple(indices[place])
        result[target] = COMBINE[reduction](result[target], updates[place])
    return result


@pytest.mark.parametrize(
    ("reduction", "dtype", "axis"),
    [
        ("none", np.float32, 0),
        ("none", np.float32, 2),
        ("add", np.float32, 1),
        ("mul", np.int8, 2),
        ("max", np.float16, 0),
        ("min", np.int64, 1),
    ],
)
def test_elements_that_meet_are_combined_in_order(where, reduction, dtype, axis):
    x = noise(5, 6, 21, dtype=dtype)
    shape = [4, 5, 19]
    shape[axis] = 40
    indices, updates = indices_below(x.shape[axis], shape), noise(*shape, dtype=dtype)
    if reduction == "max":
        updates[1, 2, 3] = x[2, 2, 2] = np.nan
    found = run(
        "ScatterElements", x, indices, updates, axis=axis, reduction=reduction, device=where
    )
    np.testing.assert_array_equal(found, scattered_elements(x, indices, updates, axis, reduction))


@pytest.mark.parametrize(("reduction", "depth"), [("none", 1), ("add", 0), ("add", 2), ("none", 3)])
def test_slices_that_meet_are_combined_in_order(where, reduction, depth):
    x = noise(4, 3, 277)
    indices = indices_below(np.array(x.shape[:depth], int), (7, 20, depth))
    updates = noise(7, 20, *x.shape[depth:])
    found = run("ScatterND", x, indices, updates, reduction=reduction, device=where)
    np.testing.assert_array_equal(found, scattered_slices(x, indices, updates, reduction))


@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
def test_a_scatter_reports_an_index_out_of_range(where, index):
    with pytest.raises(IndexError):
        run("ScatterND", noise(4, 9), ints([0], [index]), noise(2, 9), device=where)


def test_a_scatter_of_nothing_and_into_nothing(where):
    x, none = noise(4, 9), np.zeros((0, 1), np.int64)
    np.testing.assert_array_equal(run("ScatterND", x, none, noise(0, 9), device=where), x)
    with pytest.raises(IndexError):
        run("ScatterND", noise(0, 9), ints([0]), noise(1, 9), device=where)


def test_a_scatter_keeps_its_sizes_free(device):
    model = free_node("ScatterND", noise(2, 2), ints([0]), noise(1, 2), device=device)
    for rows, width, count in [(40, 50, 35), (90, 37, 60), (61, 43, 88)]:
        inputs = noise(rows, width), indices_below(rows, (count, 1)), noise(count, width)
        np.testing.assert_array_equal(model(*inputs), scattered_slices(*inputs, "none"))
    assert len(model._main.plans) == 1


def test_a_scatter_into_a_shape_keeps_its_sizes_free(device):
    text = """(float[n, 4] x) => (float[n, 1] y) {
        shape = Shape(x)
        narrow = ScatterND(shape, where, one)
        y = ConstantOfShape(narrow)
    }"""
    model = dn.load(parsed(text, where=ints([-1]), one=ints(1)), device=device)
    assert [model(noise(n, 4)).shape for n in (5, 9)] == [(5, 1), (9, 1)]
    assert len(model._main.plans) == 1


def test_a_cache_wraps_around_only_in_circular_mode():
    cache, update = np.zeros((2, 4, 1), np.float32), np.ones((2, 2, 1), np.float32)
    found = run("TensorScatter", cache, update, ints(1, 7), mode="circular")
    assert found[..., 0].tolist() == [[0, 1, 1, 0], [1, 0, 0, 1]]
    for starts in (ints(0, 3), ints(0, -2)):
        with pytest.raises(IndexError):
            run("TensorScatter", cache, update, starts)


def best_of(x, k, axis, largest):
    def order(row):
        numbers = row.astype(float).tolist() if row.dtype.kind in "fV" else row.tolist()
        keys = [(1, 0) if number != number else (0, number) for number in numbers]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=bool(largest))[:k]

    return np.apply_along_axis(order, axis, x)


def with_ties(shape, dtype):
    pool = noise(max(shape) // 2, dtype=dtype)
    if not np.issubdtype(dtype, np.integer):
        pool[:6] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    return np.random.default_rng(2).choice(pool, shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "k", "largest"),
    [
        (np.float32, (2, 1003), 1, 70, 1),
        (np.float32, (2, 300), 1, 300, 1),
        (np.float32, (2, 5003), 1, 512, 1),
        (np.int8, (2, 2048), 1, 64, 0),
        (np.float32, (1, 500), 1, 1, 1),
        (np.float32, (37, 24), 1, 5, 1),
        (np.float32, (2, 14, 19), 1, 14, 0),
        (np.float64, (301, 3), 0, 200, 0),
        (ml_dtypes.bfloat16, (400,), 0, 150, 1),
        (np.uint8, (11, 32), 1, 3, 0),
        (np.uint64, (9, 40), 1, 7, 1),
    ],
)
def test_top_k_takes_the_earlier_of_ties_and_nan_as_largest(where, dtype, shape, axis, k, largest):
    x = with_ties(shape, dtype)
    values, indices = run("TopK", x, ints(k), axis=axis, largest=largest, outputs=2, device=where)
    np.testing.assert_array_equal(indices, best_of(x, k, axis, largest))
    assert values.tobytes() == np.take_along_axis(x, indices, axis).tobytes()


def test_top_k_of_long_rows_that_are_sorted_or_all_equal(device):
    rising, (low, high) = np.arange(3001), (np.full(3001, n) for n in (-(2**31), 2**31 - 1))
    x = np.array([rising, -rising, low, high, np.where(rising % 1024 == 5, 1, low)], np.int32)
    _, indices = run("TopK", x, ints(100), outputs=2, device=device)
    np.testing.assert_array_equal(indices, best_of(x, 100, 1, True))


def test_top_k_of_none_and_of_too_many(where):
    values, indices = run("TopK", noise(3, 5), ints(0), outputs=2, device=where)
    assert values.shape == indices.shape == (3, 0)
    for k in (-1, 6):
        with pytest.raises(ValueError, match="k is"):
            run("TopK", noise(3, 5), ints(k), outputs=2, device=where)


def test_top_k_keeps_k_free(device):
    text = """(float[n, m] x, float[k] like) => (float[n, k] v, int64[n, k] i) {
        k = Shape(like)
        v, i = TopK(x, k)
    }"""
    model = dn.load(parsed(text), device=device)
    for length, k in [(500, 40), (700, 333), (601, 77)]:
        x = noise(2, length)
        np.testing.assert_array_equal(model(x, noise(k))[1], best_of(x, k, 1, True))
    assert len(model._main.plans) == 1


def test_reverse_sequence(where):
    x, lengths = noise(5, 3, 11), ints(0, 5, 2)
    expected = x.copy()
    for row, length in enumerate(lengths):
        expected[:length, row] = x[:length, row][::-1]
    np.testing.assert_array_equal(run("ReverseSequence", x, lengths, device=where), expected)
    for wrong in (6, -1):
        with pytest.raises(IndexError):
            run("ReverseSequence", x, ints(0, wrong, 2), device=where)


def test_the_portable_kernels(device, monkeypatch):
    monkeypatch.setenv("DNNLPY_ARCH", "unknown")
    x = with_ties((5, 60), np.float32)
    _, indices = run("TopK", x, ints(9), outputs=2, device=device)
    np.testing.assert_array_equal(indices, best_of(x, 9, 1, True))
    inputs = noise(4, 3, 7), indices_below([4, 3], (20, 2)), noise(20, 7)
    found = run("ScatterND", *inputs, reduction="add", device=device)
    np.testing.assert_array_equal(found, scattered_slices(*inputs, "add"))


@pytest.mark.parametrize("arch", [None, "unknown"])
def test_linear_attention_as_the_reference(device, monkeypatch, arch):
    if arch:
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    query, key, value = noise(2, 7, 4 * 5), noise(2, 7, 2 * 5) / 2, noise(2, 7, 2 * 21)
    inputs = query, key, value, noise(2, 2, 5, 21), -abs(key), abs(noise(2, 7, 1)) / 3
    options = {"q_num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    found = run("LinearAttention", *inputs, device=device, **options)
    for result, expected in zip(found, run("LinearAttention", *inputs, **options), strict=True):
        np.testing.assert_allclose(result, expected, F32_SUM, F32_SUM)
