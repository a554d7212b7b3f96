"""The functions. Each names its translation, and `_run` calls the operation that it gives."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._primitives import arrays
from .._primitives.dispatch import Placeholder, call
from .._problems import types
from .._problems.errors import UnsupportedError
from .._problems.filter import Filter, filter_sum_type
from .._problems.result import Result
from .._problems.types import F32, FLOATS, DType
from . import _translate
from ._arguments import FilterArgumentError, fill_value
from ._white import within_white

Translation = Callable[..., _translate.Stencil]

# fmt: off


def correlate(
    input: Any, weights: Any, output: Any = None, mode: str = "reflect", cval: float = 0.0,
    origin: Any = 0, *, axes: Any = None, device: Any = None,
) -> Any:
    """The sum of each window times `weights`, which has an axis for each of `axes`."""
    options = (False, mode, origin, axes)
    return _run(_translate.dense, options, input, output, cval, device, _weights(weights))


def convolve(
    input: Any, weights: Any, output: Any = None, mode: str = "reflect", cval: float = 0.0,
    origin: Any = 0, *, axes: Any = None, device: Any = None,
) -> Any:
    """As `correlate`, with the weights and the origin reversed along every axis."""
    options = (True, mode, origin, axes)
    return _run(_translate.dense, options, input, output, cval, device, _weights(weights))


def correlate1d(
    input: Any, weights: Any, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: int = 0, *, device: Any = None,
) -> Any:
    """The sum of each window along one axis times `weights`."""
    options = (False, mode, origin, axis)
    return _run(_translate.along_axis, options, input, output, cval, device, _weights(weights))


def convolve1d(
    input: Any, weights: Any, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: int = 0, *, device: Any = None,
) -> Any:
    """As `correlate1d`, with the weights and the origin reversed."""
    options = (True, mode, origin, axis)
    return _run(_translate.along_axis, options, input, output, cval, device, _weights(weights))


def gaussian_filter(
    input: Any, sigma: Any, order: Any = 0, output: Any = None, mode: Any = "reflect",
    cval: float = 0.0, truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
    device: Any = None,
) -> Any:
    """Convolves with a Gaussian, or with its derivative of this `order`, along each axis.

    The window reaches `radius` elements each way, or else `truncate` times `sigma`.
    """
    options = (sigma, order, mode, truncate, radius, axes)
    return _run(_translate.gaussian, options, input, output, cval, device)


def gaussian_filter1d(
    input: Any, sigma: float, axis: int = -1, order: int = 0, output: Any = None,
    mode: str = "reflect", cval: float = 0.0, truncate: float = 4.0, *, radius: int | None = None,
    device: Any = None,
) -> Any:
    """As `gaussian_filter`, along one axis."""
    options = (sigma, order, mode, truncate, radius, axis)
    return _run(_translate.gaussian_along_axis, options, input, output, cval, device)


def uniform_filter(
    input: Any, size: Any = 3, output: Any = None, mode: Any = "reflect", cval: float = 0.0,
    origin: Any = 0, *, axes: Any = None, device: Any = None,
) -> Any:
    """The mean of each box of this `size`."""
    return _run(_translate.box, ("mean", size, mode, origin, axes), input, output, cval, device)


def maximum_filter(
    input: Any, size: Any = None, footprint: Any = None, output: Any = None, mode: Any = "reflect",
    cval: float = 0.0, origin: Any = 0, *, axes: Any = None, device: Any = None,
) -> Any:
    """The largest element of each box of this `size`, or NaN if the box holds one."""
    options = ("max", _box_size(size, footprint), mode, origin, axes)
    return _run(_translate.box, options, input, output, cval, device)


def minimum_filter(
    input: Any, size: Any = None, footprint: Any = None, output: Any = None, mode: Any = "reflect",
    cval: float = 0.0, origin: Any = 0, *, axes: Any = None, device: Any = None,
) -> Any:
    """The smallest element of each box of this `size`, or NaN if the box holds one."""
    options = ("min", _box_size(size, footprint), mode, origin, axes)
    return _run(_translate.box, options, input, output, cval, device)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *,
    device: Any = None,
) -> Any:
    """Correlates with [-1, 0, 1] along `axis`, and with [1, 2, 1] along every other axis."""
    return _run(_translate.edges, (2, mode, axis), input, output, cval, device)


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *,
    device: Any = None,
) -> Any:
    """Correlates with [-1, 0, 1] along `axis`, and with [1, 1, 1] along every other axis."""
    return _run(_translate.edges, (1, mode, axis), input, output, cval, device)


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *, axes: Any = None,
    device: Any = None,
) -> Any:
    """The sum of the second differences along `axes`."""
    return _run(_translate.laplacian, (mode, axes), input, output, cval, device)


def _run(
    translation: Translation, options: tuple[Any, ...], input: Any, output: Any, cval: Any,
    device: Any, weights: Any = None,
) -> Any:
    # fmt: on
    run: Callable[..., Any] = call
    src: Any = input
    if "dask" in sys.modules and hasattr(input, "__dask_graph__"):
        from .._dask.filters import call as run
    elif type(input) is not np.ndarray and not isinstance(input, Placeholder):
        src = arrays.view("input", input)
    out, dtype = _destination(output, src)
    if weights is not None:
        options = (weights.shape, *options)
    key = (translation, src.ndim, src.dtype, dtype, cval, *options)
    try:
        operation, own_weights, sum_type = _remembered(*key)
    except TypeError:  # perhaps an option is a list or an array, which no cache takes
        operation, own_weights, sum_type = _remembered(*map(_hashable, key))
    named = {"src": src}
    if isinstance(weights, np.ndarray):  # in one type, so that no other costs a build
        named["weights"] = weights.astype(sum_type, copy=False)
    elif weights is not None or own_weights is not None:
        named["weights"] = own_weights if weights is None else weights
    return run(operation, named, out, device, input)


@functools.lru_cache(maxsize=256, typed=True)
def _remembered(
    translation: Translation, rank: int, src: DType, dtype: DType | None, cval: Any, *options: Any
) -> tuple[Filter, NDArray[Any] | None, DType]:
    """The operation, the weights that come with it, and the type of its sums."""
    src = src.newbyteorder("=") if not src.isnative else src
    types.require("input", src, types.NUMERIC)
    dtype = src if dtype is None else dtype
    types.require("output", dtype, types.NUMERIC)
    kind, axes, weights, flipped, is_average = translation(rank, *options)
    operation = Filter(kind, axes, Result(dtype, None), fill_value(cval), flipped, is_average)
    sum_type = filter_sum_type(src, dtype)
    if is_average and weights is not None and src in FLOATS and dtype == sum_type == F32:
        weights = within_white(weights, axes)
    return operation, None if weights is None else weights.astype(sum_type), sum_type


def _hashable(option: Any) -> Any:
    option = option.tolist() if isinstance(option, np.ndarray) else option
    return tuple(option) if isinstance(option, list | range) else option


def _destination(output: Any, src: Any) -> tuple[Any, DType | None]:
    """The array to write, if there is one, and the result's type, if it is not the input's."""
    if output is None:
        return None, None
    if isinstance(output, type | str | np.dtype) or type(output).__name__ == "dtype":
        return None, _result_type(output)
    if isinstance(output, Placeholder) or hasattr(output, "__dask_graph__"):
        raise ValueError("output is lazy or traced, so it cannot be written; give a type instead")
    array = arrays.view("output", output)
    if array.shape != src.shape:
        raise FilterArgumentError(f"output has shape {array.shape}, but input has {src.shape}")
    return output, array.dtype


@functools.lru_cache(maxsize=64)
def _result_type(output: Any) -> DType:
    try:
        return types.parse(output, types.NUMERIC)
    except TypeError as error:
        raise TypeError(f"output is neither an array nor a supported type: {error}") from None


def _weights(weights: Any) -> Any:
    return weights if isinstance(weights, Placeholder) else arrays.readable("weights", weights)


def _box_size(size: Any, footprint: Any) -> Any:
    if footprint is None:
        if size is None:
            raise FilterArgumentError("there is no window; give size or footprint")
        return size
    if size is not None:
        warnings.warn("size is ignored, because footprint is given", UserWarning, stacklevel=3)
    mask = np.asarray(arrays.view("footprint", footprint), bool)
    if not (mask.size and mask.all()):
        raise UnsupportedError("footprint must be all true: only boxes are supported")
    return mask.shape
