"""What happens to a sum on its way to the result: scales, bias, post-ops and conversion."""

from collections.abc import Mapping
from typing import NamedTuple

from .tensor import Tensor
from .types import F32, F64, FLOATS, S32, S64, DType

PREVIOUS = "out"  # the operand that is the result itself, as it was before the call


class Step(NamedTuple):
    """One operation on the running value `x`.

    `op` is the name of a constructor in `dnnlpy.post`, which documents it. `operands` names
    arrays, each viewed with the result's shape. `sum` gives `x + alpha * (operand - beta)`.
    """

    op: str
    operands: tuple[str, ...] = ()
    alpha: float = 0.0
    beta: float = 0.0


class Epilogue(NamedTuple):
    """The sum is converted to `math_type`, goes through the steps, and is rounded once."""

    steps: tuple[Step, ...]
    math_type: DType
    dst_type: DType

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for step in self.steps for name in step.operands))


# Arrays that hold one value, or one for each of the result's channels.
_BEFORE_POST_OPS = {"scale": "mul", "bias": "add"}
_AFTER_POST_OPS = {"dst_scale": "div", "dst_zero_point": "add"}


def fuse(
    inputs: Mapping[str, Tensor],
    post_ops: tuple[Step, ...],
    summed: DType,
    dst_type: DType,
    first: tuple[Step, ...] = (),
) -> Epilogue:
    """The epilogue for whichever of the optional arrays `inputs` holds."""

    def present(ops: dict[str, str]) -> tuple[Step, ...]:
        return tuple(Step(op, (name,)) for name, op in ops.items() if name in inputs)

    steps = first + present(_BEFORE_POST_OPS) + post_ops + present(_AFTER_POST_OPS)
    unscaled = not post_ops and "scale" not in inputs and "dst_scale" not in inputs
    if not steps:
        math_type = summed
    elif summed == dst_type == S32 and unscaled:  # float32 would lose the low bits
        added = [inputs[s.operands[0]].dtype for s in steps if s.operands not in ((), (PREVIOUS,))]
        whole = all(s.op == "add" for s in steps) and not any(t in FLOATS for t in added)
        math_type = S64 if whole else F64
    else:
        math_type = F64 if F64 in (summed, dst_type) else F32
    return Epilogue(steps, math_type, dst_type)


def operand_views(
    epilogue: Epilogue, inputs: Mapping[str, Tensor], shape: tuple[int, ...], channel_axis: int
) -> dict[str, Tensor]:
    """Each of the epilogue's arrays but PREVIOUS, broadcast to the result's `shape`."""
    views = {}
    for step in epilogue.steps:
        for name in step.operands if step.operands != (PREVIOUS,) else ():
            view = inputs[name]
            built_in = name in _BEFORE_POST_OPS or name in _AFTER_POST_OPS
            label = name if built_in else f"the array of post-op {step.op}"
            if len(view.shape) == 1 and shape and (built_in or step.op == "prelu"):
                view = per_channel(view, shape[channel_axis], label)
                view = view.insert_axes(*range(1, len(shape) - channel_axis))
            views[name] = view.broadcast(shape, label)
    return views


def per_channel(view: Tensor, channels: int, name: str) -> Tensor:
    if view.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"{name} has shape {view.shape}; it must hold one value, or one for each of "
            f"{channels} channels"
        )
    return view.broadcast((channels,), name)


def zero_point_views(
    inputs: Mapping[str, Tensor], in_channels: int, out_channels: int
) -> dict[str, Tensor]:
    """The zero points that are taken off before the products, one for each channel."""
    views = {}
    for name, owner, channels in (
        ("src_zero_point", "src", in_channels),
        ("weight_zero_point", "weights", out_channels),
    ):
        if name in inputs:
            if inputs[owner].dtype in FLOATS:
                raise TypeError(f"{name} needs integer data, not {inputs[owner].dtype}")
            views[name] = per_channel(inputs[name], channels, name)
    if (name := f"src_zero_{inputs['src'].dtype}") in inputs:
        views[name] = inputs[name]
    return views
