"""What happens to a sum on its way to the result: scales, bias, post-ops and conversion."""

from collections.abc import Mapping
from typing import NamedTuple

from .tensor import Tensor
from .types import BF16, F16, F32, F64, FLOAT8, FLOATS, S32, S64, U64, DType

PREVIOUS = "out"  # the operand that is the result itself, as it was before the call


class Step(NamedTuple):
    """One operation on the running value `x`.

    An operand is the name of an array, viewed with the result's shape, or "@i": the running value
    before step i of the same chain. `op` is a constructor of `dnnlpy.post`, or one of these:

    take                    The operand becomes the running value.
    power, mod, fmod        With one operand, as in NumPy. So are floor_div, bit_and, bit_or and
                            bit_xor. An integer that is divided by 0 gives 0.
    shift_left, shift_right Of integers. A distance outside 0 to 63 shifts all the bits out.
    round_f16, round_bf16   `x` rounded to that type. So do round_u8 and round_s8, which saturate.
    fma                     `x` times the first operand, plus the second, rounded once.
    add_scaled              `x` plus `alpha` times the operand, rounded once.
    lookup                  The entry of `table`, 256 unsigned bytes, at round_u8 of `x`.
    neg, reciprocal, rsqrt, erf, sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh,
    log2, log10, log1p, expm1, floor, ceil, trunc, sign, isnan, isinf
    """

    op: str
    operands: tuple[str, ...] = ()
    alpha: float = 0.0
    beta: float = 0.0
    table: bytes = b""

    @property
    def arrays(self) -> tuple[str, ...]:
        """The operands that are arrays, and not earlier values of the chain."""
        return tuple(name for name in self.operands if not name.startswith("@"))


Chain = tuple[Step, ...]


def arrays_of(steps: Chain) -> tuple[str, ...]:
    """The names of the arrays that a chain reads, in the order of their first use."""
    return tuple(dict.fromkeys(name for step in steps for name in step.arrays))


def append(
    first: Chain, second: Chain, known: Mapping[str, str] | None = None
) -> tuple[Chain, dict[str, str]]:
    """The chain that runs `second` after `first`, and the new name of each "operandN" it adds.

    `known` maps those of `second`'s arrays that `first` has already to `first`'s names for them,
    which may be "@i". "@0" in `second` becomes the result of `first`.
    """
    known = known or {}
    taken = (name for name in arrays_of(first) if name.startswith("operand"))
    count = max((int(name.removeprefix("operand")) + 1 for name in taken), default=0)
    new = (name for name in arrays_of(second) if name.startswith("operand") and name not in known)
    added = {name: f"operand{count + i}" for i, name in enumerate(new)}
    return first + _moved(second, len(first), {**known, **added}), added


def _moved(steps: Chain, distance: int, names: Mapping[str, str]) -> Chain:
    """The steps as they read with `distance` others before them, and with these names changed."""

    def moved(name: str) -> str:
        return f"@{int(name[1:]) + distance}" if name.startswith("@") else names.get(name, name)

    return tuple(step._replace(operands=tuple(map(moved, step.operands))) for step in steps)


class Epilogue(NamedTuple):
    """The sum is converted to `math_type`, goes through the steps, and is rounded once.

    An integer result saturates. With `wraps` it keeps the low bits instead, and floats are
    truncated as they are read. A boolean result is `x != 0`.
    """

    steps: Chain
    math_type: DType
    dst_type: DType
    wraps: bool = False

    @property
    def operands(self) -> tuple[str, ...]:
        return arrays_of(self.steps)


# Arrays that hold one value, or one for each of the result's channels.
_BEFORE_POST_OPS = {"scale": "mul", "bias": "add"}
_AFTER_POST_OPS = {"dst_scale": "div", "dst_zero_point": "add"}
PER_CHANNEL = (*_BEFORE_POST_OPS, *_AFTER_POST_OPS)


def fuse(
    inputs: Mapping[str, Tensor],
    post_ops: Chain,
    summed: DType,
    dst_type: DType,
    first: Chain = (),
) -> Epilogue:
    """The epilogue for whichever of the optional arrays `inputs` holds."""

    def present(ops: dict[str, str]) -> Chain:
        return tuple(Step(op, (name,)) for name, op in ops.items() if name in inputs)

    before = first + present(_BEFORE_POST_OPS)
    steps = before + _moved(post_ops, len(before), {}) + present(_AFTER_POST_OPS)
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


_BITWISE = frozenset(["bit_and", "bit_or", "bit_xor"])
# These steps cannot overflow, so integers go through them exactly.
_EXACT = _BITWISE | {"take", "select", "max", "min", "eq", "ne", "ge", "gt", "le", "lt", "sign"}
_WRAPPING = _EXACT | {
    "add", "sub", "mul", "div", "power", "mod", "fmod", "floor_div", "prelu", "sum",
    "abs", "neg", "square", "relu", "clip", "linear", "shift_left", "shift_right",
    "floor", "ceil", "trunc", "round", "isnan", "isinf",
}  # fmt: skip


def map_epilogue(
    inputs: Mapping[str, Tensor], steps: Chain, src: DType, dst: DType, wraps: bool = False
) -> Epilogue:
    """The epilogue for elements of type `src` that are copied into it, and not summed."""
    ops = {step.op for step in steps}
    if (src in FLOAT8 or dst in FLOAT8) and (steps or src != dst):
        raise TypeError("8-bit floats can only be copied; convert them with Cast first")
    if not steps and not (wraps and dst.kind in "iu" and src != dst):
        return Epilogue((), F32 if src in (F16, BF16) and src != dst else src, dst)
    if wraps:
        if unknown := sorted(ops - _WRAPPING):
            raise TypeError(f"{unknown[0]} is not defined in integer arithmetic")
        is_unsigned = src == U64 or (src in FLOATS and dst == U64)  # int64 would not hold it
        return Epilogue(steps, U64 if is_unsigned else S64, dst, wraps=True)
    read = [src, *(dst if name == PREVIOUS else inputs[name].dtype for name in arrays_of(steps))]
    if ops <= _EXACT and not any(dtype in FLOATS for dtype in read):
        return Epilogue(steps, S64 if S64 in read else S32, dst)
    if bitwise := sorted(ops & _BITWISE):
        raise TypeError(f"{bitwise[0]} needs integers, and cannot share a chain with float math")
    needs_float64 = F64 in (src, dst) or (src in (S32, S64) and dst not in FLOATS)
    return Epilogue(steps, F64 if needs_float64 else F32, dst)


def operand_views(
    epilogue: Epilogue, inputs: Mapping[str, Tensor], shape: tuple[int, ...], channel_axis: int
) -> dict[str, Tensor]:
    """Each of the epilogue's arrays but PREVIOUS, broadcast to the result's `shape`."""
    views = {}
    for step in epilogue.steps:
        for name in (name for name in step.arrays if name != PREVIOUS):
            view = inputs[name]
            built_in = name in PER_CHANNEL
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
