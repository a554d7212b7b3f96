"""Finds the layers in an ATen graph, each with the neighbouring operators that it absorbs."""

import math
import operator
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from ... import post
from ..._functional import layers as functions
from ..._problems.arguments import MAX_POST_OPS
from . import layers
from .layers import Layer, Settings
from .nodes import (
    arguments_of,
    aten,
    first_result,
    is_literal,
    is_static,
    is_usable,
    layout_of,
    only_user,
    same_shape,
    traced,
)
from .weights import PackedWeights


def _clip(low: float | None, high: float | None) -> post.PostOp | None:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return post.clip(low, high) if low <= high else None


# Each takes the operator's arguments after the tensor, and gives None if it does not apply.
_ACTIVATIONS: dict[Any, Callable[..., post.PostOp | None]] = {
    aten.abs.default: post.abs,
    aten.clamp.default: _clip,
    aten.elu.default: lambda alpha, *scales: post.elu(alpha) if scales == (1, 1) else None,
    aten.gelu.default: lambda form: post.gelu_tanh() if form == "tanh" else post.gelu_erf(),
    aten.hardsigmoid.default: post.hardsigmoid,
    aten.hardswish.default: post.hardswish,
    aten.hardtanh.default: _clip,
    aten.leaky_relu.default: post.relu,
    aten.mish.default: post.mish,
    aten.relu.default: post.relu,
    aten.sigmoid.default: post.logistic,
    aten.silu.default: post.swish,
    aten.tanh.default: post.tanh,
}
_BINARY = {
    aten.add.Tensor: post.add,
    aten.mul.Tensor: post.mul,
    aten.sub.Tensor: post.sub,
    aten.div.Tensor: post.div,
    aten._prelu_kernel.default: post.prelu,
}
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)  # as eval's dropout is
_PRODUCTS = (aten.addmm.default, aten.mm.default)
MAX_POOLS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}
_POOLS = MAX_POOLS | {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}
_ADAPTIVE_POOLS: dict[Any, Callable[..., Any]] = {
    aten.adaptive_max_pool2d.default: functions.max_pool,
    aten.adaptive_max_pool3d.default: functions.max_pool,
    aten._adaptive_avg_pool2d.default: functions.avg_pool,
    aten._adaptive_avg_pool3d.default: functions.avg_pool,
}


@dataclass(eq=False)
class Match:
    """A layer, the nodes that it stands for, and those that it reads."""

    layer: Layer
    nodes: list[Node]
    src: Node
    parameters: dict[str, Node] = field(default_factory=dict)
    operands: list[Node] = field(default_factory=list)

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def inputs(self) -> list[Node]:
        return [self.src, *self.parameters.values(), *self.operands]


def find_layers(graph: Graph, lasting: Set[Node], settings: Settings) -> dict[Node, Match]:
    """The matches, by their results. Weights among the `lasting` inputs are packed once."""
    _activate_before_views(graph)
    matches: dict[Node, Match] = {}
    for node in graph.nodes:
        match = _start(node, lasting, settings)
        if not (match and is_usable(match.result) and layout_of(traced(match.result))):
            continue
        _fold_batch_norm(match)
        # The other branch of a residual may have taken the addition already.
        taken = {node for other in matches.values() for node in other.nodes}
        while (user := only_user(match.result)) and user not in taken and _fuse(match, user):
            match.nodes.append(user)
        if isinstance(match.layer, layers.Weighted):
            match.layer.roles = list(match.parameters)
            if all(p in lasting and is_static(traced(p).shape) for p in match.parameters.values()):
                match.layer.packed = PackedWeights()
        matches[match.result] = match
    return matches


def pool_keywords(given: dict[str, Any]) -> dict[str, Any] | None:
    """Ours for the arguments of an ATen pooling or of its gradient, if we have that pooling."""
    names = ("padding", "dilation", "ceil_mode", "count_include_pad")
    keywords = {name: given[name] for name in names if name in given}
    keywords |= {"kernel": given["kernel_size"], "stride": given["stride"] or given["kernel_size"]}
    known = is_literal(list(keywords.values())) and given.get("divisor_override") is None
    return keywords if known else None


def conv_keywords(given: dict[str, Any]) -> dict[str, Any] | None:
    names = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * given["transposed"]
    keywords = {name: given[name] for name in names}
    return keywords if is_literal(list(keywords.values())) else None


def _start(node: Node, lasting: Set[Node], settings: Settings) -> Match | None:
    if node.target is aten.convolution.default:
        return _convolution(node, lasting, settings)
    if node.target in _PRODUCTS:
        return _linear(node, lasting, settings)
    if node.target in _POOLS:
        return _pooling(node, settings)
    if node.target in _ADAPTIVE_POOLS or node.target is aten.mean.dim:
        return _adaptive_pooling(node, settings)
    return None


def _convolution(node: Node, lasting: Set[Node], settings: Settings) -> Match | None:
    given = arguments_of(node)
    src, keywords = given["input"], conv_keywords(given)
    if keywords is None or not is_usable(src) or not is_usable(given["weight"]):
        return None
    parameters = _parameters(given["weight"], given["bias"], lasting)
    if given["transposed"]:
        layer = layers.ConvolutionTranspose(**keywords, device=settings.device)
        return Match(layer, [node], src, parameters)
    nodes, rank = [node], traced(src).ndim - 2
    if src.target is aten.constant_pad_nd.default:
        unpadded, amounts, value = arguments_of(src).values()
        zeros = is_literal(amounts) and value == 0 and min(amounts, default=0) >= 0
        if zeros and len(amounts) <= 2 * rank and is_usable(unpadded):
            amounts = [*amounts, *[0] * 2 * rank]  # pairs, from the last axis on
            own = (list(given["padding"]) * rank)[:rank]
            pairs = [amounts[2 * i : 2 * i + 2] for i in reversed(range(rank))]
            keywords["padding"] = [(a + p, b + p) for (a, b), p in zip(pairs, own, strict=True)]
            nodes, src = [src, node], unpadded
    return Match(layers.Convolution(**keywords, **settings._asdict()), nodes, src, parameters)


def _linear(node: Node, lasting: Set[Node], settings: Settings) -> Match | None:
    given = arguments_of(node)
    bias, src = (given["self"], given["mat1"]) if "mat1" in given else (None, given["self"])
    weights = given["mat2"]
    if not (is_usable(src) and is_usable(weights)):
        return None
    if bias and (given["alpha"], given["beta"], traced(bias).ndim) != (1, 1, 1):
        return None
    layer = layers.Linear(device=settings.device)
    if weights.target is aten.t.default:
        layer.transposed, weights = True, weights.args[0]
    return Match(layer, [node], src, _parameters(weights, bias, lasting))


def _parameters(weight: Node, bias: Node | None, lasting: Set[Node]) -> dict[str, Node]:
    def stored(node: Any) -> Any:
        """Autocast narrows a float32 parameter in every call. Our kernels take it as it is."""
        cast = node.target is aten._to_copy.default and set(node.kwargs) == {"dtype"}
        source = node.args[0] if cast else None
        narrowed = source in lasting and is_usable(source) and traced(source).itemsize == 4
        return source if narrowed and traced(node).itemsize == 2 else node

    return {"weight": stored(weight)} | ({"bias": stored(bias)} if bias else {})


def _pooling(node: Node, settings: Settings) -> Match | None:
    given, is_max = arguments_of(node), node.target in MAX_POOLS
    src, keywords = given["self"], pool_keywords(given)
    result = first_result(node) if is_max else node
    if not (keywords and result and is_usable(src) and traced(src).ndim == _POOLS[node.target] + 2):
        return None
    pool = functions.max_pool if is_max else functions.avg_pool
    return Match(layers.Pooling(pool, **keywords, device=settings.device), [node, result], src)


def _adaptive_pooling(node: Node, settings: Settings) -> Match | None:
    given = arguments_of(node)
    src, pool = given["self"], _ADAPTIVE_POOLS.get(node.target, functions.avg_pool)
    result = first_result(node) if pool is functions.max_pool else node
    if not (result and is_usable(src) and is_usable(result) and traced(src).ndim in (4, 5)):
        return None
    spatial = traced(src).shape[2:]
    if node.target is aten.mean.dim:  # what an adaptive average to one element becomes
        axes = sorted(axis % traced(src).ndim for axis in given["dim"] or ())
        if axes != list(range(2, traced(src).ndim)) or given["dtype"]:
            return None
        extents = [1] * len(spatial) * given["keepdim"]
    elif not is_literal(extents := given["output_size"]) or len(extents) != len(spatial):
        return None
    layer = layers.AdaptivePooling(pool, extents, device=settings.device)
    layer.writes_tensor = not extents or not all(
        m == 1 or (isinstance(n, int) and n % m == 0) for n, m in zip(spatial, extents, strict=True)
    )
    return Match(layer, [node, result], src)


def _fold_batch_norm(match: Match) -> None:
    norm = only_user(match.result)
    if not norm or norm.target is not aten._native_batch_norm_legit_no_training.default:
        return
    given, result = arguments_of(norm), first_result(norm)
    if not (result and isinstance(match.layer, layers.Weighted) and is_literal(given["eps"])):
        return
    if given["input"] is match.result and layout_of(traced(result)):
        roles = {
            "gain": "weight",
            "shift": "bias",
            "mean": "running_mean",
            "variance": "running_var",
        }
        match.parameters |= {role: given[name] for role, name in roles.items() if given[name]}
        match.layer.epsilon = given["eps"]
        match.nodes += [norm, result]


def _fuse(match: Match, user: Node) -> bool:
    """Makes `user` a post-op of the layer, if it can be one."""
    layer, value = match.layer, traced(match.result)
    if layer.writes_tensor or len(layer.post_ops) == MAX_POST_OPS or not is_usable(user):
        return False
    result = traced(user)
    if result.dtype != value.dtype or not same_shape(result, value) or not layout_of(result):
        return False
    if activation := _activation(user):
        layer.post_ops.append(activation)
        return True
    if user.target not in _BINARY or user.kwargs.get("alpha", 1) != 1:
        return user.target in _COPIES
    binary, first = _BINARY[user.target], user.args[0] is match.result
    other: Any = user.args[1 if first else 0]
    if other is match.result or not (first or binary in (post.add, post.mul)):
        return False
    if is_usable(other) and traced(other).dtype == value.dtype:
        layer.post_ops.append(binary)
        match.operands.append(other)
    elif isinstance(other, int | float) and math.isfinite(other) and binary is not post.div:
        factors = {post.add: (1, other), post.sub: (1, -other), post.mul: (other, -0.0)}
        layer.post_ops.append(post.linear(*factors[binary]))
    else:
        return False
    return True


def _activation(node: Node) -> post.PostOp | None:
    if node.target not in _ACTIVATIONS:
        return None
    _, *rest = arguments_of(node).values()
    known = is_literal(rest) and all(map(operator.eq, rest, rest))  # and not NaN
    return _ACTIVATIONS[node.target](*rest) if known else None


def _activate_before_views(graph: Graph) -> None:
    """A linear layer with several batch axes ends in a view, which parts it from what follows."""
    for view in graph.nodes:
        if view.target not in (aten.view.default, aten._unsafe_view.default):
            continue
        product, user = view.args[0], only_user(view)
        if not (product.target in _PRODUCTS and is_usable(product) and user and _activation(user)):
            continue
        with graph.inserting_before(view):
            moved = graph.node_copy(user)
        moved.replace_input_with(view, product)
        moved.meta = dict(product.meta)
        view.replace_input_with(product, moved)
        user.replace_all_uses_with(view)
        graph.erase_node(user)
