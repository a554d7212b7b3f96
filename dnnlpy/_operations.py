"""The table of operations: for each kind of problem, its options, reference and generators.

References and generators are named as text, so that each is imported only when it is first used.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._problems import conv, gemm, norm, pool, reduce
from ._problems.append import Append
from ._problems.attention import Attention, AttentionProblem
from ._problems.chain import ConvChain, ConvChainProblem
from ._problems.concat import Concat, ConcatProblem
from ._problems.determinant import Determinant
from ._problems.elementwise import Bitcast, Elementwise, MapProblem
from ._problems.filter import Filter, FilterProblem
from ._problems.gather import Gather, GatherProblem
from ._problems.linear_attention import LinearAttention, LinearAttentionProblem
from ._problems.problem import Conv, Gemm, Operation, Pool, Problem, WeightGradient
from ._problems.quantize import DynamicQuantize, QuantizeProblem
from ._problems.quantized import QuantizedGemm, QuantizedMatmul, TakeColumns
from ._problems.random import Random, RandomProblem
from ._problems.recurrence import Recurrence, RecurrenceProblem
from ._problems.resample import Resample, ResampleProblem
from ._problems.sample import Sample
from ._problems.scatter import Scatter, ScatterProblem
from ._problems.top_k import TopK, TopKProblem
from .codegen._arch import Arch
from .codegen._plan import Plan, Tensors
from .codegen._schedule import ONCE, REUSED, Schedule
from .codegen._target import Target
from .tuning._choose import choose


class Definition(NamedTuple):
    """Functions are "module:name", in `_reference`, `codegen._cpu` and `codegen._gpu`.

    A reference takes the problem and its arrays. A generator takes the problem, its tensors, the
    target and a schedule, and gives a `Plan`.
    """

    options: tuple[type[Operation], ...]  # the `describe` of each is its shape rule
    reference: str
    cpu: str
    gpu: str | None
    tuned: bool = False  # its schedule comes from the tuning tables or the cost model


DEFINITIONS: dict[type[Problem], Definition] = {
    Conv: Definition(
        (conv.Forward, conv.BackwardData),
        "conv:convolve",
        "convolution.planning:plan",
        "conv:plan_convolution",
        tuned=True,
    ),
    ConvChainProblem: Definition(
        (ConvChain,), "chain:convolve_in_turn", "convolution.chain:plan", None
    ),
    WeightGradient: Definition(
        (conv.BackwardWeights,), "conv:weight_gradient", "gradients.planning:plan", "gradient:plan"
    ),
    Gemm: Definition(
        (gemm.Matmul, gemm.Brgemm), "gemm:multiply", "products.thin:plan", "gemm:plan"
    ),
    QuantizedGemm: Definition(
        (QuantizedMatmul,), "quantized:multiply", "quantized.planning:plan", "quantized:plan"
    ),
    TakeColumns: Definition(
        (TakeColumns,),
        "quantized:take_columns",
        "quantized.planning:plan_columns",
        "quantized:plan_columns",
    ),
    Pool: Definition(
        (pool.Forward, pool.Backward), "pool:pool", "pooling.planning:plan", "window:pool"
    ),
    reduce.Reduction: Definition(
        (reduce.Reduce, reduce.Moments, reduce.Scan, norm.Softmax, norm.LayerNorm, norm.GroupNorm),
        "reduce:reduce",
        "maps.reduction:plan",
        "reduction:plan",
    ),
    MapProblem: Definition(
        (Elementwise, Bitcast), "maps:elementwise", "maps.elementwise:plan", "elements:plan_map"
    ),
    ConcatProblem: Definition(
        (Concat,), "maps:concat", "maps.elementwise:plan", "elements:plan_map"
    ),
    GatherProblem: Definition(
        (Gather,), "gather:gather", "maps.gather:plan", "elements:plan_gather"
    ),
    ScatterProblem: Definition(
        (Scatter,), "scatter:scatter", "maps.scatter:plan", "serial:plan_scatter"
    ),
    Append: Definition((Append,), "append:append", "maps.append:plan", "serial:plan_append"),
    TopKProblem: Definition((TopK,), "top_k:top_k", "maps.top_k:plan", "serial:plan_top_k"),
    RandomProblem: Definition((Random,), "random:draw", "maps.random:plan", "serial:plan_random"),
    ResampleProblem: Definition(
        (Resample,), "resample:resample", "maps.resample:plan", "elements:plan_resample"
    ),
    Sample: Definition((Sample,), "sample:sample", "maps.sample:plan", "sample:plan"),
    Determinant: Definition(
        (Determinant,), "determinant:determinant", "maps.determinant:plan", "determinant:plan"
    ),
    QuantizeProblem: Definition(
        (DynamicQuantize,), "quantize:quantize", "maps.quantize:plan", "quantize:plan"
    ),
    FilterProblem: Definition(
        (Filter,), "filter:filter_array", "filters.planning:plan", "filter:plan"
    ),
    LinearAttentionProblem: Definition(
        (LinearAttention,),
        "linear_attention:attend",
        "products.linear_attention:plan",
        "serial:plan_linear_attention",
    ),
    AttentionProblem: Definition(
        (Attention,), "attention:attention", "products.attention:plan", "attention:plan"
    ),
    RecurrenceProblem: Definition(
        (Recurrence,), "recurrence:recur", "recurrent.planning:plan", "recurrence:plan"
    ),
}
TUNED = tuple(kind for each in DEFINITIONS.values() if each.tuned for kind in each.options)


def schedule(problem: Any, tensors: Tensors, target: Target, reused: bool) -> Schedule:
    """`reused` says that the weights are packed once for many calls."""
    if DEFINITIONS[type(problem)].tuned:
        return choose(problem, tensors, target, reused)
    return REUSED if reused else ONCE


def plan(problem: Problem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    definition = DEFINITIONS[type(problem)]
    if target.arch is Arch.cpu:
        made: Plan = _find("codegen._cpu", definition.cpu)(problem, tensors, target, schedule)
    elif definition.gpu is None:
        raise ValueError(f"{type(problem).__name__} has no generator for a GPU")
    else:
        generator = _find("codegen._gpu", definition.gpu)
        made = _find("codegen._gpu", "limits:plan")(generator, problem, tensors, target, schedule)
    return made


def run_reference(problem: Problem, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Solves a problem in NumPy, writing its results into the arrays that its docstring names."""
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        _find("_reference", DEFINITIONS[type(problem)].reference)(problem, arrays)


def _find(package: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{package}.{name}")
