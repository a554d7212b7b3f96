"""Whole models, convolution, pooling and batch-reduce GEMM for Intel devices."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

# Run from a checkout, this folder shadows the installed one, which alone has the extension. This
# comes first, since `_runtime` extends its own path from it.
__path__ = _pkgutil.extend_path(__path__, __name__)

from ._runtime import loader as _loader

if _typing.TYPE_CHECKING:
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
    from ._load import load
    from ._model.function import compile
    from ._model.generate import generate
    from ._model.model import Model
    from ._model.stream import Stream
    from ._primitives.arrays import asarray, empty
    from ._primitives.objects import Brgemm, Convolution, ConvolutionTranspose, Matmul, Pooling
    from ._primitives.quantized_weights import QuantizedWeights, quantize_weights
    from ._problems.errors import BuildError, DeviceError, FallbackWarning, UnsupportedError
    from ._problems.quant import Quant
    from ._problems.tensor import Spec
    from ._runtime.array import Array
    from ._runtime.compiler import cache_info
    from ._runtime.discovery import Device, devices
    from ._runtime.stream import synchronize
    from ._runtime.threads import get_num_threads, set_num_threads
    from .codegen._arch import Arch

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

# Each name is imported at its first use, so that a program starts with only what it needs.
_PUBLIC_MODULES = ("codegen", "ir", "ndimage", "onnxruntime", "post", "torch", "tuning", "verify")
_NAMES_BY_MODULE = {
    "_functional.arrays": "concat elementwise resize",
    "_functional.attention": "attention",
    "_functional.layers": (
        "avg_pool avg_pool_backward brgemm conv conv_backward_data conv_backward_weights "
        "conv_transpose conv_transpose_backward_data conv_transpose_backward_weights matmul "
        "max_pool max_pool_backward"
    ),
    "_functional.reductions": "group_norm layer_norm reduce softmax",
    "_load": "load",
    "_model.function": "compile",
    "_model.generate": "generate",
    "_model.model": "Model",
    "_model.stream": "Stream",
    "_primitives.arrays": "asarray empty",
    "_primitives.objects": "Brgemm Convolution ConvolutionTranspose Matmul Pooling",
    "_primitives.quantized_weights": "QuantizedWeights quantize_weights",
    "_problems.errors": "BuildError DeviceError FallbackWarning UnsupportedError",
    "_problems.quant": "Quant",
    "_problems.tensor": "Spec",
    "_runtime.array": "Array",
    "_runtime.compiler": "cache_info",
    "_runtime.discovery": "Device devices",
    "_runtime.stream": "synchronize",
    "_runtime.threads": "get_num_threads set_num_threads",
    "codegen._arch": "Arch",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

_loader.register_cpu_runtime()


def __getattr__(name: str) -> _typing.Any:
    if name in _PUBLIC_MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
