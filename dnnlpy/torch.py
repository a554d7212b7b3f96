"""Differentiable convolution and pooling of PyTorch tensors, to any order of derivative.

Each function takes the arguments of its namesake in `dnnlpy`. Where a gradient is needed,
`post_ops`, `quant`, `out` and an integer `dtype` have none, and raise `ValueError`.
"""

from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any
from typing import TypeVar as _TypeVar
from typing import cast as _cast

import torch as _torch

from ._functional import layers as _layers
from ._interop import torch_autograd as _autograd
from ._problems.quant import Quant as _Quant
from .post import PostOp as _PostOp

__all__ = ["avg_pool", "conv", "conv_transpose", "max_pool"]

_F = _TypeVar("_F", bound=_Callable[..., _Any])


def _untraced(function: _F) -> _F:
    """Inside `torch.compile` it runs as it is, between two graphs."""
    return _cast(_F, _cast(_Any, _torch.compiler.disable)(function))


# fmt: off


@_untraced
def conv(
    x: _Any, w: _Any, bias: _Any = None, *, stride: _Any = 1, padding: _Any = 0, dilation: _Any = 1,
    groups: int = 1, quant: _Quant | None = None, algorithm: str = "auto",
    post_ops: _Sequence[_PostOp] = (), dtype: _Any = None, layout: str | None = None,
    out: _Any = None, device: _Any = None, padding_mode: str = "zeros",
) -> _Any:
    """`dnnlpy.conv`, with gradients for `x`, `w` and `bias`."""
    layer = {
        "stride": stride, "padding": padding, "dilation": dilation, "groups": groups,
        "device": device,
    }
    rest = {
        "quant": quant, "algorithm": algorithm, "post_ops": post_ops, "dtype": dtype,
        "layout": layout, "out": out, "padding_mode": padding_mode,
    }
    return _autograd.convolve(_layers.conv, x, w, bias, layer, rest)


@_untraced
def conv_transpose(
    x: _Any, w: _Any, bias: _Any = None, *, stride: _Any = 1, padding: _Any = 0,
    output_padding: _Any = 0, dilation: _Any = 1, groups: int = 1, quant: _Quant | None = None,
    post_ops: _Sequence[_PostOp] = (), dtype: _Any = None, layout: str | None = None,
    out: _Any = None, device: _Any = None,
) -> _Any:
    """`dnnlpy.conv_transpose`, with gradients for `x`, `w` and `bias`."""
    layer = {
        "stride": stride, "padding": padding, "output_padding": output_padding,
        "dilation": dilation, "groups": groups, "device": device,
    }
    rest = {"quant": quant, "post_ops": post_ops, "dtype": dtype, "layout": layout, "out": out}
    return _autograd.convolve(_layers.conv_transpose, x, w, bias, layer, rest)


@_untraced
def max_pool(
    x: _Any, kernel: _Any, *, stride: _Any = None, padding: _Any = 0, dilation: _Any = 1,
    ceil_mode: bool = False, return_indices: bool = False, post_ops: _Sequence[_PostOp] = (),
    dtype: _Any = None, layout: str | None = None, out: _Any = None, device: _Any = None,
    padding_mode: str = "zeros",
) -> _Any:
    """`dnnlpy.max_pool`. A window's gradient goes to its first maximum."""
    layer = {
        "kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation,
        "ceil_mode": ceil_mode, "device": device,
    }
    rest = {
        "post_ops": post_ops, "dtype": dtype, "layout": layout, "out": out,
        "padding_mode": padding_mode,
    }
    return _autograd.max_pool(x, return_indices, layer, rest)


@_untraced
def avg_pool(
    x: _Any, kernel: _Any, *, stride: _Any = None, padding: _Any = 0, dilation: _Any = 1,
    ceil_mode: bool = False, count_include_pad: bool = True, post_ops: _Sequence[_PostOp] = (),
    dtype: _Any = None, layout: str | None = None, out: _Any = None, device: _Any = None,
    padding_mode: str = "zeros",
) -> _Any:
    """`dnnlpy.avg_pool`, with a gradient for `x`."""
    layer = {
        "kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation,
        "ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "device": device,
    }
    rest = {
        "post_ops": post_ops, "dtype": dtype, "layout": layout, "out": out,
        "padding_mode": padding_mode,
    }
    return _autograd.avg_pool(x, layer, rest)


# fmt: on
