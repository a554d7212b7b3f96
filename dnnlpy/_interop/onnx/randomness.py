"""A random node is a function of a key, which a host step draws for each run."""

from typing import Any

import numpy as np

from ..._problems.types import F32, S64
from .nodes import OnnxNode, Symbol
from .table import Array, Operator


def _draw(*, generator: np.random.Generator) -> Array:
    return generator.bit_generator.random_raw(2).view(S64)


def _draw_chances(x: Array, *, stream: np.random.RandomState) -> Array:
    return np.asarray(stream.random_sample(x.shape), F32)


_DRAW = Operator(_draw, is_host_step=True, fixed_axes=(0,))
_DRAW_CHANCES = Operator(_draw_chances, is_host_step=True)


def with_key(node: OnnxNode) -> list[OnnxNode]:
    """The node, and before it the step that draws its key, if it needs one."""
    draws = node.operator.draws
    if not (draws(node) if callable(draws) else draws):
        return [node]
    seed: Any = node.attributes.get("seed")
    if seed is not None and "chances" in node.operator.formals:
        return _with_chances(node, seed)
    bits = None if seed is None else int(np.float64(seed).view(np.uint64))
    key = Symbol(S64)
    attributes = {"generator": np.random.default_rng(bits)}
    draw = node._replace(operator=_DRAW, inputs=(), attributes=attributes, outputs=(key,))
    return [draw, node._replace(attributes=node.attributes | {"key": key})]


def is_draw(node: OnnxNode) -> bool:
    """Whether it is a step that `with_key` has added."""
    return node.operator is _DRAW or node.operator is _DRAW_CHANCES


def _with_chances(node: OnnxNode, seed: int) -> list[OnnxNode]:
    """As in ONNX's reference, the seed is that of NumPy's legacy generator, which never changes."""
    chances = Symbol(F32)
    attributes = {"stream": np.random.RandomState(seed % 2**32)}
    draw = node._replace(
        operator=_DRAW_CHANCES, inputs=node.inputs[:1], attributes=attributes, outputs=(chances,)
    )
    return [draw, node._replace(attributes=node.attributes | {"chances": chances})]
