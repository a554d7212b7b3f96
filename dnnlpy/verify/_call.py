"""A problem as a call of a public function, with its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn

from .._benchdnn.case import Case
from .._benchdnn.shapes import InnerProduct
from .._benchdnn.tags import CHANNELS_LAST, AxisOrder, axis_order
from .._problems.descriptor import Descriptor
from .._problems.types import BY_NAME
from ._data import BIAS, RESULT, PoolConfig
from ._fill import Array, Filler, blank, with_row_pitch, with_strides

_CONVOLUTIONS = {"conv": "conv", "deconv": "conv_transpose", "ip": "conv"}
_VECTOR_ORDER = (0,)


class FilledPostOp(NamedTuple):
    """A post-op with its data."""

    name: str
    parameters: tuple[float, ...] = ()
    operands: tuple[Array, ...] = ()


@dataclass(frozen=True)
class FilledEpilogue:
    """All that follows the sum. `quant` holds dn.Quant's fields, `blend` alpha and beta."""

    blend: dict[str, float] = field(default_factory=dict)
    quant: dict[str, Any] = field(default_factory=dict)
    bias: Array | None = None
    post_ops: tuple[FilledPostOp, ...] = ()

    @property
    def reads_result(self) -> bool:
        return bool(self.blend.get("beta")) or any(op.name == "sum" for op in self.post_ops)

    def keywords(self, place: Callable[[Array], Any] = np.asarray) -> dict[str, Any]:
        """The keywords of a call, each array put through `place`."""
        keywords: dict[str, Any] = dict(self.blend)
        if self.quant:
            keywords["quant"] = dn.Quant(**self.quant)
        if self.bias is not None:
            keywords["bias"] = place(self.bias)
        if self.post_ops:
            keywords["post_ops"] = [
                getattr(dn.post, op.name)(*op.parameters, *map(place, op.operands))
                for op in self.post_ops
            ]
        return keywords


@dataclass(frozen=True)
class FilledCall:
    """A public function with all its arguments.

    `results` have the results' types and layouts, and hold the values that a sum or beta reads.
    """

    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    results: tuple[Array, ...]
    epilogue: FilledEpilogue = FilledEpilogue()

    def run(self, device: Any, outs: tuple[Array, ...]) -> None:
        out = outs if len(outs) > 1 else outs[0]
        keywords = self.options | self.epilogue.keywords()
        getattr(dn, self.function)(*self.arguments, **keywords, out=out, device=device)

    def expected(self) -> tuple[Array, ...]:
        """The reference's results."""
        outs = tuple(result.copy("K") for result in self.results)
        direct = {"algorithm": "direct"} if "algorithm" in self.options else {}
        replace(self, options=self.options | direct).run("reference", outs)
        return outs

    def sums(self) -> Array:
        """The reference's first result in float64, before its epilogue."""
        quant = self.epilogue.quant
        inner = {key: quant[key] for key in quant if key in ("src_zero_point", "weight_zero_point")}
        results = (self.results[0].astype(np.float64), *self.results[1:])
        return replace(self, results=results, epilogue=FilledEpilogue(quant=inner)).expected()[0]


def build_call(case: Case, fill: Filler) -> FilledCall:
    if not isinstance(case.shape, Descriptor):
        return _matmul(case, fill) if case.driver == "matmul" else _brgemm(case, fill)
    window: dict[str, Any] = {
        "stride": tuple(axis.stride for axis in case.shape.axes),
        "padding": case.shape.padding,
        "dilation": tuple(axis.dilation for axis in case.shape.axes),
    }
    if case.driver == "pool":
        kernel = tuple(axis.kernel for axis in case.shape.axes)
        return _pool(case, fill, kernel, window)
    options = window | {"groups": case.shape.groups}
    if case.is_forward:
        call = _conv(case, fill, options)
        is_flat = isinstance(case.shape, InnerProduct) and case.shape.is_flat
        return _as_matmul(call) if is_flat else call
    if case.direction == "BWD_D":
        return _conv_backward_data(case, fill, options)
    return _conv_backward_weights(case, fill, options)


def _layout(order: AxisOrder) -> dict[str, str]:
    """The `layout` keyword for a result. Any other order is given by `out` alone."""
    is_channels_last = order == axis_order(CHANNELS_LAST, len(order))
    return {"layout": "channels_last" if is_channels_last else "plain"}


def _conv(case: Case, fill: Filler, options: dict[str, Any]) -> FilledCall:
    src, weights, dst = case.shapes
    src_type, weight_type, dst_type = case.types
    src_order, weight_order, dst_order = case.orders
    epilogue = _epilogue(case, fill, src[1])
    zero_point = np.reshape(epilogue.quant.get("src_zero_point", 0), (-1, *[1] * len(src[2:])))
    arguments = fill.factors(
        (src, weights),
        (src_type, weight_type, dst_type),
        (src_order, weight_order),
        n_acc=math.prod(weights) // dst[1],
        zero_point=zero_point,
    )
    options = options | _layout(dst_order)
    if case.driver != "deconv":
        options["algorithm"] = case.algorithm
    result = _old_result(case, fill, epilogue)
    return FilledCall(_CONVOLUTIONS[case.driver], arguments, options, (result,), epilogue)


def _conv_backward_data(case: Case, fill: Filler, options: dict[str, Any]) -> FilledCall:
    src, weights, dst = case.shapes
    src_type, weight_type, dst_type = case.types
    src_order, weight_order, dst_order = case.orders
    arrays = fill.factors(
        (dst, weights),
        (dst_type, weight_type, src_type),
        (dst_order, weight_order),
        n_acc=math.prod(weights) // src[1],
    )
    grad_x = blank(src, BY_NAME[src_type], src_order)
    function = f"{_CONVOLUTIONS[case.driver]}_backward_data"
    return FilledCall(function, (*arrays, src), options | _layout(src_order), (grad_x,))


def _conv_backward_weights(case: Case, fill: Filler, options: dict[str, Any]) -> FilledCall:
    src, weights, dst = case.shapes
    src_type, weight_type, dst_type = case.types
    src_order, weight_order, dst_order = case.orders
    arrays = fill.factors(
        (src, dst),
        (src_type, dst_type, weight_type),
        (src_order, dst_order),
        n_acc=case.flops // (2 * math.prod(weights)),
    )
    grad_w = blank(weights, BY_NAME[weight_type], weight_order)
    grad_bias = blank(dst[1:2], BY_NAME[weight_type], _VECTOR_ORDER)
    function = f"{_CONVOLUTIONS[case.driver]}_backward_weights"
    options = options | _layout(weight_order)
    return FilledCall(function, (*arrays, weights), options, (grad_w, grad_bias))


def _pool(case: Case, fill: Filler, kernel: tuple[int, ...], window: dict[str, Any]) -> FilledCall:
    src, dst = case.shapes
    src_type, dst_type = case.types
    order = case.orders[0]
    kind = case.algorithm[:3]
    options = window | _layout(order)
    if kind == "avg":
        options["count_include_pad"] = case.algorithm == "avg_p"
    x = fill.narrowable(src, src_type, PoolConfig(src_type, dst_type).fill, order)
    if case.is_forward:
        epilogue = _epilogue(case, fill, src[1])
        results = [_old_result(case, fill, epilogue)]
        if kind == "max" and case.direction != "FWD_I":  # training keeps the indices
            options["return_indices"] = True
            results.append(blank(dst, np.int64, order))
        return FilledCall(f"{kind}_pool", (x, kernel), options, tuple(results), epilogue)
    arrays = [fill.narrowable(dst, dst_type, PoolConfig(dst_type, src_type).fill, order)]
    if kind == "max":
        arrays.append(fill.winners(x, dst, order, kernel, options))
    grad_x = blank(src, x.dtype, order)
    return FilledCall(f"{kind}_pool_backward", (*arrays, src, kernel), options, (grad_x,))


def _as_matmul(call: FilledCall) -> FilledCall:
    """A convolution of one pixel, as the linear layer that it is."""
    src, weights = (array[..., 0] for array in call.arguments)
    post_ops = tuple(
        op._replace(operands=tuple(array[..., 0] for array in op.operands))
        for op in call.epilogue.post_ops
    )
    epilogue = replace(call.epilogue, post_ops=post_ops)
    return FilledCall("matmul", (src, weights.T), {}, (call.results[0][..., 0],), epilogue)


def _matmul(case: Case, fill: Filler) -> FilledCall:
    src, weights, _ = case.shapes
    src_type, weight_type, dst_type = case.types
    src_order, weight_order, _ = case.orders
    epilogue = _epilogue(case, fill, src[-1])
    factors = fill.factors(
        (src, weights),
        (src_type, weight_type, dst_type),
        (src_order, weight_order),
        n_acc=src[-1],
        zero_point=epilogue.quant.get("src_zero_point", 0),
    )
    a, b, result = map(with_strides, (*factors, _old_result(case, fill, epilogue)), case.strides)
    return FilledCall("matmul", (a, b), {}, (result,), epilogue)


def _brgemm(case: Case, fill: Filler) -> FilledCall:
    src, weights, _ = case.shapes
    src_type, weight_type, dst_type = case.types
    src_order, weight_order, _ = case.orders
    terms, _, k = src
    epilogue = replace(_epilogue(case, fill, k), blend={"alpha": case.alpha, "beta": case.beta})
    factors = fill.factors(
        (src, weights),
        (src_type, weight_type, dst_type),
        (src_order, weight_order),
        n_acc=terms * k,
        zero_point=epilogue.quant.get("src_zero_point", 0),
    )
    arrays = (*factors, _old_result(case, fill, epilogue))
    a, b, result = map(with_row_pitch, arrays, case.leading_dimensions)
    if case.batch_kind == "addr" and terms:
        return FilledCall("brgemm", (list(a), list(b)), {}, (result,), epilogue)
    options = {}
    if case.batch_kind == "offs":
        indices = list(range(terms))
        options = {"a_offsets": indices[::-1], "b_offsets": indices[1:] + indices[:1]}
    return FilledCall("brgemm", (a, b), options, (result,), epilogue)


def _epilogue(case: Case, fill: Filler, src_channels: int) -> FilledEpilogue:
    dst = case.shapes[-1]
    is_matmul = case.driver == "matmul"
    quant: dict[str, Any] = {}
    for given, draw in ((case.scales, fill.scales), (case.zero_points, fill.zero_points)):
        for name, value in given.items():
            channels = src_channels if name.startswith("src") else dst[-1 if is_matmul else 1]
            quant[name] = draw(channels) if value is None else value
    bias = None
    if case.bias_type:
        masked = tuple(size if case.bias_mask >> axis & 1 else 1 for axis, size in enumerate(dst))
        shape = masked if is_matmul else dst[1:2]
        bias = fill.uniform(shape, case.bias_type, BIAS[case.bias_type], tuple(range(len(shape))))
    post_ops = []
    for op in case.post_ops:
        operands = (fill.operand(op.name, each, dst, case.orders[-1]) for each in op.operands)
        post_ops.append(FilledPostOp(op.name, op.parameters, tuple(operands)))
    return FilledEpilogue(quant=quant, bias=bias, post_ops=tuple(post_ops))


def _old_result(case: Case, fill: Filler, epilogue: FilledEpilogue) -> Array:
    """What the result holds before the call."""
    dst_type = case.types[-1]
    if epilogue.reads_result:
        return fill.uniform(case.shapes[-1], dst_type, RESULT[dst_type], case.orders[-1])
    return blank(case.shapes[-1], BY_NAME[dst_type], case.orders[-1])
