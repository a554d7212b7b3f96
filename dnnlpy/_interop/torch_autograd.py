"""Our functions as nodes of PyTorch's autograd.

Each is linear in each tensor that it takes, so the gradients of its gradients are these same
functions again. `layer` holds the keywords that all passes share, `rest` those of the forward one.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._functional import layers as functions
from .._primitives import arrays, options
from .._primitives.options import Named
from .._problems import arguments, torch_views, types

_Pass = Callable[..., Any]
_CONV_GRADIENTS: dict[_Pass, tuple[_Pass, _Pass]] = {
    functions.conv: (functions.conv_backward_data, functions.conv_backward_weights),
    functions.conv_transpose: (
        functions.conv_transpose_backward_data,
        functions.conv_transpose_backward_weights,
    ),
}


class _AutogradNode(torch.autograd.Function):
    """Computes `run(*tensors)`. `gradients(wanted, saved, *grads)` gives each tensor's gradient.

    `saved` holds the first two tensors if `saves` is set, and otherwise the results' indices.
    """

    @staticmethod
    def forward(run: _Pass, gradients: _Pass, saves: bool, *tensors: Any) -> Any:
        return run(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.gradients, saves, *tensors = inputs
        results = output if isinstance(output, tuple) else (output,)
        indices = [result for result in results if not result.is_floating_point()]
        ctx.mark_non_differentiable(*indices)
        ctx.save_for_backward(*(tensors[:2] if saves else indices))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, None, *ctx.gradients(ctx.needs_input_grad[3:], ctx.saved_tensors, *grads)


_apply: _Pass = _AutogradNode.apply


class _ConvolutionPasses:
    """The three passes of one layer. Each gives its result the type of the tensor it is for."""

    def __init__(self, function: _Pass, x: Tensor, w: Tensor, layer: Named) -> None:
        data, weights = _CONV_GRADIENTS[function]
        self._forward = partial(function, **layer)
        self._data = partial(data, src_shape=x.shape, **layer)
        self._weights = partial(weights, weight_shape=w.shape, **layer)
        self._type = x.dtype if x.is_floating_point() else torch.float32
        # Weights may be wider than a half source, and then so is their gradient.
        self._weights_type = w.dtype if w.is_floating_point() else self._type

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None = None, **rest: Any) -> Any:
        def gradients(wanted: Any, saved: Any, grad: Tensor) -> list[Any]:
            x, w = saved
            grad_x = self.data(grad, w) if wanted[0] else None
            pair = self.weights(x, grad) if any(wanted[1:]) else (None, None)
            return [
                grad_x,
                *(g if want else None for g, want in zip(pair, wanted[1:], strict=True)),
            ]

        return _apply(partial(self._forward, **rest), gradients, True, x, w, bias)

    def data(self, grad: Tensor, w: Tensor) -> Any:
        def gradients(wanted: Any, saved: Any, of_x: Tensor) -> list[Any]:
            grad, w = saved
            return [
                self.forward(of_x, w) if wanted[0] else None,
                self.weights(of_x, grad)[0] if wanted[1] else None,
            ]

        summed = torch.promote_types(grad.dtype, self._type)
        return _apply(self._data, gradients, True, grad.to(summed), w)

    def weights(self, x: Tensor, grad: Tensor) -> Any:
        def gradients(wanted: Any, saved: Any, of_w: Tensor, of_bias: Tensor) -> list[Any]:
            x, grad = saved
            return [
                self.data(grad, of_w) if wanted[0] else None,
                self.forward(x, of_w, of_bias) if wanted[1] else None,
            ]

        summed = torch.promote_types(grad.dtype, self._type)
        run = partial(self._weights, dtype=torch.promote_types(summed, self._weights_type))
        return _apply(run, gradients, True, x.to(summed), grad.to(summed))


def convolve(function: _Pass, x: Any, w: Any, bias: Any, layer: Named, rest: Named) -> Any:
    if not _needs_gradient((x, w, bias), rest):
        return function(x, w, bias, **layer, **rest)
    w = _tensor("w", w)
    bias = None if bias is None else _tensor("bias", bias)
    if x.dtype == torch.int64:
        x = x.double()
    return _ConvolutionPasses(function, x, w, layer).forward(x, w, bias, **rest)


def max_pool(x: Any, return_indices: Any, layer: Named, rest: Named) -> Any:
    if not _needs_gradient((x,), rest):
        return functions.max_pool(x, return_indices=return_indices, **layer, **rest)
    shape = x.shape
    dtype = x.dtype

    def gradients(_wanted: Any, saved: Any, grad: Tensor, _of_indices: Tensor) -> list[Any]:
        (indices,) = saved

        def pick(_wanted: Any, _saved: Any, of_x: Tensor) -> list[Any]:
            picked = of_x.flatten(2).gather(2, indices.flatten(2).clamp(min=0))
            return [picked.view(indices.shape).masked_fill(indices < 0, 0)]

        spread = partial(functions.max_pool_backward, indices=indices, src_shape=shape, **layer)
        return [_apply(partial(spread, dtype=dtype), pick, False, grad)]

    run = partial(functions.max_pool, return_indices=True, **layer, **rest)
    pair = _apply(run, gradients, False, x)
    return pair if arguments.flag("return_indices", return_indices) else pair[0]


def avg_pool(x: Any, layer: Named, rest: Named) -> Any:
    if not _needs_gradient((x,), rest):
        return functions.avg_pool(x, **layer, **rest)
    average = partial(functions.avg_pool, **layer)
    spread = partial(functions.avg_pool_backward, src_shape=x.shape, dtype=x.dtype, **layer)

    def of_average(_wanted: Any, _saved: Any, grad: Tensor) -> list[Any]:
        return [_apply(spread, of_spread, False, grad)]

    def of_spread(_wanted: Any, _saved: Any, of_x: Tensor) -> list[Any]:
        return [_apply(average, of_average, False, of_x)]

    return _apply(partial(average, **rest), of_average, False, x)


def _needs_gradient(inputs: tuple[Any, ...], rest: Named) -> bool:
    """Whether the call must record a gradient. It raises if the options in `rest` have none."""
    steps, operands = options.post_op_steps(rest["post_ops"])
    outs = rest["out"] if isinstance(rest["out"], tuple | list) else [rest["out"]]
    if not _any_tracked([*inputs, *operands.values(), *outs]):
        return False
    integer = rest["dtype"] is not None and types.parse(rest["dtype"]) not in types.FLOATS
    mode = rest.get("padding_mode", "zeros")
    for given, name, remedy in (
        (mode != "zeros", f"padding_mode={mode!r}", "pad with torch.nn.functional.pad first"),
        (steps, "post_ops", "apply them to the result as PyTorch operators"),
        (rest.get("quant") is not None, "quant", "train on floats"),
        (rest["out"] is not None, "out", "use the result"),
        (integer, f"dtype={rest['dtype']}", "ask for a float type"),
    ):
        if given:
            raise ValueError(
                f"{name} cannot be differentiated, but an argument requires a gradient; {remedy}, "
                "or call this under torch.no_grad()"
            )
    if not isinstance(inputs[0], Tensor):
        raise TypeError(f"x must be a tensor to carry a gradient, not {type(inputs[0]).__name__}")
    return True


def _any_tracked(values: Iterable[Any]) -> bool:
    """Whether reverse mode tracks any of them. Forward mode is refused."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    for tensor in tensors:
        torch_views.refuse_dual("an argument", tensor)
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _tensor(name: str, array: Any) -> Any:
    """Weights that are no tensor are copied, so they cannot change before the backward pass."""
    if isinstance(array, Tensor):
        return array
    return torch_views.as_tensor(np.array(arrays.readable(name, array)))
