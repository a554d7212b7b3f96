"""The options of a traced graph's operations, as plain values, and their checks.

A *check* takes a field of the file, in which sizes have been looked up already. It gives the value
that the operation takes, or raises. Kernels trust these values.
"""

import dataclasses
import re
import reprlib
from collections.abc import Callable
from typing import Any

from .. import _sizes as sizes
from .._problems import types
from .._problems.epilogue import Step
from .._problems.errors import UnsupportedError
from .._problems.result import Result
from .._problems.window import Window
from .._sizes.size import MAX_EXTENT
from .container import TYPES
from .fields import item, real, text, typed

Check = Callable[[Any], Any]

# The steps of a chain, by the number of their operands.
_STEPS = (
    """abs acos acosh asin asinh atan atanh ceil clip cos cosh elu erf exp expm1 floor gelu_erf
    gelu_tanh hardsigmoid hardswish isinf isnan linear log log10 log1p log2 logistic mish neg pow
    reciprocal relu round round_bf16 round_f16 round_s8 round_u8 rsqrt sign sin sinh soft_relu sqrt
    square swish tan tanh trunc""",
    """add add_scaled bit_and bit_or bit_xor div eq floor_div fmod ge gt le lt max min mod mul ne
    power prelu shift_left shift_right sub take""",
    "fma select",
)
OPERANDS = {name: count for count, names in enumerate(_STEPS) for name in names.split()}
OPERAND = "(?:operand|pre)[0-9]{1,4}"


class Record:
    """The check of an object with named fields. The file's names are the keywords given here."""

    def __init__(self, kind: Any, make: Callable[..., Any] | None = None, /, **fields: Check):
        self.kind = kind
        self.fields = fields
        self._make = make or kind
        RECORDS[kind] = self

    def __call__(self, given: Any) -> Any:
        if unknown := typed(dict, given).keys() - self.fields.keys():
            raise UnsupportedError(f"it uses {min(unknown)!r}, and may need a newer dnnlpy")
        return self._make(**{name: check(given[name]) for name, check in self.fields.items()})

    def parts(self, obj: Any) -> dict[str, Any]:
        """Its other fields must have their defaults, since the file has no place for them."""
        if dataclasses.is_dataclass(obj):
            defaults = {each.name: each.default for each in dataclasses.fields(obj)}
        else:
            defaults = {name: obj._field_defaults.get(name, ...) for name in obj._fields}
        for name in defaults.keys() - self.fields.keys():
            if getattr(obj, name) != defaults[name]:
                raise UnsupportedError(f"{self.kind.__name__} with this {name} cannot be saved")
        return {name: getattr(obj, name) for name in self.fields}


RECORDS: dict[type, Record] = {}


def plain(value: Any) -> Any:
    """For a field that its class checks."""
    return value


def flag(value: Any) -> bool:
    return typed(bool, value)


def number(value: Any) -> Any:
    """It may be free."""
    return value if sizes.is_free(value) or type(value) is int else real(value)


def factor(value: Any) -> float:
    return float(number(value))


def whole(low: int = 0, high: int = MAX_EXTENT, *, may_be_free: bool = False) -> Check:
    def check(value: Any) -> Any:
        if type(value) is bool or not isinstance(value, int) or not low <= value <= high:
            raise ValueError(f"it has {reprlib.repr(value)} in place of one of {low} to {high}")
        return value if may_be_free else int(value)

    return check


def choice(*names: Any) -> Check:
    table = {name: name for name in names}
    return lambda value: item(table, value)


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def several(check: Check) -> Check:
    return lambda values: tuple(map(check, typed(list, values)))


def row(*checks: Check) -> Check:
    return lambda values: tuple(f(x) for f, x in zip(checks, typed(list, values), strict=True))


def dtype(name: Any) -> types.DType:
    found = item(TYPES, name)
    types.require("an array", found, types.NUMERIC)
    return found


extent = whole(may_be_free=True)
offset = whole(-MAX_EXTENT, may_be_free=True)
shape = several(extent)
axis = whole(0, 63)


def _step(op: str, operands: tuple[str, ...], alpha: float, beta: float) -> Step:
    if item(OPERANDS, op) != len(operands):
        raise ValueError(f"its step {op} has {len(operands)} operands")
    return Step(op, operands, alpha, beta)


_STEP = Record(Step, _step, op=text, operands=several(text), alpha=factor, beta=factor)


def chain(given: Any) -> tuple[Step, ...]:
    steps: tuple[Step, ...] = several(_STEP)(given)
    for place, step in enumerate(steps):
        for name in step.operands:
            is_earlier = re.fullmatch("@[0-9]{1,4}", name) and int(name[1:]) <= place
            if not (is_earlier or re.fullmatch(OPERAND, name)):
                raise ValueError(f"its step {step.op} reads {reprlib.repr(name)}")
    return steps


result = Record(Result, dtype=optional(dtype), layout=optional(choice("plain", "channels_last")))
window = Record(
    Window, Window.parse, stride=plain, padding=plain, dilation=plain, ceil_mode=plain,
    output_padding=plain, padding_mode=plain,
)  # fmt: skip
