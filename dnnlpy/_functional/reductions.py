"""The functions that work on whole rows: reductions, softmax and norms."""

from collections.abc import Sequence
from typing import Any

from .._primitives import arrays, options
from .._primitives.dispatch import call, repeatable
from .._problems import arguments, types
from .._problems.norm import GroupNorm, LayerNorm, Softmax
from .._problems.reduce import Reduce
from .._problems.result import Result
from ..post import PostOp

# fmt: off


@repeatable
def reduce(
    x: Any, kind: str, axis: Any = None, *, keepdims: bool = False,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
) -> Any:
    """The "sum", "mean", "max" or "min" along one axis or several.

    `axis=None` reduces all axes. A NaN among the elements gives NaN.
    """
    steps, operands = options.post_op_steps(post_ops)
    kind = arguments.choice("kind", kind, ("sum", "mean", "max", "min"))
    src, shape = _with_shape(x)
    axes = _axes(axis, shape)
    if kind in ("max", "min") and not all(shape[each] for each in axes):
        raise ValueError(f"x has shape {shape}, so along axes {axes} it has no {kind}")
    operation = Reduce(_result(dtype), steps, kind, axes, arguments.flag("keepdims", keepdims))
    return call(operation, {"src": src, **operands}, out, device, x)


@repeatable
def softmax(
    x: Any, axis: int = -1, *, log: bool = False, post_ops: Sequence[PostOp] = (),
    dtype: Any = None, out: Any = None, device: Any = None,
) -> Any:
    """`exp(x)` divided by its sum along `axis`, or with `log` the logarithm of that."""
    steps, operands = options.post_op_steps(post_ops)
    src, shape = _with_shape(x)
    operation = Softmax(_result(dtype), steps, _axis(axis, shape), arguments.flag("log", log))
    return call(operation, {"src": src, **operands}, out, device, x)


@repeatable
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, axis: int = -1, eps: float = 1e-5,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the axes from `axis` on."""
    steps, operands = options.post_op_steps(post_ops)
    src, shape = _with_shape(x)
    axes = tuple(range(_axis(axis, shape), len(shape)))
    operation = LayerNorm(_result(dtype), steps, axes, _eps(eps))
    return call(operation, {"src": src, **_affine(weight, bias), **operands}, out, device, x)


@repeatable
def group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, *, eps: float = 1e-5,
    post_ops: Sequence[PostOp] = (), dtype: Any = None, out: Any = None, device: Any = None,
) -> Any:
    """Normalises each group of channels of each image in `x` (N, C, *spatial).

    `weight` and `bias` hold a value for each channel. With `groups=C` it is instance norm.
    """
    steps, operands = options.post_op_steps(post_ops)
    groups = arguments.integer("groups", groups, 1, arguments.MAX_GROUPS)
    operation = GroupNorm(_result(dtype), steps, groups, _eps(eps))
    return call(operation, {"src": x, **_affine(weight, bias), **operands}, out, device, x)


# fmt: on


def _result(dtype: Any) -> Result:
    return Result(None if dtype is None else types.parse(dtype, types.STORED), None)


def _with_shape(x: Any) -> tuple[Any, tuple[int, ...]]:
    """Lists and numbers are converted here, since negative axes need the rank."""
    src = x if hasattr(x, "shape") else arrays.stored("x", x)
    return src, tuple(src.shape)


def _axis(axis: Any, shape: tuple[int, ...]) -> int:
    number = arguments.integer("axis", axis)
    if not -len(shape) <= number < len(shape):
        raise ValueError(f"axis {number} is out of range for x, which has shape {shape}")
    return number % len(shape)


def _axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(shape)))
    axes = [_axis(each, shape) for each in (axis if arguments.is_sequence(axis) else [axis])]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis!r} names an axis twice")
    return tuple(sorted(axes))


def _eps(eps: Any) -> float:
    number = arguments.real("eps", eps)
    if number < 0:
        raise ValueError(f"eps must be at least 0, not {number}")
    return number


def _affine(weight: Any, bias: Any) -> options.Named:
    return {name: array for name, array in (("scale", weight), ("bias", bias)) if array is not None}
