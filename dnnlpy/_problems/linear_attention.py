"""Attention that keeps a matrix of state for each head, and updates it at each token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from . import types
from .problem import Description, Problem
from .result import require_shape
from .tensor import Spec, Tensor
from .types import F32, FLOATS


@dataclass(frozen=True)
class LinearAttentionProblem(Problem):
    """A head's state S, of (depth, width), starts as "past". Each token then does this, in float32:

        S = gate * S                       "gates" is optional, and has a factor for each row
        u = rate * (value - key @ S)       without "rates", u is the value
        S = S + outer(key, u)
        dst = scale * (query @ S)          for each of the head's queries

    The queries "src" are (batch, heads, tokens, queries, depth), "keys" and "gates" are (batch,
    heads, tokens, depth), "values" is (batch, heads, tokens, width), and "rates" is (batch, heads,
    tokens). "state" receives the last S, and the optional "states" each token's.
    """

    scale: float


@dataclass(frozen=True)
class LinearAttention:
    scale: float
    keeps_states: bool
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "queries"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        batch, heads, tokens, queries, depth = inputs["src"].shape
        steps, width = (batch, heads, tokens), inputs["values"].shape[-1]
        shapes = {
            "src": (*steps, queries, depth),
            "keys": (*steps, depth),
            "gates": (*steps, depth),
            "values": (*steps, width),
            "rates": steps,
            "past": (batch, heads, depth, width),
        }
        views = {name: inputs[name] for name in shapes if name in inputs}
        for name, view in views.items():
            require_shape(name, view.shape, shapes[name])
            types.require(name, view.dtype, FLOATS)
        results = {"dst": Spec((*steps, queries, width), F32), "state": Spec(shapes["past"], F32)}
        if self.keeps_states:
            results["states"] = Spec((*steps, depth, width), F32)
        return Description(LinearAttentionProblem(self.scale), views, results)
