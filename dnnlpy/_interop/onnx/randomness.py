"""A random node is a function of a key, which a host step draws for each run."""

from typing import Any

import numpy as np

from ..._problems.types import S64
from .nodes import OnnxNode, Symbol
from .table import Array, Operator


def _draw(*, generator: np.random.Generator) -> Array:
    return generator.bit_generator.random_raw(2).view(S64)


_DRAW = Operator(_draw, is_host_step=True, fixed_axes=(0,))


def with_key(node: OnnxNode) -> list[OnnxNode]:
    """The node, and before it the step that draws its key, if it needs one."""
    draws = node.operator.draws
    if not (draws(node) if callable(draws) else draws):
        return [node]
    seed: Any = node.attributes.get("seed")
    bits = None if seed is None else int(np.float64(seed).view(np.uint64))
    key = Symbol(S64)
    attributes = {"generator": np.random.default_rng(bits)}
    draw = node._replace(operator=_DRAW, inputs=(), attributes=attributes, outputs=(key,))
    return [draw, node._replace(attributes=node.attributes | {"key": key})]
