"""An outlier in Winograd's source costs no accuracy to the results whose window lacks it."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from placement import assert_same, normal, placed
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy._runtime import threads

MARKS = (300, -9999, 1e6, 1e30)


def marked(channels, size, marks=MARKS, seed=0):
    """A batch with one kind of damage in each image, and the mask of the damaged elements."""
    rng = np.random.default_rng(seed)
    x = normal((4 * len(marks), channels, *size), seed=seed)
    is_marked = np.zeros(x.shape, bool)
    for i, image in enumerate(is_marked):
        is_region, is_one_channel = divmod(i % 4, 2)
        starts = rng.integers(0, size) if i % 3 else np.array(size) - 1
        box = [slice(max(a - 5 * is_region, 0), a + 1) for a in starts]
        image[(rng.integers(channels) if is_one_channel else slice(None), *box)] = True
        if i % 5 == 0:  # windows of zeros lie beside the mark
            x[i, ..., : starts[-1]] = 0
        x[i][image] = marks[i // 4]
    return x, is_marked


def assert_clean_windows_are_accurate(
    found, x, is_marked, w, layer=dn.conv, most=F32_MODEL, **options
):
    options["device"] = "reference"
    expected = layer(np.where(is_marked, 0, x).astype("d"), w.astype("d"), **options)
    is_clean = layer(is_marked.astype("d"), np.ones(w.shape), **options) == 0
    error = np.abs(found.astype("d") - expected)[is_clean]
    assert error.max() < most * np.abs(expected).max()


@pytest.mark.parametrize(
    ("kernel", "size", "layout", "options"),
    [
        ((3, 3), (23, 26), "channels_last", {"padding": 1}),
        ((3, 3), (15, 13), "plain", {"padding": 3, "groups": 2}),
        ((5, 3), (21, 24), "channels_last", {"stride": 2, "padding": 1}),
        ((7,), (61,), "plain", {"padding": 3, "padding_mode": "circular"}),
        ((3, 2, 3), (7, 9, 10), "channels_last", {"padding": 1}),
    ],
)
@pytest.mark.parametrize("arch", ["cpu", "unknown"])
def test_clean_windows_stay_accurate(monkeypatch, arch, kernel, size, layout, options):
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    groups = options.get("groups", 1)
    x, is_marked = marked(19 * groups, size)
    x, w = placed(x, layout), normal((17 * groups, 19, *kernel), seed=1)
    op = dn.Convolution(x, w, algorithm="winograd", device="cpu", **options)
    assert_clean_windows_are_accurate(op(x), x, is_marked, w, **options)


def test_a_single_call_that_transforms_its_weights_as_it_goes():
    x, is_marked = marked(256, (7, 7), marks=[-9999])
    w = normal((256, 256, 3, 3), seed=1)
    found = dn.conv(x, w, algorithm="winograd", device="cpu")
    assert_clean_windows_are_accurate(found, x, is_marked, w)


def test_the_gradient_of_the_source():
    grad, is_marked = marked(16, (11, 13))
    w = normal((16, 16, 3, 3), seed=1)
    shape = (len(grad), 16, 13, 15)
    found = dn.conv_backward_data(grad, w, shape, algorithm="winograd", device="cpu")
    assert_clean_windows_are_accurate(found, grad, is_marked, w, dn.conv_transpose)


def test_products_of_16_bit_integers(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "avx512_bf16")
    x, is_marked = marked(128, (16, 16), marks=(60, -9999))
    x = placed(x.astype(bfloat16), "channels_last")
    w = normal((64, 128, 3, 3), bfloat16, seed=1)
    op = dn.Convolution(x, w, algorithm="fast", device="cpu")
    assert op.path.endswith("_int16")
    assert_clean_windows_are_accurate(op(x), x, is_marked, w, most=0.01)


def test_bits_do_not_depend_on_the_threads():
    x = placed(marked(32, (12, 12), marks=[1e6])[0], "channels_last")
    w = normal((32, 32, 3, 3), seed=1)
    found = []
    for count in (1, 32):
        with threads.exactly(count):
            found.append(dn.conv(x, w, algorithm="winograd", device="cpu"))
    assert_same(*found)


@pytest.mark.parametrize("arch", ["cpu", "unknown"])
def test_activations_are_not_summed_again_and_zeros_stay_zeros(monkeypatch, arch):
    """A tile that is summed again has the direct sum's bits in all its channels."""
    if arch != "cpu":
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    x = np.maximum(normal((16, 19, 23, 26)), 0) ** 2
    x[:, :, :5], x[:, :, 12:17, 7:19], x[:, :, 20:] = 0, 0, 0.5
    x, w = placed(x, "channels_last"), normal((17, 19, 3, 3), seed=1)
    found, direct = (
        dn.Convolution(x, w, padding=1, algorithm=algorithm, device="cpu")(x)
        for algorithm in ("winograd", "direct")
    )
    is_zero = ~direct.any(axis=1)
    assert not found.any(axis=1)[is_zero].any()
    assert np.mean((found == direct).all(axis=1)[~is_zero]) < 0.01
