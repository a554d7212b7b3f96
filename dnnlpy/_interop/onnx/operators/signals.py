"""Fourier transforms, and the mel filters that follow them."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._graph import fourier, ops
from ...._graph.graph import Value, apply, from_sizes
from ...._graph.views import Frames
from ...._primitives.arrays import require_room
from ...._problems.tensor import Spec
from ...._problems.types import F32, F64, DType
from ..table import Array, operator
from .common import unrounded


@operator("DFT", since=17)
def dft(
    x: Value,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: Literal[0, 1] = 0,
    onesided: Literal[0, 1] = 0,
    version: int,
) -> Value:
    _require_parts(x)
    axis = normalize_axis_index((1 if version < 20 else -2) if axis is None else axis, x.rank)
    if axis == x.rank - 1:
        raise ValueError("the last axis holds the parts of a number, and cannot be transformed")
    from_half = bool(inverse and onesided)
    extent = x.shape[axis]
    length = (2 * (extent - 1) if from_half else extent) if dft_length is None else dft_length
    if length < 1:
        raise ValueError(f"the transform has length {length}; it must be at least 1")
    half = length // 2 + 1
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    signal = ops.cut(ops.transpose(unrounded(x), order), -2, slice(half if from_half else length))
    weights = None
    if inverse:
        samples = signal.shape[-2]
        weights = from_sizes((samples,), signal.dtype, _inverse_weights, samples, length, from_half)
    bins = half if onesided and not inverse else length
    result = fourier.transform(
        signal, length, bins, inverse=bool(inverse), window=weights, real_result=from_half
    )
    return ops.cast(ops.transpose(result, map(order.index, range(x.rank))), x.dtype)


def _inverse_weights(samples: int, length: int, from_half: bool) -> Array:
    """In half a spectrum, a bin also stands for its mirror image, unless that is itself."""
    has_mirror = from_half & (2 * np.arange(samples) % length != 0)
    return np.where(has_mirror, 2, 1) / length


@operator("STFT", since=17)
def stft(
    signal: Value,
    frame_step: int,
    window: Value | None = None,
    frame_length: int | None = None,
    *,
    onesided: Literal[0, 1] = 1,
) -> Value:
    if signal.rank == 2:  # PyTorch's exporter leaves out the axis of a real signal's one part
        signal = ops.reshape(signal, (*signal.shape, 1))
    _require_parts(signal)
    if signal.rank != 3:
        raise ValueError(f"signal has shape {signal.shape}; it must be (batch, length, parts)")
    batch, samples, parts = signal.shape
    if frame_length is None:
        frame_length = window.size if window else samples
    if window and window.shape != (frame_length,):
        raise ValueError(f"window has shape {window.shape}; it must be {(frame_length,)}")
    if frame_step < 1 or not 1 <= frame_length <= samples:
        raise ValueError(
            f"frames of {frame_length} samples, {frame_step} apart, do not fit {samples} samples"
        )
    step = frame_step if frame_step < 2**31 else samples  # so that no stride overflows
    shape = (batch, (samples - frame_length) // step + 1, frame_length, parts)
    frames = apply(Frames(shape, 1, step), src=unrounded(signal))
    bins = frame_length // 2 + 1 if onesided else frame_length
    result = fourier.transform(frames, frame_length, bins, window=window and unrounded(window))
    return ops.cast(result, signal.dtype)


def _require_parts(x: Value) -> None:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"a signal has shape {x.shape}; its last axis must hold 1 or 2 parts")


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    *,
    output_datatype: DType | None = None,
) -> Value:
    if num_mel_bins < 0 or dft_length < 1 or sample_rate < 1:
        raise ValueError(
            f"num_mel_bins is {num_mel_bins}, dft_length {dft_length} and sample_rate "
            f"{sample_rate}; the first must be at least 0, and the others at least 1"
        )
    shape = (dft_length // 2 + 1, num_mel_bins)
    edges = lower_edge_hertz, upper_edge_hertz
    if not 0 <= edges[0] <= edges[1] < shape[0] * sample_rate / (dft_length + 1):
        raise ValueError(f"the edges {edges} must rise, from 0 to half the sample rate at most")
    require_room(Spec((4, shape[0], num_mel_bins + 2), F64))
    arguments = num_mel_bins, dft_length, sample_rate, *edges
    return ops.cast(from_sizes(shape, F64, _triangles, *arguments), output_datatype or F32)


def _triangles(bands: int, length: int, rate: int, lower: float, upper: float) -> Array:
    """Their corners are evenly spaced in mels, and rounded down to whole bins."""
    mels = np.linspace(np.log1p(lower / 700), np.log1p(upper / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    distances = np.arange(length // 2 + 1)[:, None] - peak
    widths = np.maximum(np.where(distances < 0, peak - left, right - peak), 1)
    return np.asarray(np.maximum(1 - np.abs(distances) / widths, 0))
