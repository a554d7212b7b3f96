"""oneDNN through PyTorch's operators, with packed weights and fused post-ops."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contestants import Runner
from benchmarks.contestants.pytorch import EagerLayer, as_channels_last, as_plain, network_runner
from benchmarks.workloads import (
    DST_SCALE,
    SRC_SCALE,
    Layer,
    Network,
    Product,
    random_bytes,
    random_floats,
)


def _geometry(layer: Layer) -> tuple[Any, ...]:
    return layer.padding, layer.stride, (1,) * len(layer.kernel), layer.groups


def _activation(relu: bool) -> tuple[Any, ...]:
    return "relu" if relu else "none", [], ""


class _PackedConv(nn.Module):
    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        super().__init__()
        weights = torch.ops.mkldnn._reorder_convolution_weight(
            as_channels_last(layer.weights()).to(dtype), *_geometry(layer), layer.src_shape
        )
        self.operands = weights, as_plain(layer.bias()).to(dtype), *_geometry(layer)
        self.activation = _activation(layer.relu)
        self.conv = torch.ops.mkldnn._convolution_pointwise.default
        self.conv_into = torch.ops.mkldnn._convolution_pointwise_.binary

    def forward(self, x: Tensor, residual: Tensor | None) -> Any:
        if residual is None:
            return self.conv(x, *self.operands, *self.activation)
        return self.conv_into(residual, x, *self.operands, "add", 1.0, *self.activation)


def _network(net: Network, dtype: torch.dtype) -> Runner:
    net = net.at_least_2d()
    modules = [
        _PackedConv(layer, dtype) if layer.op == "conv" else EagerLayer(layer, as_channels_last)
        for layer in net.layers
    ]
    return network_runner(net, modules, as_channels_last(random_floats(net.src_shape)).to(dtype))


def float32(work: Network | Product) -> Runner:
    if isinstance(work, Network):
        return _network(work, torch.float32)
    a, b = _as_linear(work)
    return _linear(a, torch.ops.mkldnn._reorder_linear_weight(b, len(a)))


def float16(net: Network) -> Runner | None:
    return _network(net, torch.float16) if torch.ops.mkldnn._is_mkldnn_fp16_supported() else None


def bfloat16(net: Network) -> Runner | None:
    return _network(net, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else None


def int8(net: Network) -> Runner:
    (layer,) = net.layers
    padding, stride, dilation, groups = _geometry(layer)
    geometry = stride, padding, dilation, groups
    scales = torch.full((layer.channels,), layer.weight_scale)
    zero_points = torch.zeros(layer.channels, dtype=torch.int64)
    weights = torch.ops.onednn.qconv_prepack(
        torch.from_numpy(layer.weight_bytes()), scales, SRC_SCALE, 0, *geometry, layer.src_shape
    )
    run = partial(
        torch.ops.onednn.qconv_pointwise.default,
        *(as_channels_last(random_bytes(layer.src_shape)), SRC_SCALE, 0),
        *(weights, scales, zero_points),
        as_plain(layer.bias()),
        *geometry,
        *(DST_SCALE, 0, None),  # the result's scale, zero point and type: None is the source's
        *_activation(layer.relu),
    )
    return Runner(run, lambda y: y.numpy() * DST_SCALE)


def one_call(product: Product) -> Runner:
    """A product whose second matrix is not packed beforehand."""
    return _linear(*_as_linear(product))


def _as_linear(product: Product) -> tuple[Tensor, Tensor]:
    """A linear layer's input and weights. A sum of products becomes one product with a long K."""
    a, b = product.operands()
    if product.batch:
        a = np.concatenate(a, axis=1)
        b = np.concatenate(b, axis=0)
    return as_plain(a), as_plain(np.ascontiguousarray(b.T))


def _linear(x: Tensor, weights: Tensor) -> Runner:
    linear = torch.ops.mkldnn._linear_pointwise.default
    return Runner(partial(linear, x, weights, None, *_activation(relu=False)), Tensor.numpy)
