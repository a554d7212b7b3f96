"""All that a generator needs to write IR: `from ..ir import _dsl as ir`."""

from ._builder import Builder, scoped
from ._expr import FALSE, TRUE, Buffer, Const, Expr, Value, Var
from ._ops import (
    address,
    all_of,
    bitcast,
    broadcast,
    call,
    cast,
    ceil_div,
    dot,
    equal,
    fma,
    index,
    load,
    maximum,
    minimum,
    ramp,
    select,
    shuffle,
    to_bits,
    unequal,
    vector,
)
from ._pipeline import MASK_GROUP
from ._stmt import Kernel
from ._types import Scalar, Type

__all__ = [
    "FALSE", "MASK_GROUP", "TRUE", "Buffer", "Builder", "Const", "Expr", "Kernel", "Scalar", "Type",
    "Value", "Var", "address", "all_of", "bitcast", "broadcast", "call", "cast", "ceil_div", "dot",
    "equal", "fma", "index", "load", "maximum", "minimum", "ramp", "scoped", "select", "shuffle",
    "to_bits", "unequal", "vector",
]  # fmt: skip
