"""Runs a case up to a pass, compares it with the graph as written, and says what the pass did."""

from collections import Counter

import numpy as np
from graph.graph_checks import as_placed, assert_close, graph_of
from tolerances import BF16_MODEL, F16_ROUNDING, F32_SUM, F64_SUM

from dnnlpy._graph.evaluate import evaluate
from dnnlpy._graph.graph import FAULT, Graph
from dnnlpy._graph.in_place import overwrite_inputs
from dnnlpy._graph.layout import COPY, lay_out
from dnnlpy._graph.pipeline import optimise, stages
from dnnlpy._graph.settings import Settings
from dnnlpy._graph.text import operators
from dnnlpy._problems import conv
from dnnlpy._problems.tensor import Spec, dense
from dnnlpy._problems.types import BF16, F16, F32, F64, S32
from dnnlpy._runtime.array import geometry
from dnnlpy.codegen import Target
from dnnlpy.codegen._arch import Arch

TARGET = Target(Arch.cpu, vector_bytes=64)
IN_BFLOAT16 = Settings("bfloat16", "fast")
MEMORY_PASSES = ("lay_out", "overwrite_inputs")
# Integers must be equal.
_TOLERANCES = {F64: F64_SUM, F32: F32_SUM, F16: F16_ROUNDING, BF16: BF16_MODEL}


def pass_names():
    """With `precision="bfloat16"`, every pass of the pipeline runs."""
    _written, *names = dict(stages(Graph((), ()), IN_BFLOAT16, TARGET))
    return [*names, *MEMORY_PASSES]


def check(pass_name, case):
    """The kinds of node that the pass changed or made, once its results are known to be right."""
    graph = graph_of(case.build, *case.arrays)
    expected = _evaluated(graph, case.arrays)
    if pass_name in MEMORY_PASSES:
        fired, changed = _placed(pass_name, graph, case.arrays)
    else:
        before, after = _around(pass_name, graph, case.algorithm)
        _compare(_evaluated(after, case.arrays), expected, case.tolerance)
        changed = _missing(before, after) + _missing(after, before)
        fired = bool(changed)
    assert fired == case.fires, "the pass fired" if fired else "the pass did not fire"
    if pass_name != "narrow_to_bfloat16":  # the later passes must cope with what this one left
        _compare(as_placed(graph, case.arrays), expected, case.tolerance or None)
    return {kind for node in changed for kind in _kinds(node)}


def _evaluated(graph, arrays):
    inputs = dict(zip(graph.inputs, arrays, strict=True))
    return evaluate(graph.outputs, inputs | {FAULT: np.zeros(1, S32)})


def _around(pass_name, graph, algorithm):
    settings = IN_BFLOAT16 if pass_name == "narrow_to_bfloat16" else Settings("float32", algorithm)
    for name, after in stages(graph, settings, TARGET):
        if name == pass_name:
            return graph, after
        graph = after
    raise AssertionError(f"the pipeline has no pass {pass_name}")


def _placed(pass_name, graph, arrays):
    """A layout counts as fired when it needs no copy."""
    graph = optimise(graph, Settings(), TARGET)
    outputs = [dense(Spec(value.shape, value.dtype)) for value in graph.outputs]
    placed, _ = lay_out(graph, list(map(geometry, arrays)), outputs)
    if pass_name == "lay_out":
        is_free = all(node.operation is not COPY for node in placed)
        return is_free, graph.nodes() if is_free else []
    changed = [
        node
        for node in overwrite_inputs(placed)
        if any(each.memory is node.results["dst"].memory for each in node.inputs.values())
    ]
    return bool(changed), changed


def _compare(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert_close([a], [b], _TOLERANCES.get(b.dtype, 0) if tolerance is None else tolerance)
        if tolerance == 0 and b.dtype in _TOLERANCES:
            assert np.array_equal(np.signbit(a[b == 0]), np.signbit(b[b == 0]))


def _missing(graph, other):
    """The nodes of `graph` that `other` has no equal of."""
    left = Counter(map(_signature, other.nodes()))
    missing = []
    for node in graph.nodes():
        left[key := _signature(node)] -= 1
        missing += [node] * (left[key] < 0)
    return missing


def _signature(node):
    """It names what computes each input, so a node also differs when it has been moved."""
    inputs = (
        (name, value if value.is_constant or not value.node else type(value.operation), repr(value))
        for name, value in node.inputs.items()
    )
    return repr(node.operation), *inputs


def _kinds(node):
    """Its class, operators and source, and for a convolution its rank and grouping."""
    operation, src = node.operation, node.inputs["src"]
    if producer := getattr(src, "operation", None):
        yield f"after {operators(producer)}"
    src = getattr(src, "tensor", src)  # a placed node reads storages in place of values
    names = operators(operation).split(" + ")
    yield from (type(operation), *names, src.dtype.name)
    if isinstance(operation, conv.Forward):
        grouping = {src.shape[1]: "depthwise", 1: "dense"}.get(operation.groups, "grouped")
        yield f"{names[0]} {len(src.shape) - 2}d {grouping}"
