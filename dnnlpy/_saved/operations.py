"""The operations that a traced graph may hold, by their names in a file.

Names, fields and meanings here are those of the format. If a class changes, its row has to make
the new class from the old fields. `tests/saved/` holds a file with each of them.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .._graph import ops
from .._graph.graph import Value, node_of
from .._graph.match import holds_for
from .._graph.tables import lie_within
from .._graph.views import Expand, Reshape, Slice, Transpose
from .._problems import arguments, conv, gemm, norm, pool, reduce
from .._problems.attention import Attention
from .._problems.concat import Concat
from .._problems.elementwise import Elementwise
from .._problems.filter import MAX_FILTERED_AXES, Filter, FilterAxis
from .._problems.gather import Gather
from .._problems.packing import Packing
from .._problems.quantized import QuantizedMatmul
from .._problems.recurrence import USUAL_ACTIVATIONS, Activation, Cell, Recurrence
from .._problems.resample import Resample
from .._problems.sample import Sample
from .options import (
    OPERAND,
    Check,
    Record,
    axis,
    chain,
    choice,
    factor,
    flag,
    offset,
    result,
    row,
    several,
    shape,
    whole,
    window,
)  # fmt: skip

Named = dict[str, Value]


def _results(operation: Any, inputs: Named) -> Named:
    node = node_of(operation, inputs)
    return {name: node.result(name) for name in node.results}


class Row(NamedTuple):
    options: Record
    inputs: str = ""  # a pattern for their names, besides "src" and the operands of chains
    # It checks whatever the operation's shape rule takes for granted.
    write: Callable[[Any, Named], Named | Value] = _results

    def results(self, fields: Any, inputs: Named) -> Named:
        for name in inputs:
            if not re.fullmatch(f"src|{OPERAND}|{self.inputs or 'src'}", name):
                raise ValueError(f"{self.options.kind.__name__} has no input {name!r}")
        made = self.write(self.options(fields), inputs)
        return {"dst": made} if isinstance(made, Value) else made


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(f"it has invalid {what}")


def _slice(view: Slice, inputs: Named) -> Named:
    axes = zip(inputs["src"].shape, view.shape, view.starts, view.steps, strict=True)
    for length, count, start, step in axes:
        ends = (start, start + (count - 1) * step) if math.prod(view.shape) else ()
        _require(step and all(0 <= end < length for end in ends), "bounds of a slice")
    return _results(view, inputs)


def _layer(operation: Any, inputs: Named) -> Named:
    for name in inputs.keys() & {"src_zero_uint8", "src_zero_int8"}:
        zero = inputs[name]
        _require(zero.size == 1 and name.endswith(f"_{zero.dtype}"), "zero points")
    return _results(operation, inputs)


def _pool(operation: Any, inputs: Named) -> Named:
    has_indices = getattr(operation, "return_indices", False)
    _require(operation.kind == "max" or not has_indices, "options of a pooling")
    return _results(operation, inputs)


def _resample(operation: Resample, inputs: Named) -> Named:
    results = _results(operation, inputs)
    for each in operation.axes:
        low = -1 if "fill" in inputs and f"weights{each}" not in inputs else 0
        length = inputs["src"].shape[each]
        _require(holds_for(inputs[f"indices{each}"], lie_within, low, length), "indices")
    return results


def _filter(operation: Filter, inputs: Named) -> Named:
    axes = operation.axes
    _require(len({each.axis for each in axes}) == len(axes) <= MAX_FILTERED_AXES, "filtered axes")
    for each in axes:
        _require(each.before < each.size and (each.size % 2 or not each.symmetry), "windows")
    return _results(operation, inputs)


def _recurrence(operation: Recurrence, inputs: Named) -> Named:
    cell = operation.cell
    _require(len(cell.activations) == len(USUAL_ACTIVATIONS[cell.kind]), "activations")
    _require(cell.kind == "gru" or not cell.linear_before_reset, "options of a cell")
    _require(inputs["src"].shape[2] in (1, 2), "directions")
    return _results(operation, inputs)


def _packing(bits: int, block: int) -> Packing:
    _require(bits in (4, 8), "widths of weights")
    return Packing(bits, block)


def _kernel(given: Any) -> Any:
    return arguments.integers("kernel", given, 1)


_ZERO_POINTS = "(?:src|weight|dst)_zero_point|src_zero_u?int8"
_WEIGHTED = f"weights|bias|scale|dst_scale|{_ZERO_POINTS}"
_ALGORITHM = choice("auto", "direct", "winograd", "fast")
_OF_PRODUCTS = choice("auto", "direct", "fast")
_NAME = choice("x", "src")  # what errors call the source
_AXES = several(axis)
_FUSED: dict[str, Check] = {"result": result, "post_ops": chain}
_CONV: dict[str, Check] = {
    "window": window,
    "groups": whole(1, 2**31),
    "transposed": flag,
    "algorithm": _ALGORITHM,
}
_POOL: dict[str, Check] = {
    "kind": choice("max", "avg"),
    "kernel": _kernel,
    "window": window,
    "count_padding": flag,
}
_FILTER_AXIS = Record(
    FilterAxis, axis=axis, size=whole(1, arguments.MAX_TAPS), before=whole(),
    mode=choice("constant", "nearest", "wrap", "reflect", "mirror"), symmetry=whole(-1, 1),
)  # fmt: skip
_CELL = Record(
    Cell, kind=choice("rnn", "gru", "lstm"), linear_before_reset=flag,
    activations=several(Record(Activation, name=choice("sigmoid", "tanh", "relu"))),
)  # fmt: skip

OPERATIONS: dict[str, Row] = {
    "reshape": Row(
        Record(Reshape, shape=shape), write=lambda view, x: ops.reshape(x["src"], view.shape)
    ),
    "expand": Row(
        Record(Expand, shape=shape), write=lambda view, x: ops.expand(x["src"], view.shape)
    ),
    "transpose": Row(
        Record(Transpose, shape=shape, order=_AXES),
        write=lambda view, x: ops.transpose(x["src"], view.order),
    ),
    "slice": Row(Record(Slice, shape=shape, starts=shape, steps=several(offset)), write=_slice),
    "elementwise": Row(Record(Elementwise, **_FUSED, wraps=flag)),
    "concat": Row(Record(Concat, **_FUSED, axis=whole(-64, 63)), "src[0-9]{1,6}"),
    "conv": Row(Record(conv.Forward, **_CONV, **_FUSED, src_name=_NAME), _WEIGHTED, _layer),
    "conv_backward_data": Row(
        Record(conv.BackwardData, **_CONV, **_FUSED, src_shape=shape), "weights"
    ),
    "conv_backward_weights": Row(
        Record(conv.BackwardWeights, **_CONV, result=result, weight_shape=shape, with_bias=flag),
        "grad",
    ),
    "pool": Row(
        Record(
            pool.Forward, **_POOL, **_FUSED, return_indices=flag, last_nan_wins=flag, src_name=_NAME
        ),
        write=_pool,
    ),
    "pool_backward": Row(Record(pool.Backward, **_POOL, **_FUSED, src_shape=shape), "indices"),
    "matmul": Row(
        Record(gemm.Matmul, **_FUSED, algorithm=_OF_PRODUCTS, keeps_precision=flag),
        _WEIGHTED, _layer,
    ),
    "quantized_matmul": Row(
        Record(
            QuantizedMatmul, **_FUSED, shape=row(whole(), whole()),
            packing=Record(Packing, _packing, bits=whole(), block=whole(1)),
            algorithm=_OF_PRODUCTS,
        ),
        "weights|weight_scales|weight_zeros|bias",
    ),
    "attention": Row(
        Record(
            Attention, **_FUSED, scale=factor, is_causal=flag,
            undefined_rows=choice("masked_zero", "zero", "nan"),
        ),
        "keys|values|mask",
    ),
    "reduce": Row(
        Record(
            reduce.Reduce, **_FUSED, axes=_AXES, keepdims=flag, pre_ops=chain,
            kind=choice("sum", "mean", "max", "min", "prod", "argmax", "argmin", "deviation"),
        )
    ),
    "moments": Row(Record(reduce.Moments, axes=_AXES)),
    "scan": Row(Record(reduce.Scan, axis=axis, kind=choice("sum", "prod", "logsumexp"))),
    "softmax": Row(Record(norm.Softmax, **_FUSED, axis=axis, log=flag)),
    "layer_norm": Row(
        Record(norm.LayerNorm, **_FUSED, axes=_AXES, eps=factor, centred=flag), "scale|bias"
    ),
    "group_norm": Row(Record(norm.GroupNorm, **_FUSED, groups=whole(1), eps=factor), "scale|bias"),
    "gather": Row(
        Record(Gather, axis=axis, elements=flag, negative=flag), "indices",
        lambda op, x: ops.gather(x["src"], x["indices"], op.axis, op.elements, op.negative),
    ),
    "resample": Row(
        Record(Resample, **_FUSED, axes=_AXES), "(?:indices|weights)[0-9]{1,2}|fill", _resample
    ),
    "sample": Row(
        Record(
            Sample, mode=choice("nearest", "linear", "cubic"),
            padding=choice("zeros", "border", "reflection"),
            units=choice("pixels", "centres", "edges"),
        ),
        "coordinates[0-9]|scales",
    ),
    "filter": Row(
        Record(
            Filter, kind=choice("separable", "dense", "mean", "max", "min"), result=result,
            axes=several(_FILTER_AXIS), fill=factor, flipped=flag, is_average=flag,
        ),
        "weights", _filter,
    ),
    "recurrence": Row(
        Record(Recurrence, result=result, cell=_CELL, reverse=flag),
        "weights|first_hidden|first_cell|reset_bias", _recurrence,
    ),
}  # fmt: skip
