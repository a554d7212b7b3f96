"""From a call's keywords to an operation, and to the arrays that those keywords bring along."""

from typing import Any

import numpy as np

from .._problems import arguments, conv, gemm, pool
from .._problems.epilogue import PREVIOUS, Step
from .._problems.quant import Quant
from .._problems.result import Result
from .._problems.tensor import Spec
from .._problems.window import Window
from .._runtime import array as usm
from .._runtime.array import Array
from ..post import PostOp
from . import arrays

Named = dict[str, Any]


def post_op_steps(post_ops: Any) -> tuple[tuple[Step, ...], Named]:
    """The steps, and their arrays in order as "operand0", "operand1" and so on."""
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list of post-ops from dnnlpy.post, not {post_ops!r}")
    if len(post_ops) > arguments.MAX_POST_OPS:
        raise ValueError(f"{len(post_ops)} post_ops are over the limit of {arguments.MAX_POST_OPS}")
    steps = []
    operands: Named = {}
    for post_op in post_ops:
        if not isinstance(post_op, PostOp):
            raise TypeError(f"post_ops holds {post_op!r}; it must hold calls such as post.relu()")
        own = {f"operand{len(operands) + i}": array for i, array in enumerate(post_op._arrays)}
        names = (PREVIOUS,) if post_op._name == "sum" else tuple(own)
        steps.append(Step(post_op._name, names, post_op._alpha, post_op._beta))
        operands |= own
    return tuple(steps), operands


def weights(w: Any, bias: Any, quant: Any) -> Named:
    """The arrays that belong to a layer, not to a call of it."""
    if not isinstance(quant, Quant | None):
        raise TypeError(f"quant must be a dnnlpy.Quant or None, not {quant!r}")
    named = {"weights": w} if bias is None else {"weights": w, "bias": bias}
    return named | quant._arrays if quant else named


def convolution(
    *,
    transposed: bool,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    dtype: Any,
    layout: Any,
    output_padding: Any = 0,
) -> tuple[Window, int, bool, Result]:
    """The fields that all passes of a convolution begin with."""
    window = Window.parse(stride, padding, dilation, output_padding=output_padding)
    return window, arguments.integer("groups", groups, 1), transposed, Result.parse(dtype, layout)


def conv_forward(
    post_ops: Any, algorithm: Any = "direct", **layer: Any
) -> tuple[conv.Forward, Named]:
    steps, operands = post_op_steps(post_ops)
    algorithm = arguments.choice("algorithm", algorithm, conv.ALGORITHMS)
    return conv.Forward(*convolution(**layer), steps, algorithm), operands


def pooling(
    *,
    kind: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    dtype: Any,
    layout: Any,
    count_include_pad: Any = True,
) -> tuple[str, arguments.Ints, Window, bool, Result]:
    """The fields that both passes of a pooling begin with."""
    kernel = arguments.integers("kernel", kernel, 1)
    return (
        arguments.choice("kind", kind, ("max", "avg")),
        kernel,
        Window.parse(kernel if stride is None else stride, padding, dilation, ceil_mode),
        arguments.flag("count_include_pad", count_include_pad),
        Result.parse(dtype, layout),
    )


def pool_forward(
    post_ops: Any, return_indices: Any = False, **layer: Any
) -> tuple[pool.Forward, Named]:
    steps, operands = post_op_steps(post_ops)
    indices = arguments.flag("return_indices", return_indices)
    operation = pool.Forward(*pooling(**layer), steps, indices)
    if indices and operation.kind != "max":
        raise ValueError("return_indices is for max pooling; an average has no index")
    return operation, operands


def matmul(post_ops: Any, dtype: Any) -> tuple[gemm.Matmul, Named]:
    steps, operands = post_op_steps(post_ops)
    return gemm.Matmul(Result.parse(dtype), steps), operands


def brgemm(post_ops: Any, dtype: Any, alpha: Any, beta: Any) -> tuple[gemm.Brgemm, Named]:
    steps, operands = post_op_steps(post_ops)
    factors = arguments.real("alpha", alpha), arguments.real("beta", beta)
    return gemm.Brgemm(Result.parse(dtype), steps, *factors), operands


def matrices(name: str, batch: Any) -> tuple[Any, Any]:
    """A batch as one 3D array, and the object whose kind a result is to take."""
    if not isinstance(batch, list | tuple) or not batch or isinstance(batch[0], list | tuple):
        return batch, batch
    views = [arrays.view(f"{name}[{i}]", matrix) for i, matrix in enumerate(batch)]
    first = views[0]
    for i, matrix in enumerate(views):
        if matrix.ndim != 2 or (matrix.shape, matrix.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"{name}[{i}] is {matrix.dtype} of shape {matrix.shape}; a list must hold matrices "
                f"of one type and shape, and the first is {first.dtype} of shape {first.shape}"
            )
    if not isinstance(first, Array):
        return np.stack([np.asarray(matrix) for matrix in views]), batch[0]
    return usm.stack(first, views), batch[0]


def offsets(name: str, picks: Any, count: int) -> Any:
    """A private copy of an index list, checked, since a kernel follows it blindly."""
    indices = np.array(arrays.view(name, picks))
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of integers, not {picks!r}")
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ValueError(f"{name} is {picks!r}; each must be at least 0 and below {count}")
    return indices.astype(np.int64)


def batch_offsets(a: Any, b: Any, a_offsets: Any, b_offsets: Any) -> Named:
    named = {}
    for role, name, batch, picks in (("src", "a", a, a_offsets), ("weights", "b", b, b_offsets)):
        if picks is not None:
            shape = (batch if isinstance(batch, Spec) else arrays.view(name, batch)).shape
            named[f"{role}_offsets"] = offsets(f"{name}_offsets", picks, shape[0] if shape else 0)
    return named
