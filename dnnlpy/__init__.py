"""Whole models, convolution, pooling and batch-reduce GEMM for Intel devices."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

# Run from a checkout, this folder shadows the installed one, which alone has the extension. This
# comes first, since `_runtime` extends its own path from it.
__path__ = _pkgutil.extend_path(__path__, __name__)

from . import codegen, ir, post, tuning
from ._functional.arrays import concat, elementwise, resize
from ._functional.attention import attention
from ._functional.layers import (
    avg_pool,
    avg_pool_backward,
    brgemm,
    conv,
    conv_backward_data,
    conv_backward_weights,
    conv_transpose,
    conv_transpose_backward_data,
    conv_transpose_backward_weights,
    matmul,
    max_pool,
    max_pool_backward,
)
from ._functional.reductions import group_norm, layer_norm, reduce, softmax
from ._primitives.arrays import asarray, empty
from ._primitives.objects import Brgemm, Convolution, ConvolutionTranspose, Matmul, Pooling
from ._primitives.quantized_weights import QuantizedWeights, quantize_weights
from ._problems.errors import BuildError, DeviceError, FallbackWarning, UnsupportedError
from ._problems.quant import Quant
from ._problems.tensor import Spec
from ._runtime import loader as _loader
from ._runtime.array import Array
from ._runtime.compiler import cache_info
from ._runtime.discovery import Device, devices
from ._runtime.stream import synchronize
from ._runtime.threads import get_num_threads, set_num_threads
from .codegen._arch import Arch

if _typing.TYPE_CHECKING:
    from ._load import load
    from ._model.function import compile
    from ._model.generate import generate
    from ._model.model import Model
    from ._model.stream import Stream

__version__ = "0.1.0"
__all__ = [
    "Arch", "Array", "Brgemm", "BuildError", "Convolution", "ConvolutionTranspose", "Device",
    "DeviceError", "FallbackWarning", "Matmul", "Model", "Pooling", "Quant", "QuantizedWeights",
    "Spec", "Stream", "UnsupportedError", "asarray", "attention", "avg_pool", "avg_pool_backward",
    "brgemm", "cache_info", "codegen", "compile", "concat", "conv", "conv_backward_data",
    "conv_backward_weights", "conv_transpose", "conv_transpose_backward_data",
    "conv_transpose_backward_weights", "devices", "elementwise", "empty", "generate",
    "get_num_threads", "group_norm", "ir", "layer_norm", "load", "matmul", "max_pool",
    "max_pool_backward", "post", "quantize_weights", "reduce", "resize", "set_num_threads",
    "softmax", "synchronize", "tuning",
]  # fmt: skip

_LOADED_ON_FIRST_USE = {
    "Model": "_model.model:Model",
    "Stream": "_model.stream:Stream",
    "compile": "_model.function:compile",
    "generate": "_model.generate:generate",
    "load": "_load:load",
    "ndimage": "ndimage",
    "onnxruntime": "onnxruntime",
    "torch": "torch",
    "verify": "verify",
}

_loader.register_cpu_runtime()


def __getattr__(name: str) -> _typing.Any:
    if name not in _LOADED_ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, member = _LOADED_ON_FIRST_USE[name].partition(":")
    loaded = _importlib.import_module(f"{__name__}.{module}")
    return getattr(loaded, member) if member else loaded


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
