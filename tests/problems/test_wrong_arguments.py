"""A wrong argument is refused before anything is built, by its name, its value and the rule."""

import numpy as np
import pytest
from small_layer import BIAS, W, X, ints

import dnnlpy as dn
from dnnlpy import post

A, BATCH, BYTES = ints(3, 3), ints(2, 3, 3), X.astype("int8")
GRAD = ints(2, 4, 7)

WRONG = [
    (lambda: dn.conv(X[0], W), r"x has shape \(4, 9\); it must have a batch axis"),
    (lambda: dn.conv(X, W[0]), r"w has shape \(4, 3\); it must have as many axes as x"),
    (lambda: dn.conv(X[:, :3], W), r"x has 3 channels, but w of shape \(4, 4, 3\) .* takes 4"),
    (lambda: dn.conv(X, W, BIAS[:3]), r"bias has shape \(3,\); .* call for \(4,\)"),
    (lambda: dn.conv(X, W[..., :0]), r"kernel \(0,\) must have from 1 to"),
    (lambda: dn.conv(X, W, groups=3), "groups=3 must divide the first axis of w"),
    (lambda: dn.conv(X, W, groups=0), "groups must be at least 1, not 0"),
    (lambda: dn.conv(X, W, stride=0), "stride must be at least 1, not 0"),
    (lambda: dn.conv(X, W, stride=1.0), "stride must be an integer, not 1.0"),
    (lambda: dn.conv(X, W, stride=(True,)), "stride must be an integer, not True"),
    (lambda: dn.conv(X, W, stride=(1, 1)), r"stride \(1, 1\) must have one entry for each of 1"),
    (lambda: dn.conv(X, W, dilation=-1), "dilation must be at least 1, not -1"),
    (lambda: dn.conv(X, W, dilation=5, stride=4), "spans 11 elements, more than an axis of 9"),
    (lambda: dn.conv(X, W, padding="full"), "padding must be one of 'valid', 'same', not 'full'"),
    (lambda: dn.conv(X, W, padding=[(1, 2, 3)]), r"padding \[\(1, 2, 3\)\] must hold integers or"),
    (lambda: dn.conv(X, W, padding=-4), r"an axis of 9 with padding \(-4, -4\)"),
    (lambda: dn.conv(X, W, algorithm="fft"), "algorithm must be one of .* not 'fft'"),
    (lambda: dn.conv(BYTES, BYTES, algorithm="winograd"), "algorithm='winograd' is for float32"),
    (lambda: dn.conv(X, W, layout="nhwc"), "layout must be one of .* not 'nhwc'"),
    (lambda: dn.conv(X, W, dtype="bool"), "dtype has type bool; it must be one of float32"),
    (lambda: dn.conv(X, W, dtype="f,,"), "dtype='f,,' does not name an element type"),
    (lambda: dn.conv(X, W, device=0), "device must be a filter string, .* not 0"),
    (lambda: dn.conv(X, W, device=["cpu"]), r"device must be a filter string, .* not \['cpu'\]"),
    (lambda: dn.conv(X.astype("c8"), W), "x has type complex64; it must be an array of real"),
    (lambda: dn.conv(X.astype("uint32"), W), "x has type uint32; it must be one of float32"),
    (lambda: dn.conv(X, None), "w is None; it must be an array of real numbers"),
    (lambda: dn.conv(X, W, "bias"), "bias is 'bias'; it must be an array of real numbers"),
    (lambda: dn.conv([[1], [1, 2]], W), "x is not an array"),
    (lambda: dn.conv(np.ma.array(X), W), "x is a masked array"),
    (lambda: dn.conv(X > 0, W, algorithm="winograd"), "not integer or quantised data"),
    (lambda: dn.conv(X, W, out=[[1.0]]), "out must be an array that can be written, not list"),
    (lambda: dn.conv(X, W, quant={}), r"quant must be a dnnlpy.Quant or None, not \{\}"),
    (lambda: dn.conv(X, W, quant=dn.Quant(src_zero_point=1)), "src_zero_point needs integer"),
    (lambda: dn.conv(X, W, quant=dn.Quant(dst_scale=[1, 2])), r"dst_scale has shape \(2,\)"),
    (lambda: dn.conv(X, W, post_ops=post.relu()), "post_ops must be a list"),
    (lambda: dn.conv(X, W, post_ops=[post.relu]), r"must hold calls such as post.relu\(\)"),
    (lambda: dn.conv(X, W, post_ops=[post.add(X)]), r"post-op add has shape \(2, 4, 9\), which"),
    (lambda: dn.conv(X, W, post_ops=[post.mul("2")]), "an array in post_ops is '2'"),
    (lambda: dn.conv(X, W, post_ops=[post.prelu([1, 2])]), "one for each of 4 channels"),
    (lambda: dn.conv(X, W, post_ops=[post.sum()]), "out is None, but a `sum` post-op"),
    (lambda: dn.conv_transpose(X, W, stride=3, output_padding=3), "output_padding 3 must be below"),
    (lambda: dn.conv_transpose(X, W, padding=6), r"padding \(6, 6\) removes all 11 results"),
    (lambda: dn.max_pool(X, 0), "kernel must be at least 1, not 0"),
    (lambda: dn.max_pool(X, 2, ceil_mode="yes"), "ceil_mode must be True or False, not 'yes'"),
    (lambda: dn.max_pool(X, 9, return_indices=True, out=X[..., :1].copy()), "out must be a pair"),
    (lambda: dn.avg_pool(X.astype("uint64"), 2), "x has type uint64"),
    (lambda: dn.matmul(A, A[:2]), "a's 3 columns must match b's 2 rows"),
    (lambda: dn.matmul(2.0, A), r"a has shape \(\) and b \(3, 3\); neither may be a scalar"),
    (lambda: dn.matmul(BATCH, ints(3, 3, 3)), "their batch axes must broadcast"),
    (lambda: dn.matmul(A, A.astype("c8")), "b has type complex64"),
    (lambda: dn.brgemm(A, BATCH), r"a has shape \(3, 3\); it must be a 3D array or a list"),
    (lambda: dn.brgemm([A], BATCH), "a gives 1 matrices and b 2"),
    (lambda: dn.brgemm(BATCH, [A, A[:2]]), r"b\[1\] is float32 of shape \(2, 3\)"),
    (lambda: dn.brgemm(BATCH, BATCH, beta=1), "out is None, but .* a beta other than 0"),
    (lambda: dn.brgemm(BATCH, BATCH, alpha=10**400), "alpha is 1000.*, which no float holds"),
    (lambda: dn.brgemm(BATCH, BATCH, a_offsets=[0, 2]), "a_offsets holds 2; .* below 2"),
    (lambda: dn.brgemm(BATCH, BATCH, b_offsets=[-1, 0]), "b_offsets holds -1; .* at least 0"),
    (lambda: dn.brgemm(BATCH, BATCH, a_offsets=[0.0, 1.0]), "a_offsets must be a list of integers"),
    (lambda: dn.conv_backward_data(X, W, X.shape), r"grad_y has shape \(2, 4, 9\); .* \(2, 4, 7\)"),
    (lambda: dn.conv_backward_data(None, W, X.shape), "grad_y is None"),
    (lambda: dn.conv_backward_data(GRAD, W, (2, -4, 9)), "src_shape must be at least 0, not -4"),
    (lambda: dn.conv_backward_weights(X, GRAD, (4, 3, 3)), "x has 4 channels, but weight_shape"),
    (lambda: dn.conv_transpose_backward_weights(GRAD, None, W.shape), "grad_y is None"),
    (lambda: dn.max_pool_backward(GRAD, GRAD, X.shape, 3, stride=1), "indices has type float32"),
    (lambda: dn.avg_pool_backward(GRAD, X.shape, 3), r"grad_y has shape \(2, 4, 7\)"),
    (lambda: dn.Convolution(X[:, :3], W), "src has 3 channels"),
    (lambda: dn.Pooling(X, "min", 2), "kind must be one of 'max', 'avg', not 'min'"),
    (lambda: dn.Pooling(X, "avg", 2, return_indices=True), "return_indices is for max pooling"),
    (lambda: dn.Quant(src_scale=[1, 2]), r"src_scale has shape \(2,\); it must be a scalar"),
    (lambda: dn.Quant(dst_scale=1e-60), "dst_scale is 1e-60; in float32 .* not 0"),
    (lambda: dn.Quant(weight_scale=np.nan), "weight_scale is nan"),
    (lambda: dn.Quant(src_zero_point=0.5), "src_zero_point is 0.5; it must hold integers"),
    (lambda: post.clip(2, 1), "clip's lo=2 must not exceed hi=1"),
    (lambda: post.relu("0"), "relu's alpha must be a real number, not '0'"),
    (lambda: dn.Spec((2, -1), "float32"), "shape must be at least 0, not -1"),
    (lambda: dn.empty(3, "float32", layout="channels_last"), "needs a channel axis"),
    (lambda: dn.asarray(X, usm_type="pinned"), "usm_type must be one of .* not 'pinned'"),
    # The limits
    (lambda: dn.conv(X[:, :0], W[:0, :0], groups=2**31 + 1), "groups is 2147483649, over the"),
    (lambda: dn.Pooling(dn.Spec((1, 1, 2**70), "int8"), "max", 1, stride=2**69), "spatial axes"),
    (lambda: dn.matmul(A[(None,) * 33], A), "33 batch axes, over the limit of 32"),
    (lambda: dn.max_pool(X, 2**28 + 1, padding=2**28), "from 1 to 268435456 taps"),
    (lambda: dn.max_pool(X, 2**20, dilation=2**21, padding="same"), "limit of 1099511627776"),
    (lambda: dn.conv(X, W, dilation=2**31 + 1), "dilation is 2147483649, over the limit"),
    (lambda: dn.conv(X, W, padding=2**63), "padding is 9223372036854775808, over the limit"),
    (lambda: dn.conv(X, W, post_ops=[post.relu()] * 33), "33 post_ops are over the limit of 32"),
]


@pytest.mark.parametrize(("call", "message"), WRONG, ids=range(len(WRONG)))
def test_it_is_refused_before_any_kernel_is_looked_for(call, message, on_device):
    before = dn.cache_info()
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert dn.cache_info() == before


@pytest.mark.parametrize(("right", "wrong"), [(1, True), (1, 1.0), ((1,), (1.0,))])
def test_an_equal_value_that_was_right_does_not_excuse_a_wrong_one(right, wrong):
    dn.conv(X, W, stride=right, device="reference")
    with pytest.raises(TypeError, match="stride must be an integer"):
        dn.conv(X, W, stride=wrong, device="reference")
