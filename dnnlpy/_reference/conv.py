"""Convolutions and their weight gradients, as one matrix product for each tap."""

import math
from collections.abc import Mapping

import numpy as np

from .._problems.problem import Conv, WeightGradient
from .epilogue import store
from .rounding import Array, round_to, widen, wrap
from .windows import Block, blocks, shape_of, taps, windows


def convolve(problem: Conv, arrays: Mapping[str, Array]) -> None:
    src, dst = np.moveaxis(arrays["src"], 1, -1), np.moveaxis(arrays["dst"], 1, -1)
    # (*kernel, groups, in_channels, out_channels)
    weights = widen(np.moveaxis(arrays["weights"], (0, 2, 1), (-3, -2, -1)), problem.sum_type)
    if "weight_zero_point" in arrays:
        weights -= arrays["weight_zero_point"].reshape(problem.groups, 1, problem.out_channels)
    # Padding is a real 0, and 0 times an infinite weight is NaN.
    meets_zeros = not problem.transposed and problem.padding_mode == "zeros"
    poisons = meets_zeros and not np.isfinite(weights).all()

    def real(elements: Block) -> Array:
        patch = widen(src[elements], problem.sum_type)
        if "src_zero_point" in arrays:
            patch -= arrays["src_zero_point"]
        return patch

    for block in blocks(dst.shape[:-1], max(src.shape[-1], dst.shape[-1])):
        sums = np.zeros((*shape_of(block), dst.shape[-1]))
        if meets_zeros and 16 * math.prod(sums.shape[:-1]) < math.prod(weights.shape[:-3]):
            for result, elements, place in windows(problem.axes, block):  # far fewer than the taps
                patch = _by_group(real(elements), problem.groups)
                kernel = weights[place].reshape(patch.shape[1], *weights.shape[-3:])
                sums[result] += np.einsum("gti,tgio->go", patch, kernel).ravel()
        else:
            for tap in taps(problem.axes, block, problem.transposed, problem.padding_mode):
                sums[tap.dst] += _mix_channels(real(tap.src), weights[tap.place])
        if poisons:
            sums[_nonfinite_on_padding(problem, weights, block)] = np.nan
        sums = np.moveaxis(wrap(sums, problem.sum_type), -1, 1)
        store(problem.epilogue, sums, arrays, (block[0], slice(None), *block[1:]))


def weight_gradient(problem: WeightGradient, arrays: Mapping[str, Array]) -> None:
    src, grad = np.moveaxis(arrays["src"], 1, -1), np.moveaxis(arrays["grad"], 1, -1)
    dst = np.moveaxis(arrays["dst"], (0, 1, 2), (-3, -2, -1))
    sums = np.zeros(dst.shape)
    for block in blocks(grad.shape[:-1], max(src.shape[-1], grad.shape[-1])):
        gradients = widen(grad[block], problem.sum_type)
        for tap in taps(problem.axes, block, transposed=False):
            patch = _by_group(widen(src[tap.src], problem.sum_type), problem.groups)
            sums[tap.place] += _by_group(gradients[tap.dst], problem.groups).mT @ patch
    dst[...] = round_to(sums, dst.dtype)
    if "grad_bias" not in arrays:
        return
    summed = grad if problem.bias_from == "grad" else src
    bias = np.zeros(summed.shape[-1])
    for block in blocks(summed.shape[:-1], bias.size):
        bias += widen(summed[block], problem.sum_type).sum(tuple(range(len(block))))
    arrays["grad_bias"][...] = round_to(bias, arrays["grad_bias"].dtype)


def _nonfinite_on_padding(problem: Conv, weights: Array, block: Block) -> Array:
    """Where, in a block of the result, a tap with a weight that is not finite meets no data."""
    nonfinite = (~np.isfinite(weights)).any(-2).reshape(*weights.shape[:-3], -1)
    met = np.zeros((*shape_of(block), nonfinite.shape[-1]), np.int64)
    for tap in taps(problem.axes, block, transposed=False):
        met[tap.dst] += nonfinite[tap.place]
    return np.asarray(met < nonfinite.reshape(-1, met.shape[-1]).sum(0))


def _by_group(values: Array, groups: int) -> Array:
    """(*positions, channels) as (groups, positions, channels of a group)."""
    *positions, channels = values.shape
    return values.reshape(math.prod(positions), groups, channels // groups).swapaxes(0, 1)


def _mix_channels(patch: Array, weights: Array) -> Array:
    """(*positions, groups * in) times (groups, in, out), as (*positions, groups * out)."""
    groups, in_channels, out_channels = weights.shape
    mixed: Array
    if in_channels == 1:
        mixed = patch[..., None] * weights[:, 0]
    else:
        mixed = (_by_group(patch, groups) @ weights).swapaxes(0, 1)
    return mixed.reshape(*patch.shape[:-1], groups * out_channels)
