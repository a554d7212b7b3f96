"""Settles the algorithm of each convolution that left it open."""

from dataclasses import replace

from ..._primitives.counting import only_counts
from ..._problems import conv
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..rewrite import IsPrivate, rewrite


def choose_algorithms(graph: Graph, algorithm: str) -> Graph:
    """Weights that only count get the direct sum, which is exact for them."""

    def rule(value: Value, _: IsPrivate) -> Value | None:
        layer = value.operation
        if not isinstance(layer, conv.Forward) or layer.algorithm != "auto":
            return None
        assert value.node is not None
        weights = value["weights"]
        counts = weights.is_constant and only_counts(data_of(weights))
        chosen = "direct" if counts else algorithm
        if chosen == "auto":
            return None
        return apply(replace(layer, algorithm=chosen), **value.node.inputs)

    return rewrite(graph, rule)
