"""Small problems that reach every kind of GPU kernel, with tails, padding and odd strides.

Their data is small integers, so that every device must give exactly the reference's result.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import dnnlpy as dn

Case = Callable[[str], Any]  # of the device
BF16 = ml_dtypes.bfloat16


def data(*shape: int, dtype: Any = "f4", last: bool = False, full: bool = False) -> NDArray[Any]:
    """`last` makes it channels-last, and `full` spreads it over the whole range of its type."""
    low, high = (0, 4) if np.dtype(dtype).kind == "u" else (-3, 3)
    if full:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.random.default_rng(shape).integers(low, high, shape, endpoint=True).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if last else values


def _call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Case:
    return lambda device: function(*args, device=device, **keywords)


def _max_pool_backward(device: str) -> Any:
    window: dict[str, Any] = {"stride": 2, "padding": 1, "ceil_mode": True}
    x = data(2, 3, 8, 7)
    y, indices = dn.max_pool(x, 3, return_indices=True, device="reference", **window)
    return dn.max_pool_backward(y, indices, x.shape, 3, device=device, **window)


def _brgemm_into_out(device: str) -> Any:
    a = data(4, 19, 21)
    b = data(3, 21, 10)
    out = data(19, 10)
    picks: dict[str, Any] = {"a_offsets": [3, 0, 3], "b_offsets": [1, 1, 2]}
    return dn.brgemm(a, b, alpha=2, beta=3, out=out, device=device, **picks)


def _bytes(src: str, weights: str) -> Case:
    x, w = (
        data(1, 40, 5, 7, dtype=src, last=True, full=True),
        data(11, 40, 2, 3, dtype=weights, full=True),
    )
    return _call(dn.conv, x, w, padding=1)


_QUANT = dn.Quant(0.5, [2, 1] * 3, 0.25, np.arange(10) - 3, np.arange(6), 7)
_DEPTHWISE_QUANT = dn.Quant(src_zero_point=np.arange(8), weight_zero_point=np.arange(8) - 2)

PRODUCTS: dict[str, Case] = {
    "conv": _call(
        dn.conv, data(2, 16, 9, 7, last=True), data(24, 16, 3, 3), data(24), padding=1,
        post_ops=[dn.post.add(data(2, 24, 9, 7, last=True)), dn.post.relu()],
    ),
    "conv_tails": _call(
        dn.conv, data(2, 22, 13, 9)[:, :, ::-1, 1:], data(10, 11, 3, 2), groups=2, stride=(2, 1),
        dilation=(1, 2), padding=((4, 1), (-1, 2)),
    ),
    "conv_first_layer": _call(
        dn.conv, data(2, 3, 15, 14, last=True), data(17, 3, 5, 5), stride=2, padding=2
    ),
    "conv_pointwise": _call(dn.conv, data(3, 32, 9, 9, last=True), data(40, 32, 1, 1), stride=2),
    "conv_3d": _call(dn.conv, data(1, 9, 4, 5, 6), data(5, 9, 2, 3, 2), padding=1),
    "conv_no_channels": _call(dn.conv, data(2, 0, 5), data(3, 0, 2), data(3)),
    "conv_f16": _call(
        dn.conv, data(2, 32, 6, 5, dtype="f2", last=True), data(16, 32, 3, 3, dtype="f2"), padding=1
    ),
    "conv_bf16_first_layer": _call(
        dn.conv, data(1, 3, 9, 9, dtype=BF16, last=True), data(9, 3, 3, 3, dtype=BF16), padding=1
    ),
    "conv_u8_s8": _bytes("u1", "i1"),
    "conv_s8_s8": _bytes("i1", "i1"),
    "conv_s8_u8": _bytes("i1", "u1"),
    "conv_u8_u8": _bytes("u1", "u1"),
    "conv_quantised": _call(
        dn.conv, data(2, 10, 9, dtype="u1"), data(6, 5, 3, dtype="i1"), data(6), padding=2,
        groups=2, quant=_QUANT, dtype="i1",
    ),
    "conv_zero_point": _call(
        dn.conv, data(2, 10, 9, dtype="u1", full=True), data(22, 5, 3, dtype="i1", full=True),
        padding=2, groups=2, quant=dn.Quant(src_zero_point=np.arange(10) * 999 - 300),
    ),
    "conv_long_stride": _call(dn.conv, data(2, 5, 3, 6), data(4, 5, 2, 2), stride=(2**35, 2)),
    "conv_transpose": _call(
        dn.conv_transpose, data(2, 6, 5, 4), data(6, 5, 3, 4), data(10), stride=(4, 3),
        dilation=(2, 1), padding=((1, 0), (-2, 3)), output_padding=(3, 0), groups=2,
    ),
    "backward_data_bf16": _call(
        dn.conv_backward_data, data(2, 20, 4, 4, dtype=BF16, last=True),
        data(20, 9, 3, 3, dtype=BF16), (2, 9, 7, 8), stride=2, padding=1,
    ),
    "backward_weights": _call(
        dn.conv_backward_weights, data(7, 6, 17, 13), data(7, 10, 9, 6), (10, 3, 3, 2), stride=2,
        padding=(1, 0), groups=2,
    ),
    "backward_weights_f16": _call(
        dn.conv_transpose_backward_weights, data(2, 5, 6, dtype="f2"), data(2, 9, 13, dtype="f2"),
        (5, 9, 3), stride=2,
    ),
    "matmul": _call(dn.matmul, data(2, 1, 13, 35).mT, data(3, 13, 18), data(18)),
    "matmul_f64": _call(dn.matmul, data(9, 17, dtype="f8"), data(17, 5, dtype="f8")),
    "matmul_s32_float_bias": _call(
        dn.matmul, data(9, 3000, dtype="u1", full=True), np.full((3000, 12), 127, "i1"),
        np.array([0.5, -0.5, 1.5, -2.5, 0.49, 7.51, 3e9, -1e30, np.inf, np.nan, 0, 2**24], "f4"),
        quant=dn.Quant(dst_zero_point=np.arange(12) // 2),
    ),
    "conv_f16_interior": _call(
        dn.conv, data(1, 48, 3, 40, dtype="f2", last=True), data(8, 48, 2, 2, dtype="f2"),
        padding=(1, 0),
    ),
    "conv_f16_plain": _call(
        dn.conv, data(1, 48, 3, 40, dtype="f2"), data(8, 48, 2, 2, dtype="f2"), padding=(1, 0),
        layout="channels_last",
    ),
    "matmul_bf16_columns": _call(
        dn.matmul, data(2, 80, 44, dtype=BF16).mT, data(2, 80, 8, dtype=BF16)
    ),
    "matmul_f16_long": _call(
        dn.matmul, data(3, 8240, dtype="f2"), data(8240, 8, dtype="f2"), dtype="f4"
    ),
    "matmul_bf16_rows": _call(dn.matmul, data(2, 44, 80, dtype=BF16), data(2, 80, 8, dtype=BF16)),
    "matmul_u8_rows": _call(
        dn.matmul, data(140, 160, dtype="u1", full=True), data(160, 32, dtype="i1", full=True)
    ),
    "brgemm": _brgemm_into_out,
    "brgemm_zero_point": _call(
        dn.brgemm, data(3, 5, 37, dtype="i1"), data(3, 37, 9, dtype="i1"), b_offsets=[2, 0, 2],
        quant=dn.Quant(src_zero_point=np.arange(37) - 9),
    ),
}  # fmt: skip

WINDOWS: dict[str, Case] = {
    "depthwise": _call(
        dn.conv, data(2, 8, 9, 7, last=True), data(8, 1, 3, 3), data(8), groups=8, stride=2,
        padding=1, post_ops=[dn.post.relu()],
    ),
    "depthwise_transpose_quantised": _call(
        dn.conv_transpose, data(2, 8, 5, dtype="u1"), data(8, 1, 5, dtype="i1"), groups=8,
        stride=6, dilation=4, padding=3, quant=_DEPTHWISE_QUANT,
    ),
    "depthwise_backward_weights": _call(
        dn.conv_backward_weights, data(3, 5, 7, 6), data(3, 5, 4, 3), (5, 1, 3, 3), groups=5,
        stride=2, padding=1,
    ),
    "max_pool": _call(
        dn.max_pool, data(2, 8, 9, 6, last=True), 3, stride=2, padding=(1, 4), dilation=(2, 1),
        ceil_mode=True, return_indices=True,
    ),
    "avg_pool_u8": _call(
        dn.avg_pool, data(2, 3, 5, 6, 7, dtype="u1", full=True), (2, 3, 2), stride=2, padding=1,
        ceil_mode=True, count_include_pad=False,
    ),
    "avg_pool_s32": _call(dn.avg_pool, data(2, 4, 9, 8, dtype="i4", full=True, last=True), 2),
    "max_pool_backward": _max_pool_backward,
    "avg_pool_backward": _call(
        dn.avg_pool_backward, data(2, 4, 8, 3, last=True), (2, 4, 7, 8), (2, 4), stride=(1, 4),
        padding=(1, (3, -1)), ceil_mode=True,
    ),
}  # fmt: skip

ELEMENTS: dict[str, Case] = {
    "elementwise": _call(
        dn.elementwise, data(2, 5, 7, 3, dtype="f2"),
        [dn.post.sub(data(5, 1, 1)), dn.post.swish(), dn.post.gelu_erf(), dn.post.linear(4)],
        dtype="i1", layout="channels_last",
    ),
    "attention": _call(  # its scores are all 0, and it averages 64 integers
        dn.attention, np.zeros((2, 35, 40), "f4"), data(2, 64, 40), data(2, 64, 70)
    ),
    "resize": _call(dn.resize, data(2, 3, 4, 5), (8, 10), mode="linear"),
    "sobel": _call(dn.ndimage.sobel, data(4, 5, 9), 1, mode=["wrap", "constant", "mirror"], cval=2),
    "convolve": _call(dn.ndimage.convolve, data(2, 9, dtype="i2"), data(5, 4), origin=(1, -2)),
}  # fmt: skip

# Results are compared exactly, so those of norms and softmax are scaled and rounded.
REDUCTIONS: dict[str, Case] = {
    "sum": _call(dn.reduce, data(5, 7, 9, 11, last=True), "sum", (0, 2, 3)),
    "softmax": _call(dn.softmax, data(3, 37), post_ops=[dn.post.linear(200)], dtype="u1"),
    "group_norm": _call(
        dn.group_norm, data(2, 6, 5, 7, last=True), 2, 20 * data(6), data(6), dtype="i1"
    ),
}


def _winograd(function: Callable[..., Any], *args: Any, **keywords: Any) -> Case:
    """Its error is far under a half, so rounding gives the exact sums."""
    return lambda device: np.rint(function(*args, algorithm="winograd", device=device, **keywords))


def _with_infinities() -> NDArray[Any]:
    x = data(2, 5, 9, 11, last=True)
    x[0, 1, 4, 4] = np.inf
    x[1, 4, 8, 0] = np.nan
    return x


WINOGRAD: dict[str, Case] = {
    "winograd": _winograd(
        dn.conv, data(2, 38, 9, 11, last=True), data(22, 19, 3, 3), data(22), groups=2,
        padding=((2, 0), (-1, 1)), post_ops=[dn.post.relu()],
    ),
    "winograd_not_finite": _winograd(
        dn.conv, _with_infinities(), np.abs(data(6, 5, 3, 3)) + 1, data(6), padding=1,
        post_ops=[dn.post.relu()],
    ),
    "winograd_strided_f16": _winograd(
        dn.conv, data(2, 7, 23, dtype="f2"), data(5, 7, 3, dtype="f2"), stride=2, dtype="f4",
        post_ops=[dn.post.abs()],
    ),
    "winograd_backward_data": _winograd(
        dn.conv_backward_data, data(2, 7, 8), data(7, 5, 4), (2, 5, 9), padding=[(2, 0)]
    ),
}  # fmt: skip

CASES = WINOGRAD | PRODUCTS | WINDOWS | ELEMENTS | REDUCTIONS


def require_reference_result(case: Case, device: str) -> None:
    found = case(device)
    expected = case("reference")
    if not isinstance(found, tuple):
        found, expected = (found,), (expected,)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
