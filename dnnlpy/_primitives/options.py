"""From a call's keywords to an operation, and to the arrays that those keywords bring along."""

import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from .._problems import arguments, conv, gemm, pool, types
from .._problems.epilogue import PREVIOUS, Step
from .._problems.packing import Packing
from .._problems.quant import Quant
from .._problems.quantized import QuantizedMatmul
from .._problems.result import Result
from .._problems.tensor import Spec
from .._problems.window import Window
from .._runtime import array as usm
from .._runtime.array import Array
from ..post import PostOp
from . import arrays
from .quantized_weights import QuantizedWeights

Named = dict[str, Any]
_Parser = TypeVar("_Parser", bound=Callable[..., Any])
_PLAIN = {int, bool, str, type, type(None), *(type(dtype) for dtype in types.READABLE)}
MAX_PARSED = 256  # for each parser


def _remembered(parse: _Parser) -> _Parser:
    """Parses the same keywords only once, where equal values of one type cannot differ."""
    cached = functools.lru_cache(maxsize=MAX_PARSED, typed=True)(parse)

    def parser(steps: tuple[Step, ...], **keywords: Any) -> Any:
        for value in keywords.values():
            if type(value) not in _PLAIN and not _is_safe_key(value):
                return parse(steps, **keywords)
        for step in steps:
            if _is_minus_zero(step.alpha) or _is_minus_zero(step.beta):
                return parse(steps, **keywords)
        return cached(steps, **keywords)

    return cast(_Parser, functools.wraps(cached, updated=())(parser))


def _is_safe_key(value: Any) -> bool:
    """Python takes (True,) and (1.0,) for (1,), and -0.0 for 0.0."""
    if type(value) is tuple:
        return {int}.issuperset(map(type, value))
    return type(value) is float and not _is_minus_zero(value)


def _is_minus_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def post_op_steps(post_ops: Any) -> tuple[tuple[Step, ...], Named]:
    """The steps, and their arrays in order as "operand0", "operand1" and so on."""
    if not isinstance(post_ops, (list, tuple)):
        raise TypeError(f"post_ops must be a list of post-ops from dnnlpy.post, not {post_ops!r}")
    if not post_ops:
        return (), {}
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
    named = {"weights": w} if bias is None else {"weights": w, "bias": bias}
    if quant is None:
        return named
    if not isinstance(quant, Quant):
        raise TypeError(f"quant must be a dnnlpy.Quant or None, not {quant!r}")
    return named | quant._arrays


def matrix(b: Any, bias: Any, quant: Any) -> Named:
    """As `weights`, for a matmul, whose `b` may be `QuantizedWeights`."""
    if not isinstance(b, QuantizedWeights):
        return weights(b, bias, quant)
    if quant is not None:
        raise ValueError("quant cannot be given with QuantizedWeights, which hold their own scales")
    return weights(b, bias, None) | b._arrays


def packed_form(b: Any) -> tuple[int, ...]:
    """The bits, block and shape of `QuantizedWeights`. For an array it is empty."""
    return (b.bits, b.block, *b.shape) if isinstance(b, QuantizedWeights) else ()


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
    padding_mode: Any = "zeros",
) -> tuple[Window, int, bool, Result]:
    """The fields that all passes of a convolution begin with."""
    window = Window.parse(stride, padding, dilation, False, output_padding, padding_mode)
    groups = arguments.integer("groups", groups, 1, arguments.MAX_GROUPS)
    return window, groups, transposed, Result.parse(dtype, layout)


@_remembered
def conv_forward(
    steps: tuple[Step, ...], algorithm: Any = "direct", src_name: str = "x", **layer: Any
) -> conv.Forward:
    algorithm = arguments.choice("algorithm", algorithm, conv.ALGORITHMS)
    return conv.Forward(*convolution(**layer), steps, algorithm, src_name)


def conv_backward_data(
    steps: tuple[Step, ...], src_shape: Any, algorithm: Any, **layer: Any
) -> conv.BackwardData:
    algorithm = arguments.choice("algorithm", algorithm, conv.ALGORITHMS)
    shape = arguments.shape("src_shape", src_shape)
    return conv.BackwardData(*convolution(**layer), shape, algorithm, steps)


def conv_backward_weights(weight_shape: Any, algorithm: Any, **layer: Any) -> conv.BackwardWeights:
    algorithm = arguments.choice("algorithm", algorithm, conv.ALGORITHMS)
    shape = arguments.shape("weight_shape", weight_shape)
    return conv.BackwardWeights(*convolution(**layer), shape, algorithm)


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
    padding_mode: Any = "zeros",
) -> tuple[str, arguments.Ints, Window, bool, Result]:
    """The fields that both passes of a pooling begin with."""
    kernel = arguments.integers("kernel", kernel, 1)
    stride = kernel if stride is None else stride
    return (
        arguments.choice("kind", kind, ("max", "avg")),
        kernel,
        Window.parse(stride, padding, dilation, ceil_mode, padding_mode=padding_mode),
        arguments.flag("count_include_pad", count_include_pad),
        Result.parse(dtype, layout, types.SOURCES),
    )


@_remembered
def pool_forward(
    steps: tuple[Step, ...], return_indices: Any = False, src_name: str = "x", **layer: Any
) -> pool.Forward:
    indices = arguments.flag("return_indices", return_indices)
    operation = pool.Forward(*pooling(**layer), steps, indices, src_name)
    if indices and operation.kind != "max":
        raise ValueError("return_indices is for max pooling; an average has no index")
    return operation


@_remembered
def matmul(
    steps: tuple[Step, ...], dtype: Any, algorithm: Any = "auto", form: tuple[int, ...] = ()
) -> gemm.Matmul | QuantizedMatmul:
    algorithm = arguments.choice("algorithm", algorithm, ("auto", "direct", "fast"))
    if form:
        bits, block, k, n = form
        return QuantizedMatmul(Result.parse(dtype), steps, Packing(bits, block), (k, n), algorithm)
    return gemm.Matmul(Result.parse(dtype), steps)


@_remembered
def brgemm(steps: tuple[Step, ...], dtype: Any, alpha: Any, beta: Any) -> gemm.Brgemm:
    factors = arguments.real("alpha", alpha), arguments.real("beta", beta)
    return gemm.Brgemm(Result.parse(dtype), steps, *factors)


def matrices(name: str, batch: Any) -> tuple[Any, Any]:
    """A batch as one 3D array, and the object whose kind a result is to take."""
    if type(batch) in (np.ndarray, Array, Spec):
        return batch, batch
    if not isinstance(batch, list | tuple) or not batch or isinstance(batch[0], list | tuple):
        # Offsets are checked against this array, so it must be the one that the kernel gets.
        return (arrays.source if name == "a" else arrays.readable)(name, batch), batch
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
    """A private, checked copy of an index list. The kernel does no bounds check of its own."""
    indices = np.array(arrays.view(name, picks))
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of integers, not {reprlib.repr(picks)}")
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        wrong = indices[(indices < 0) | (indices >= count)][0]
        raise ValueError(f"{name} holds {wrong}; each must be at least 0 and below {count}")
    return indices.astype(np.int64)


def batch_offsets(a: Any, b: Any, a_offsets: Any, b_offsets: Any) -> Named:
    """`a` and `b` come from `matrices`."""
    named = {}
    if a_offsets is not None:
        named["src_offsets"] = offsets("a_offsets", a_offsets, a.shape[0] if a.shape else 0)
    if b_offsets is not None:
        named["weights_offsets"] = offsets("b_offsets", b_offsets, b.shape[0] if b.shape else 0)
    return named
