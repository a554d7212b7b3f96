"""Takes a batch of matrix products as few and as tall matrices as the strides allow."""

from dataclasses import replace

from .. import _sizes as sizes
from .._problems.problem import Gemm
from .._problems.tensor import Tensor
from ._plan import Tensors


def merge_batch(problem: Gemm, tensors: Tensors) -> tuple[Gemm, Tensors]:
    """Merges batch axes into the rows where B is the same along them, and then with each other."""
    if not problem.batch:
        return problem, tensors
    views = {name: tensors[name] for name in ("src", "weights", "dst", *problem.epilogue.operands)}
    # The axes that are left, outermost first, and each view's strides along them.
    extents = [problem.m]
    strides = {name: [0 if name == "weights" else view.strides[-2]] for name, view in views.items()}
    for axis, extent in reversed(list(enumerate(problem.batch))):
        outer = {name: view.strides[axis] for name, view in views.items()}
        if extent == 1:
            continue
        if extents == [1] and outer["weights"] == 0:
            extents = [extent]
            strides = {name: [outer[name]] for name in views}
        elif all(sizes.are_same(outer[name], strides[name][0] * extents[0]) for name in views):
            extents[0] *= extent
        else:
            extents.insert(0, extent)
            strides = {name: [outer[name], *strides[name]] for name in views}
    if len(extents) == 2:  # so that attention's heads take one kernel at batch 1 and above
        extents.insert(0, 1)
        strides = {name: [0, *strides[name]] for name in views}

    def merged(name: str, view: Tensor) -> Tensor:
        own = 2 if name == "weights" else 1  # the last axes of the view, which stay as they are
        shared = len(extents) + 1 - own
        shape = (*extents[:shared], *view.shape[-own:])
        return Tensor(shape, (*strides[name][:shared], *view.strides[-own:]), view.dtype)

    taller = replace(problem, batch=tuple(extents[:-1]), m=extents[-1])
    return taller, {**tensors, **{name: merged(name, view) for name, view in views.items()}}
