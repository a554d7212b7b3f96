"""DFT and STFT against NumPy's float64 transforms, and the mel filters against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from free_models import free_node
from onnx_models import noise, one_node, oracle, run_node
from tolerances import F16_ROUNDING, F32_FUNCTION, F64_FUNCTION

import dnnlpy as dn


def _complex(x):
    x = x.astype(np.float64)
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _assert_near(result, expected, level=F32_FUNCTION):
    assert result.shape == (*expected.shape, 2 if np.iscomplexobj(expected) else 1)
    assert np.abs(_complex(result) - expected).max() <= level * np.abs(expected).max()


def _stft(x, step, window):
    frames = np.lib.stride_tricks.sliding_window_view(_complex(x), len(window), 1)[:, ::step]
    return np.fft.fft(frames * window)


# One product; two factors; a prime factor of its own; a large prime; three factors.
@pytest.mark.parametrize("length", [1, 2, 15, 400, 2 * 3 * 101, 521, 2050])
def test_every_kind_of_transform(length):
    kinds = {(0, 0): np.fft.fft, (0, 1): np.fft.rfft, (1, 0): np.fft.ifft, (1, 1): np.fft.irfft}
    for (inverse, onesided), extent in itertools.product(
        kinds, {length, length // 3 + 1, length + 5}
    ):
        for parts in (1,) if onesided and not inverse else (1, 2):
            x = noise(2, extent, 3, parts)
            result = run_node("DFT", x, length, inverse=inverse, onesided=onesided, axis=1)
            _assert_near(result, kinds[inverse, onesided](_complex(x), length, 1))


@pytest.mark.parametrize(
    ("dtype", "level"), [(np.float64, F64_FUNCTION), (np.float16, F16_ROUNDING)]
)
def test_other_types(dtype, level):
    x = noise(521, 521, 2, dtype=dtype)[:, :2]
    result = run_node("DFT", x, None, 0, opset=20)
    assert result.dtype == dtype
    _assert_near(result, np.fft.fft(_complex(x), axis=0), level)


def test_a_free_length_shares_its_plan(device):
    model = dn.load(free_node("DFT", [("f4", 2, "length", 2)]), device=device)
    for length in (700, 701, 997):
        x = noise(2, length, 2)
        _assert_near(model(x), np.fft.fft(_complex(x)))
    assert len(model._main.plans) == 1


@pytest.mark.parametrize(("length", "step"), [(20, 5), (1024, 256)])
def test_stft_of_signals_of_any_length(length, step, device):
    window = np.hanning(length).astype(np.float32)
    model = dn.load(free_node("STFT", [("f4", "batch", "length", 1), step, window]), device=device)
    for shape in ((2, 9000, 1), (3, 9473, 1), (2, 11 * 1024, 1)):
        x = noise(*shape)
        _assert_near(model(x), _stft(x, step, window)[..., : length // 2 + 1])
    assert len(model._main.plans) == 1


@pytest.mark.parametrize(("length", "step"), [(7, 1), (8, 11), (400, 160), (600, 2**62)])
def test_stft_of_a_complex_signal(length, step):
    x = noise(2, 600, 2)
    result = run_node("STFT", x, step, None, length, onesided=0)
    _assert_near(result, _stft(x, step, np.ones(length)))


@pytest.mark.parametrize(
    ("op", "constants", "message"),
    [
        ("STFT", (0, None, 4), "do not fit"),
        ("STFT", (1, None, 9), "do not fit"),
        ("STFT", (1, noise(3), 4), "window has shape"),
        ("DFT", (0,), "at least 1"),
        ("DFT", (None, -1), "last axis"),
    ],
)
def test_invalid_arguments(op, constants, message):
    with pytest.raises(ValueError, match=message):
        run_node(op, noise(1, 8, 1), *constants, opset=20)


def test_a_length_beyond_memory():
    with pytest.raises(MemoryError):
        run_node("DFT", noise(1, 8, 1), 2**50)


@pytest.mark.parametrize(
    "arguments", [(80, 400, 16000, 0, 8000), (128, 2048, 44100, 30, 16000), (40, 33, 8000, 0, 3000)]
)
def test_mel_filters(arguments):
    model = free_node("MelWeightMatrix", [*arguments[:3], *map(np.float32, arguments[3:])])
    result = dn.load(model, device="reference")()
    np.testing.assert_allclose(result, oracle(model)[0], F32_FUNCTION)


@pytest.mark.filterwarnings("ignore:.*bfloat16:RuntimeWarning")
@pytest.mark.parametrize("length", [64, 1024])
def test_a_transform_stays_float32_among_layers_of_bfloat16(length, device):
    x = noise(2, length, 1)
    model = dn.load(one_node("DFT", x), device=device, precision="bfloat16")
    _assert_near(model(x), np.fft.fft(_complex(x)))
