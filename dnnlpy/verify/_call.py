"""A problem as a call of a public function, with its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn

from .._benchdnn.case import Case
from .._problems.descriptor import Descriptor
from .._problems.types import BY_NAME
from ._data import BIAS, RESULT, PoolConfig
from ._fill import Array, Filler, blank, with_row_pitch

_CONVOLUTIONS = {"conv": "conv", "deconv": "conv_transpose"}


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
    """`results` have the type and layout of the results, and what a sum or beta reads."""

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
        return _brgemm(case, fill)
    # For "any", a tensor follows the other one; channels-last is the fastest.
    src_layout = case.src_layout or case.dst_layout or "channels_last"
    layouts = src_layout, case.dst_layout or src_layout
    window: dict[str, Any] = {
        "stride": tuple(axis.stride for axis in case.shape.axes),
        "padding": case.shape.padding,
        "dilation": tuple(axis.dilation for axis in case.shape.axes),
    }
    if case.driver == "pool":
        kernel = tuple(axis.kernel for axis in case.shape.axes)
        return _pool(case, fill, src_layout, kernel, window)
    options = window | {"groups": case.shape.groups}
    return (_conv if case.is_forward else _conv_backward)(case, fill, layouts, options)


def _conv(
    case: Case, fill: Filler, layouts: tuple[str, str], options: dict[str, Any]
) -> FilledCall:
    src, weights, dst = case.shapes
    epilogue = _epilogue(case, fill, src[1], layouts[1])
    zero_point = np.reshape(epilogue.quant.get("src_zero_point", 0), (-1, *[1] * len(src[2:])))
    n_acc = math.prod(weights) // dst[1]
    src_type, weight_type, dst_type = case.types
    arguments = fill.factors(
        (src, weights),
        (src_type, weight_type, dst_type),
        (layouts[0], case.weight_layout),
        n_acc,
        zero_point,
    )
    options = options | {"layout": layouts[1]}
    if case.driver == "conv":
        options["algorithm"] = case.algorithm
    result = _old_result(case, fill, epilogue, layouts[1])
    return FilledCall(_CONVOLUTIONS[case.driver], arguments, options, (result,), epilogue)


def _conv_backward(
    case: Case, fill: Filler, layouts: tuple[str, str], options: dict[str, Any]
) -> FilledCall:
    (src, weights, dst), (src_type, weight_type, dst_type) = case.shapes, case.types
    name = _CONVOLUTIONS[case.driver]
    if case.direction == "BWD_D":
        types, n_acc = (dst_type, weight_type, src_type), math.prod(weights) // src[1]
        arrays = fill.factors((dst, weights), types, (layouts[1], case.weight_layout), n_acc)
        grad_x = blank(src, BY_NAME[src_type], layouts[0])
        options = options | {"layout": layouts[0]}
        return FilledCall(f"{name}_backward_data", (*arrays, src), options, (grad_x,))
    n_acc = case.flops // (2 * math.prod(weights))
    arrays = fill.factors((src, dst), (src_type, dst_type, weight_type), layouts, n_acc)
    dtype = BY_NAME[weight_type]
    results = blank(weights, dtype, case.weight_layout), blank(dst[1:2], dtype, None)
    options = options | {"layout": case.weight_layout}
    return FilledCall(f"{name}_backward_weights", (*arrays, weights), options, results)


def _pool(
    case: Case, fill: Filler, layout: str, kernel: tuple[int, ...], window: dict[str, Any]
) -> FilledCall:
    (src, dst), (src_type, dst_type) = case.shapes, case.types
    kind = case.algorithm[:3]
    options = window | {"layout": layout}
    if kind == "avg":
        options["count_include_pad"] = case.algorithm == "avg_p"
    x = fill.narrowable(src, src_type, PoolConfig(src_type, dst_type).fill, layout)
    if case.is_forward:
        epilogue = _epilogue(case, fill, src[1], layout)
        results = [_old_result(case, fill, epilogue, layout)]
        if kind == "max" and case.direction != "FWD_I":  # training keeps the indices
            options["return_indices"] = True
            results.append(blank(dst, np.int64, layout))
        return FilledCall(f"{kind}_pool", (x, kernel), options, tuple(results), epilogue)
    arrays = [fill.narrowable(dst, dst_type, PoolConfig(dst_type, src_type).fill, layout)]
    if kind == "max":
        arrays.append(fill.winners(x, dst, kernel, options))
    grad_x = blank(src, x.dtype, layout)
    return FilledCall(f"{kind}_pool_backward", (*arrays, src, kernel), options, (grad_x,))


def _brgemm(case: Case, fill: Filler) -> FilledCall:
    (src, weights, _), (src_type, weight_type, dst_type) = case.shapes, case.types
    terms, _, k = src
    epilogue = replace(
        _epilogue(case, fill, k, None), blend={"alpha": case.alpha, "beta": case.beta}
    )
    zero_point = epilogue.quant.get("src_zero_point", 0)
    types = src_type, weight_type, dst_type
    arrays = (
        *fill.factors((src, weights), types, (None, None), terms * k, zero_point),
        _old_result(case, fill, epilogue, None),
    )
    a, b, result = map(with_row_pitch, arrays, case.leading_dimensions)
    if case.batch_kind == "addr" and terms:
        return FilledCall("brgemm", (list(a), list(b)), {}, (result,), epilogue)
    order = list(range(terms))
    offsets = {"a_offsets": order[::-1], "b_offsets": order[1:] + order[:1]}
    return FilledCall(
        "brgemm", (a, b), offsets if case.batch_kind == "offs" else {}, (result,), epilogue
    )


def _epilogue(case: Case, fill: Filler, src_channels: int, layout: str | None) -> FilledEpilogue:
    dst = case.shapes[-1]
    quant: dict[str, Any] = {}
    for given, draw in ((case.scales, fill.scales), (case.zero_points, fill.zero_points)):
        for name, value in given.items():
            channels = src_channels if name.startswith("src") else dst[1]
            quant[name] = draw(channels) if value is None else value
    bias = None
    if case.bias_type:
        bias = fill.uniform(dst[1:2], case.bias_type, BIAS[case.bias_type], None)
    post_ops = tuple(
        FilledPostOp(
            name, parameters, tuple(fill.operand(name, each, dst, layout) for each in operands)
        )
        for name, parameters, operands, _ in case.post_ops
    )
    return FilledEpilogue(quant=quant, bias=bias, post_ops=post_ops)


def _old_result(case: Case, fill: Filler, epilogue: FilledEpilogue, layout: str | None) -> Array:
    shape, type_name = case.shapes[-1], case.types[-1]
    if epilogue.reads_result:
        return fill.uniform(shape, type_name, RESULT[type_name], layout)
    return blank(shape, BY_NAME[type_name], layout)
