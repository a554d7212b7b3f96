"""The values of benchdnn's options.

Malformed text raises ValueError. Valid text that dnnlpy has no counterpart for raises Unsupported.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from .._problems.arguments import MAX_POST_OPS
from .errors import Unsupported
from .tags import parse_tag

T = TypeVar("T")

ALL_AXES = -1
LAST_AXIS = -2
INTEGERS = ("s32", "s8", "u8")
TYPES = ("f32", "f64", "f16", "bf16", *INTEGERS)

_MIXED_POOL_TYPES = (("s8", "u8"), ("s8", "f32"), ("u8", "f32"), ("s8", "f16"), ("u8", "f16"))
_POOL_CONFIGS = {name: (name, name) for name in ("f32", "s32", "f16", "bf16", "s8", "u8")} | {
    src + dst: (src, dst) for pair in _MIXED_POOL_TYPES for src, dst in (pair, pair[::-1])
}
_OTHER_TYPES = re.compile(r"f[468]_e\dm\d|e8m0|[su][24]|s64|tf32|boolean")
_REAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_MASKS = {
    "common": 0,
    "host_scalar": 0,
    "per_dim_0": 1,
    "per_dim_1": 2,
    "per_oc": 2,
    "per_dim_01": 3,
    "per_ocic": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
    "per_tensor": ALL_AXES,
}
# The number of parameters (alpha, beta) that each element-wise post-op takes.
ELTWISE = (
    dict.fromkeys(("abs", "exp", "gelu_erf", "gelu_tanh", "log", "logistic", "mish"), 0)
    | dict.fromkeys(("round", "sqrt", "square", "tanh"), 0)
    | dict.fromkeys(("elu", "relu", "soft_relu", "swish"), 1)
    | dict.fromkeys(("clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "pow"), 2)
)
BINARY = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "ge", "gt", "le", "lt")


class OperandEntry(NamedTuple):
    """A post-op's array. Bit i of `mask` is set where axis i is not broadcast."""

    type: str
    mask: int
    tag: str | None = None


class AxisMask(NamedTuple):
    """The axes along which a matmul's scale or zero point varies. Its rank is not yet known."""

    bits: int


class PostOpEntry(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()
    operands: tuple[OperandEntry, ...] = ()
    reads_as: str | None = None  # the type in which a sum reads the result


def one_of(text: str, names: Mapping[str, T]) -> T:
    if text.lower() not in names:
        raise ValueError(f"{text!r} is not one of {', '.join(names)}")
    return names[text.lower()]


def integer(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,10}", text) or not least <= int(text) < 2**31:
        raise ValueError(f"{text!r} is not an integer from {least} to {2**31 - 1}")
    return int(text)


def real(text: str) -> float:
    """A number, rounded to float32 as benchdnn holds it."""
    if not _REAL.fullmatch(text) or abs(float(text)) > 3.4028235e38:
        raise ValueError(f"{text!r} is not a finite float32 number")
    return float(np.float32(text))


def data_type(text: str) -> str:
    if _OTHER_TYPES.fullmatch(text.lower()):
        raise Unsupported(f"type {text}")
    return one_of(text, {name: name for name in TYPES})


def pool_types(text: str) -> tuple[str, str]:
    """The source and result types of a pooling configuration, such as ``f32`` or ``S8U8``."""
    if text.lower() not in _POOL_CONFIGS:
        raise ValueError(f"pooling configuration {text!r} is not one of: {' '.join(_POOL_CONFIGS)}")
    return _POOL_CONFIGS[text.lower()]


def post_ops(text: str) -> tuple[PostOpEntry, ...]:
    entries = _entries(text)
    if len(entries) > MAX_POST_OPS:
        raise Unsupported(f"more than {MAX_POST_OPS} post-ops")
    return tuple(op for name, *fields in entries for op in _post_op(name, fields))


def scales(text: str, masked: bool = False) -> dict[str, float | AxisMask | None]:
    """Each tensor's scale, by dn.Quant's field; None where it is per channel.

    Where the channel axis depends on the rank, `masked` asks for a mask in place of None.
    """
    found: dict[str, float | AxisMask | None] = {}
    for tensor, value in _quantisation(text, "scales", ("f32", "f16", "bf16"), "1", masked):
        if tensor == "src" and not isinstance(value, str):
            raise Unsupported("source scales per channel")
        found[f"{tensor}_scale"] = real(value) if isinstance(value, str) else value
    return found


def zero_points(text: str, masked: bool = False) -> dict[str, int | AxisMask | None]:
    """Each tensor's zero point, in the form that `scales` gives."""
    return {
        f"{tensor}_zero_point": integer(value, -(2**31)) if isinstance(value, str) else value
        for tensor, value in _quantisation(text, "zero points", ("s32", "s8", "u8"), "0", masked)
    }


def _entries(text: str) -> list[list[str]]:
    # The plus sign of an exponent, as in 1e+06, does not separate entries.
    return [entry.split(":") for entry in re.split(r"(?<![0-9.][eE])\+", text)]


def _mask(text: str) -> int:
    if text in ("mx", "dynamic_fp"):
        raise Unsupported(f"policy {text}")
    return integer(text) if text.isdigit() else one_of(text, _MASKS)


def _padded(name: str, fields: list[str], *defaults: str) -> list[str]:
    if len(fields) > len(defaults):
        raise ValueError(f"{name} takes at most {len(defaults)} arguments, not {len(fields)}")
    return fields + list(defaults[len(fields) :])


def _post_op(written: str, fields: list[str]) -> list[PostOpEntry]:
    name = re.sub(r"^(eltwise|binary)_|_dst$|_use_dst_for_bwd$", "", written.lower())
    name = "soft_relu" if name == "srelu" else name
    if name in ELTWISE:
        alpha, beta, scale = map(real, _padded(name, fields, "0", "0", "1"))
        scaling = [PostOpEntry("linear", (scale, 0.0))] if scale != 1 else []
        return [PostOpEntry(name, (alpha, beta)[: ELTWISE[name]]), *scaling]
    if name in BINARY:
        return [PostOpEntry(name, operands=(_operand(name, fields),))]
    if name == "prelu":
        return [
            PostOpEntry(
                name, operands=(OperandEntry("f32", _mask(*_padded(name, fields, "common"))),)
            )
        ]
    if name == "select":
        other, condition = (part.split(".") for part in _padded(name, fields, "", "per_tensor"))
        return [
            PostOpEntry(name, operands=(_operand(name, other), _operand(name, ["s8", *condition])))
        ]
    if name == "sum":
        factor, zero_point, read_as = _padded(name, fields, "1", "0", "")
        parameters = (real(factor), integer(zero_point, -(2**31)))
        return [PostOpEntry(name, parameters, reads_as=data_type(read_as) if read_as else None)]
    if name == "dw" or name.startswith("dw_k"):
        raise Unsupported("a fused depthwise convolution")
    raise ValueError(f"{written!r} is not a post-op")


def _operand(name: str, fields: list[str]) -> OperandEntry:
    held_as, mask, tag, strides = _padded(name, fields, "", "common", "any", "")
    if not held_as:
        raise ValueError(f"{name} needs its operand's type, as in {name}:f32")
    if strides:
        raise Unsupported("strides of a post-op's operand")
    return OperandEntry(data_type(held_as), _mask(mask), parse_tag(tag))


def _quantisation(
    text: str, what: str, types: tuple[str, ...], default: str, masked: bool
) -> list[tuple[str, str | AxisMask | None]]:
    """Each tensor with its one value, or else with None or a mask, as `scales` says."""
    found = []
    for written, *fields in _entries(text):
        if re.fullmatch(r"attr_post_op_dw_\w+|src[12]|msrc[0-9]*", written):
            raise Unsupported(f"{what} of {written}")
        tensor = one_of(written, {"src": "src", "src0": "src", "wei": "weight", "dst": "dst"})
        if not fields:
            raise ValueError(f"{written} needs a policy, as in {written}:common:2")
        policy = fields.pop(0)
        mask = _mask(policy)
        value: str | AxisMask | None = None
        if mask == 0:
            # Older files put a star after a value that is given at run time.
            value = fields.pop(0).removesuffix("*") if fields else default
        elif masked:
            value = AxisMask(LAST_AXIS if policy in ("per_oc", "per_dim_1") else mask)
        held_as, groups = _padded(f"{written}:{policy}", fields, types[0], "")
        per_channel = policy == "per_oc" or policy in (
            ("1", "3", "per_dim_0") if tensor == "weight" else ("2", "per_dim_1")
        )
        if data_type(held_as) not in types or groups or (value is None and not per_channel):
            raise Unsupported(f"{what} {':'.join([written, policy, *fields])}")
        found.append((tensor, value))
    return found
