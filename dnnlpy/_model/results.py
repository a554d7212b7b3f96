"""Results of the same kind as a caller's first argument."""

from typing import Any

import numpy as np

from .._primitives import arrays
from .._primitives.arrays import allocator
from .._problems import torch_views
from .._problems.tensor import Spec
from .._runtime import array as usm
from .._runtime.array import Array


def place_of(example: Any) -> Any:
    """What `allocator` needs to make results of its kind. None stands for NumPy's arrays."""
    if example is None or type(example) is np.ndarray or isinstance(example, list | tuple):
        return None
    array = arrays.view("the first argument", example)
    return (
        array if isinstance(array, Array) else example if torch_views.is_tensor(example) else None
    )


def own_copy(result: Any, example: Any) -> Any:
    """What several steps give may be an input, a constant or a view."""
    if result is None:
        return None
    if isinstance(result, list):
        return [own_copy(each, example) for each in result]
    copy = allocator(Spec(result.shape, result.dtype), place_of(example))()
    if isinstance(copy, Array):
        usm.overwrite(copy, np.asarray(result))
    else:
        copy[...] = np.asarray(result)
    return arrays.in_kind(example, [copy])
