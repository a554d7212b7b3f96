"""Eager PyTorch on the layers and networks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.contestants import Runner
from benchmarks.workloads import Floats, Layer, Network, Product, random_floats

torch.set_grad_enabled(False)


def as_channels_last(array: NDArray[Any]) -> Tensor:
    layout = torch.channels_last if array.ndim == 4 else torch.channels_last_3d
    return torch.from_numpy(array).clone(memory_format=layout)


def as_plain(array: Floats) -> Tensor:
    return torch.from_numpy(array).clone()  # PyTorch's own allocations are aligned.


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class EagerLayer(nn.Module):
    def __init__(self, layer: Layer, tensor: Callable[[Floats], Tensor]) -> None:
        super().__init__()
        self.layer = layer
        if layer.has_weights:
            weights = tensor(layer.weights())
            self.weight = _parameter(weights.flatten(1) if layer.op == "linear" else weights)
            self.bias = _parameter(as_plain(layer.bias()))

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        layer = self.layer
        is_2d = x.ndim == 4
        if layer.op == "conv":
            conv = F.conv2d if is_2d else F.conv3d
            y = conv(x, self.weight, self.bias, layer.stride, layer.padding, 1, layer.groups)
        elif layer.op == "linear":
            y = F.linear(x.flatten(1), self.weight, self.bias)
        elif layer.op == "max_pool":
            pool = F.max_pool2d if is_2d else F.max_pool3d
            y = pool(x, layer.kernel, layer.stride, layer.padding)
        elif layer.kernel == x.shape[2:]:
            y = F.adaptive_avg_pool2d(x, 1)
        else:
            y = F.avg_pool2d(x, layer.kernel, layer.stride, layer.padding)
        if residual is not None:
            y += residual
        return y.relu_() if layer.relu else y


class _EagerNetwork(nn.Module):
    def __init__(self, net: Network, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(modules)
        self.wiring = [
            (layer.src, layer.residual, dead)
            for layer, dead in zip(net.layers, net.last_reads(), strict=True)
        ]

    def forward(self, x: Tensor) -> Any:
        values: list[Tensor | None] = [x]
        for module, (src, residual, dead) in zip(self.layers, self.wiring, strict=True):
            values.append(module(values[src], None if residual is None else values[residual]))
            for value in dead:  # The allocator can then hand out memory that is still in cache.
                values[value] = None
        return values[-1]


def network_runner(net: Network, modules: Sequence[nn.Module], src: Tensor) -> Runner:
    if len(modules) == 1:
        return Runner(partial(modules[0].forward, src, None), lambda y: y.float().numpy())
    return Runner(partial(_EagerNetwork(net, modules), src), Tensor.numpy)


def _eager(net: Network, tensor: Callable[[Floats], Tensor]) -> Runner:
    src = tensor(random_floats(net.src_shape))
    if net.direction == "forward":
        return network_runner(net, [EagerLayer(layer, tensor) for layer in net.layers], src)
    (layer,) = net.layers
    data = net.direction == "backward_data"
    run = partial(
        torch.ops.aten.convolution_backward.default,
        tensor(random_floats(layer.dst_shape, seed=1) - 1),
        src,
        tensor(layer.weights()),
        bias_sizes=[layer.channels],
        stride=layer.stride,
        padding=layer.padding,
        dilation=[1],
        transposed=False,
        output_padding=[0],
        groups=layer.groups,
        output_mask=[data, not data, not data],
    )

    def result(grads: list[Tensor]) -> NDArray[Any]:
        return grads[0].numpy() if data else np.append(grads[1].numpy(), grads[2].numpy())

    return Runner(run, result)


def channels_last(net: Network) -> Runner:
    return _eager(net.at_least_2d(), as_channels_last)


def plain(net: Network) -> Runner:
    return _eager(net.at_least_2d(), as_plain)


def addbmm(product: Product) -> Runner:
    a, b = map(as_plain, product.operands())
    return Runner(partial(torch.addbmm, torch.empty_like(a[0]), a, b, beta=0), Tensor.numpy)
