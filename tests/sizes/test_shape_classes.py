"""What a stream of new sizes may cost: classes, packing, memory, and other threads' time."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy._graph import constants

# Wide enough for Winograd, whose tile would follow the size if nothing held it.
WIDE_NETWORK = """
<ir_version: 10, opset_import: ["" : 18]>
graph (float[N,64,H,W] x) => (float[N,64,?,?] y) {
    first = Conv <pads = [1, 1, 1, 1]> (x, w0)
    small = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (first, w1)
    shape = Shape(first)
    large = Resize <mode = "linear"> (small, , , shape)
    means = GlobalAveragePool(large)
    y = Mul(large, means)
}
"""


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def wide_network(device):
    model = onnx.parser.parse_model(WIDE_NETWORK)
    weights = noise(2, 64, 64, 3, 3) / 24
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, ("w0", "w1")))
    return dn.load(model, device=device)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 0, F32_MODEL * np.abs(expected).max())


@pytest.fixture
def packings(monkeypatch):
    """One entry for each layer whose weights are packed."""
    made, pack = [], constants.pack
    monkeypatch.setattr(constants, "pack", lambda *given: made.append(1) or pack(*given))
    return made


@pytest.mark.parametrize("arch", ["", "unknown"])
def test_a_stream_is_one_class_and_packs_once(device, packings, monkeypatch, arch):
    monkeypatch.setenv("DNNLPY_ARCH", arch)
    model, reference = wide_network(device), wide_network("reference")
    model(noise(1, 64, 20, 20))
    assert len(packings) == 2
    for height, width in np.random.default_rng(0).integers(5, 50, (8, 2)).tolist():
        x = noise(1, 64, height, width)
        assert_close(model(x), reference(x))
    assert (len(model._main.plans), len(packings)) == (1, 2)


def test_another_batch_shares_the_packed_weights(device, packings):
    model = wide_network(device)
    for batch in (1, 3, 2, 1, 5):
        model(noise(batch, 64, 8 + batch, 9))
    assert (len(model._main.plans), len(packings)) == (2, 2)


def test_memory_does_not_grow_with_the_sizes_seen(device):
    model = wide_network(device)
    extents = np.random.default_rng(0).permutation(
        [(h, w) for h in range(5, 25) for w in range(5, 25)]
    )
    model(noise(1, 64, 25, 25))

    def bytes_after(part):
        for height, width in part:
            model(np.ones((1, 64, height, width), np.float32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = bytes_after(extents[:100]), bytes_after(extents[100:])
    finally:
        tracemalloc.stop()
    assert late - early < 300 * 100  # a call's tables alone take more than 100 bytes


def test_planning_holds_up_no_call_of_a_known_class(device):
    is_planning, may_go_on = threading.Event(), threading.Event()

    @dn.compile(device=device)
    def doubled(x):
        if x.ndim == 2:
            is_planning.set()
            assert may_go_on.wait(60)
        return x + x

    doubled(noise(2)), doubled(noise(3))
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(doubled, noise(2, 2))
        try:
            assert is_planning.wait(60)
            assert np.array_equal(pool.submit(doubled, noise(9)).result(30), 2 * noise(9))
            assert not slow.done()
        finally:
            may_go_on.set()
        assert np.array_equal(slow.result(), 2 * noise(2, 2))


def test_every_class_follows_set_weights(device):
    w = noise(2, 16, 16)
    layer = dn.Matmul(noise(2, 16), w[0], device=device)
    model = dn.compile(lambda x: layer(x), device=device)
    for each in (w[0], w[1], w[0]):
        layer.set_weights(each)
        for rows in (2, 7, 1, 30):
            assert_close(model(noise(rows, 16)), noise(rows, 16) @ each)


def test_a_traced_resize_stays_free(device):
    traces = []

    def stretched(x):
        traces.append(1)
        return dn.resize(x, (x.shape[2] + 3, 2 * x.shape[3]), mode="linear", device="reference")

    model = dn.compile(stretched, device=device)
    found = {n: model(noise(1, 2, n, n + 4)) for n in (5, 6, 9, 30, 7)}
    assert len(traces) == 2
    for n, y in found.items():
        assert_close(y, stretched(noise(1, 2, n, n + 4)))


@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    [
        ("asymmetric", "floor"),
        ("asymmetric", "round_prefer_ceil"),
        ("half_pixel", "round_prefer_floor"),
        ("half_pixel", "round_prefer_ceil"),
        ("half_pixel", "floor"),
    ],
)
def test_nearest_upsampling_of_a_free_axis(device, coordinates, rounding):
    """Short axes share the start of one long table, and a longer one has its own."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        graph (float[1,1,H,W] x) => (float[1,1,?,?] y) <float[4] scales = {{1, 1, 2, 4}}> {{
            y = Resize <coordinate_transformation_mode = "{coordinates}",
                        nearest_mode = "{rounding}"> (x, , scales)
        }}
    """)
    ours, reference = (dn.load(model, device=each) for each in (device, "reference"))
    for height, width in [(5, 7), (2, 2), (3, 4000), (2, 4096), (2, 4097), (3, 9000)]:
        x = noise(1, 1, height, width)
        assert np.array_equal(ours(x), reference(x))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiased_resize_has_a_free_number_of_taps(device, mode):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        graph (float[1,2,H,W] x) => (float[1,2,9,40] y) <int64[4] sizes = {{1, 2, 9, 40}}> {{
            y = Resize <mode = "{mode}", antialias = 1> (x, , , sizes)
        }}
    """)
    ours, reference = (dn.load(model, device=each) for each in (device, "reference"))
    for height, width in [(5, 7), (18, 80), (10, 41), (128, 59), (27, 120), (2, 2), (77, 101)]:
        x = noise(1, 2, height, width)
        assert_close(ours(x), reference(x))
    assert len(ours._main.plans) == 1


def test_adaptive_pooling_has_a_free_number_of_taps(device):
    def pooled(x):
        return dn.resize(x, (3, 7), mode="area", device="reference")

    model = dn.compile(pooled, device=device)
    for height, width in [(5, 6), (40, 33), (3, 7), (2, 2), (128, 9), (17, 127), (6, 14)]:
        x = noise(1, 2, height, width)
        assert_close(model(x), pooled(x))
    assert len(model._main.plans) == 2
