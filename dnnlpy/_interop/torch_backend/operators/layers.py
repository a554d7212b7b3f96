"""Convolutions, matrix products and pooling, and their gradients."""

from functools import partial
from typing import Any

from ...._graph import ops
from ...._graph.graph import Value, apply, node_of
from ...._graph.views import Reshape
from ...._problems import conv, pool
from ...._problems.gemm import Matmul
from ...._problems.result import Result
from ...._problems.types import F32, F64
from ...._problems.window import Window
from .common import (
    Expected,
    add,
    math_type,
    mul,
    number,
    require,
    require_floats,
    times,
    total,
    translates,
    wide,
)

Ints = list[int]
_FEWEST_BLAS_PRODUCTS = 400  # for each matrix of a `baddbmm`; below that, PyTorch runs its own loop


@translates("convolution")
def _convolution(
    out: Expected, x: Value, w: Value, bias: Value | None, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    require_floats(x, w)
    window = Window.parse(stride, padding, dilation, False, output_padding if transposed else 0)
    # Weights that are neither known nor trained may be a mask of ones that counts pixels. Such a
    # count must be exact, and Winograd's sums are not.
    algorithm = "auto" if w.is_constant or out.is_trained else "direct"
    layer = conv.Forward(window, groups, transposed, ops.DEFAULT, (), algorithm)
    return apply(layer, src=x, weights=w, **({"bias": bias} if bias else {}))


@translates("convolution_backward")
def _convolution_backward(
    out: Expected, grad: Value, x: Value, w: Value, _: Any, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, wanted: list[bool],
) -> list[Value]:  # fmt: skip
    require_floats(grad, x, w)
    window = Window.parse(stride, padding, dilation, False, output_padding if transposed else 0)
    layer = (window, groups, transposed, ops.DEFAULT)
    # The weights' gradient goes first, so that what reads the other one finds it in the cache.
    inputs = {"src": grad, "grad": x} if transposed else {"src": x, "grad": grad}
    of_weights = node_of(conv.BackwardWeights(*layer, w.shape, algorithm="auto"), inputs)
    of_bias = of_weights.result("grad_bias") if wanted[1] else total(grad, (0, *range(2, x.rank)))
    of_x = apply(conv.BackwardData(*layer, x.shape, algorithm="auto"), src=grad, weights=w)
    return [of_x, of_weights.result(), of_bias]


@translates("mm mv dot bmm")
def _product(out: Expected, a: Value, b: Value) -> Value:
    require_floats(a, b)
    if a.rank == 3 and isinstance(a.operation, Reshape) and isinstance(b.operation, Reshape):
        # `matmul` has merged the batch axes for `bmm`. That is undone, since it may need a copy.
        left, right = a["src"], b["src"]
        same_matrices = (left.shape[-2:], right.shape[-2:]) == (a.shape[1:], b.shape[1:])
        if same_matrices and left.shape[:-2] == right.shape[:-2] and left.rank <= 5:
            return ops.matmul(left, right)
    return ops.matmul(a, b)


def _calls_blas(a: Value, b: Value) -> bool:
    """Whether eager mode gives this product to BLAS, which reads no matrix where alpha is 0."""
    is_small_batch = a.rank == 3 and a.shape[1] * a.shape[2] * b.shape[2] < _FEWEST_BLAS_PRODUCTS
    return a.dtype in (F32, F64) and not is_small_batch


@translates("addmm addmv baddbmm")
def _add_product(
    out: Expected, bias: Value, a: Value, b: Value, beta: float, alpha: float
) -> Value:
    require_floats(a, b)
    if alpha == 0 and _calls_blas(a, b):
        return ops.expand(times(bias, beta) if beta else number(0, out.dtype), out.shape)
    if (alpha, beta) == (1, 1) and b.rank > 1 and bias.shape == b.shape[-1:]:
        return apply(Matmul(ops.DEFAULT, ()), src=a, weights=b, bias=bias)
    product = apply(Matmul(Result(math_type(a.dtype), None), ()), src=a, weights=b)
    factor_type = a.dtype if b.rank == 1 else product.dtype  # `addmv` rounds its factors to halves

    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else mul(x, number(factor, factor_type))

    return add(scaled(product, alpha), scaled(wide(bias), beta)) if beta else scaled(product, alpha)


def _batched(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """A pooled tensor may lack the batch axis."""
    return (1,) * (rank + 2 - len(shape)) + shape


def _pooling(kind: str, kernel: Ints, stride: Ints, padding: Ints, *options: Any) -> dict[str, Any]:
    """The fields that a pooling and its gradient share."""
    if kind == "max":
        dilation, ceil_mode = options
        count_padding = False
    else:
        ceil_mode, count_padding, divisor = options
        dilation = 1
        require(divisor is None, "no divisor_override")
    window = Window.parse(stride or kernel, padding, dilation, ceil_mode)
    fields = {"kind": kind, "kernel": tuple(kernel), "count_padding": count_padding}
    return fields | {"window": window, "result": ops.DEFAULT}


def _pool(kind: str, rank: int, out: Expected, x: Value, *options: Any) -> list[Value]:
    require_floats(x)
    layer = pool.Forward(
        **_pooling(kind, *options), post_ops=(), return_indices=1 in out.used, last_nan_wins=True
    )
    node = node_of(layer, {"src": ops.reshape(x, _batched(x.shape, rank))})
    return list(map(node.result, node.results))


def _pool_backward(
    kind: str, rank: int, out: Expected, grad: Value, _: Any, *options: Any
) -> Value:
    inputs = {"src": grad}
    if kind == "max":
        inputs["indices"] = options[-1]
        options = options[:-1]
    layer = pool.Backward(**_pooling(kind, *options), src_shape=_batched(out.shape, rank))
    return apply(layer, **{n: ops.reshape(x, _batched(x.shape, rank)) for n, x in inputs.items()})


for _rank in (2, 3):
    for _kind, _name in (("max", f"max_pool{_rank}d_with_indices"), ("avg", f"avg_pool{_rank}d")):
        translates(_name)(partial(_pool, _kind, _rank))
        translates(f"{_name}_backward")(partial(_pool_backward, _kind, _rank))
