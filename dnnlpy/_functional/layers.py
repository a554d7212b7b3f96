"""Convolutions, poolings and products, and their gradients."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._primitives import options
from .._primitives.dispatch import call, repeatable
from .._primitives.options import Named
from .._problems import arguments
from .._problems import pool as pooling
from .._problems.problem import Operation
from .._problems.quant import Quant
from ..post import PostOp

# fmt: off


@repeatable
def conv(
    x: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1, quant: Quant | None = None, algorithm: str = "auto",
    post_ops: Sequence[PostOp] = (), dtype: Any = None, layout: str | None = None, out: Any = None,
    device: Any = None, padding_mode: str = "zeros",
) -> Any:
    """Convolves `x` (N, C, *spatial) with `w` (OC, C / groups, *kernel), as PyTorch does.

    `padding` is an int, one for each axis, a (before, after) pair for each, "valid" or "same".
    `padding_mode` is "zeros", "reflect", "symmetric", "replicate" or "circular".
    `algorithm` is "direct" (exact and reproducible), "winograd", or "auto" for the faster.
    "fast" is "auto", and on halves may also round inside, by under 1% in root mean square.
    """
    steps, operands = options.post_op_steps(post_ops)
    operation = options.conv_forward(
        steps, algorithm=algorithm, transposed=False, stride=stride, padding=padding,
        padding_mode=padding_mode, dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    named = {"src": x, **options.weights(w, bias, quant), **operands}
    return _spatial(operation, named, out, device)


@repeatable
def conv_transpose(
    x: Any, w: Any, bias: Any = None, *, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    dilation: Any = 1, groups: int = 1, quant: Quant | None = None, post_ops: Sequence[PostOp] = (),
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The adjoint of `conv`; `w` has shape (C, OC / groups, *kernel). Padding removes output."""
    steps, operands = options.post_op_steps(post_ops)
    operation = options.conv_forward(
        steps, transposed=True, stride=stride, padding=padding, output_padding=output_padding,
        dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    return call(operation, {"src": x} | options.weights(w, bias, quant) | operands, out, device, x)


@repeatable
def max_pool(
    x: Any, kernel: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False, post_ops: Sequence[PostOp] = (),
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
    padding_mode: str = "zeros",
) -> Any:
    """Each window's maximum, or NaN if it holds one.

    Indices are flat over the spatial axes, and a tie gives the first.
    """
    steps, operands = options.post_op_steps(post_ops)
    operation = options.pool_forward(
        steps, kind="max", kernel=kernel, stride=stride, padding=padding, dilation=dilation,
        ceil_mode=ceil_mode, return_indices=return_indices, dtype=dtype, layout=layout,
        padding_mode=padding_mode,
    )
    return _spatial(operation, {"src": x} | operands, out, device)


@repeatable
def avg_pool(
    x: Any, kernel: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, count_include_pad: bool = True, post_ops: Sequence[PostOp] = (),
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
    padding_mode: str = "zeros",
) -> Any:
    """Each window's mean. The overhang that `ceil_mode` adds is never counted."""
    steps, operands = options.post_op_steps(post_ops)
    operation = options.pool_forward(
        steps, kind="avg", kernel=kernel, stride=stride, padding=padding, dilation=dilation,
        ceil_mode=ceil_mode, count_include_pad=count_include_pad, dtype=dtype, layout=layout,
        padding_mode=padding_mode,
    )
    return _spatial(operation, {"src": x} | operands, out, device)


@repeatable
def brgemm(
    a: Any, b: Any, bias: Any = None, *, alpha: float = 1.0, beta: float = 0.0,
    a_offsets: Any = None, b_offsets: Any = None, quant: Quant | None = None,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
) -> Any:
    """`alpha * sum(a[i] @ b[i]) + beta * out`, then scales, bias and post-ops.

    `a` and `b` are 3D arrays or lists of matrices. Offsets are index lists that pick from them.
    """
    steps, operands = options.post_op_steps(post_ops)
    operation = options.brgemm(steps, dtype=dtype, alpha=alpha, beta=beta)
    (a, example), b = options.matrices("a", a), options.matrices("b", b)[0]
    offsets = options.batch_offsets(a, b, a_offsets, b_offsets)
    named = {"src": a, **options.weights(b, bias, quant), **operands, **offsets}
    return call(operation, named, out, device, example)


@repeatable
def matmul(
    a: Any, b: Any, bias: Any = None, *, quant: Quant | None = None,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
    algorithm: str = "auto",
) -> Any:
    """`a @ b + bias`, broadcast as `numpy.matmul` does.

    `b` may be `QuantizedWeights`. `algorithm="fast"` may then round `a` to 8 bits in blocks.
    """
    steps, operands = options.post_op_steps(post_ops)
    named = {"src": a, **options.matrix(b, bias, quant), **operands}
    operation = options.matmul(steps, dtype=dtype, algorithm=algorithm, form=options.packed_form(b))
    return call(operation, named, out, device, a)


@repeatable
def conv_backward_data(
    grad_y: Any, w: Any, src_shape: Sequence[int], *, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1, algorithm: str = "direct", post_ops: Sequence[PostOp] = (),
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The gradient of `conv` with respect to its `x`, which had shape `src_shape`."""
    steps, operands = options.post_op_steps(post_ops)
    operation = options.conv_backward_data(
        steps, src_shape, algorithm, transposed=False, stride=stride, padding=padding,
        dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    return call(operation, {"src": grad_y, "weights": w} | operands, out, device, grad_y)


@repeatable
def conv_backward_weights(
    x: Any, grad_y: Any, weight_shape: Sequence[int], *, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1, algorithm: str = "direct", dtype: Any = None,
    layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The gradients of `conv` with respect to its weights and its bias, as a pair."""
    operation = options.conv_backward_weights(
        weight_shape, algorithm, transposed=False, stride=stride, padding=padding,
        dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    return call(operation, {"src": x, "grad": grad_y}, out, device, x)


@repeatable
def conv_transpose_backward_data(
    grad_y: Any, w: Any, src_shape: Sequence[int], *, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, dilation: Any = 1, groups: int = 1, algorithm: str = "direct",
    post_ops: Sequence[PostOp] = (), dtype: Any = None, layout: str | None = None, out: Any = None,
    device: Any = None,
) -> Any:
    """The gradient of `conv_transpose` with respect to its `x`, which had shape `src_shape`."""
    steps, operands = options.post_op_steps(post_ops)
    operation = options.conv_backward_data(
        steps, src_shape, algorithm, transposed=True, stride=stride, padding=padding,
        output_padding=output_padding, dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    return call(operation, {"src": grad_y, "weights": w} | operands, out, device, grad_y)


@repeatable
def conv_transpose_backward_weights(
    x: Any, grad_y: Any, weight_shape: Sequence[int], *, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, dilation: Any = 1, groups: int = 1, algorithm: str = "direct",
    dtype: Any = None, layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The gradients of `conv_transpose` with respect to its weights and its bias, as a pair."""
    operation = options.conv_backward_weights(
        weight_shape, algorithm, transposed=True, stride=stride, padding=padding,
        output_padding=output_padding, dilation=dilation, groups=groups, dtype=dtype, layout=layout,
    )
    return call(operation, {"grad": x, "src": grad_y}, out, device, x)


@repeatable
def max_pool_backward(
    grad_y: Any, indices: Any, src_shape: Sequence[int], kernel: Any, *, stride: Any = None,
    padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, dtype: Any = None,
    layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The gradient of `max_pool`, given the `indices` that it returned."""
    layer = options.pooling(
        kind="max", kernel=kernel, stride=stride, padding=padding, dilation=dilation,
        ceil_mode=ceil_mode, dtype=dtype, layout=layout,
    )
    operation = pooling.Backward(*layer, arguments.shape("src_shape", src_shape))
    return call(operation, {"src": grad_y, "indices": indices}, out, device, grad_y)


@repeatable
def avg_pool_backward(
    grad_y: Any, src_shape: Sequence[int], kernel: Any, *, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, count_include_pad: bool = True, dtype: Any = None,
    layout: str | None = None, out: Any = None, device: Any = None,
) -> Any:
    """The gradient of `avg_pool`."""
    layer = options.pooling(
        kind="avg", kernel=kernel, stride=stride, padding=padding, dilation=dilation,
        ceil_mode=ceil_mode, count_include_pad=count_include_pad, dtype=dtype, layout=layout,
    )
    operation = pooling.Backward(*layer, arguments.shape("src_shape", src_shape))
    return call(operation, {"src": grad_y}, out, device, grad_y)


# fmt: on


def _spatial(operation: Operation, named: Named, out: Any, device: Any) -> Any:
    """A call whose source may be a Dask array."""
    run: Callable[..., Any] = call
    if "dask" in sys.modules and hasattr(named["src"], "__dask_graph__"):
        from .._dask.layers import call as run
    return run(operation, named, out, device, named["src"])
