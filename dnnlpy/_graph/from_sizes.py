"""Shape arithmetic: small arrays whose elements stay expressions in the free sizes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._problems.concat import Concat
from .._problems.elementwise import Elementwise
from .._problems.gather import Gather
from .._problems.reduce import Reduce
from .._problems.scatter import Scatter
from .._problems.types import BOOL, F32, F64, DType
from .tables import Elements
from .views import View


def _truncated_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else a // b if (a >= 0) == (b > 0) else -(-a // b)


_ANY_STEPS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": abs,
    "square": lambda a: a * a,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "eq": sizes.equal,
    "ne": lambda a, b: 1 - sizes.equal(a, b),
    "lt": sizes.less,
    "gt": lambda a, b: sizes.less(b, a),
    "ge": lambda a, b: 1 - sizes.less(a, b),
    "le": lambda a, b: 1 - sizes.less(b, a),
}
_INTEGER_STEPS: dict[str, Callable[..., Any]] = _ANY_STEPS | {
    "div": _truncated_quotient,
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b if b else 0,
    "floor_div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "select": lambda a, b, condition: sizes.choose(condition, a, b),
}
_FLOAT_STEPS = _ANY_STEPS | {"div": lambda a, b: a / b}
_REDUCTIONS: dict[str, Callable[[Elements], Any]] = {
    "sum": sum,
    "prod": math.prod,
    "min": lambda elements: sizes.minimum(*elements),
    "max": lambda elements: sizes.maximum(*elements),
}


def folded(
    operation: Any,
    inputs: Mapping[str, NDArray[np.intp]],
    elements: Elements,
    src_type: DType,
    dtype: DType,
) -> Elements | None:
    """The elements of a small result, if it is arithmetic that sizes can do exactly.

    Each input is given as the places of its own elements among `elements`. So a model's shape
    arithmetic becomes expressions, and a reshape by its result pins no size.
    """
    src = inputs["src"]
    if isinstance(operation, View):
        return [elements[i] for i in operation.of_array(src).flat]
    if isinstance(operation, Gather) and not operation.elements:
        picks = np.array([int(elements[i]) for i in inputs["indices"].flat], np.intp)
        extent = src.shape[operation.axis]
        if np.any((picks < -extent * operation.negative) | (picks >= extent)):
            return None
        return [elements[i] for i in src.take(picks, operation.axis).flat]
    if isinstance(operation, Scatter) and operation.reduction == "none":
        return _scattered(operation.axis, inputs, elements)
    is_finite = all(sizes.is_free(x) or math.isfinite(x) for x in elements)
    if not is_finite or not all(
        each in (F32, F64) or each.kind in "iub" for each in (src_type, dtype)
    ):
        return None
    found = None
    if isinstance(operation, Elementwise):
        found = _mapped(operation, inputs, elements, src_type)
    elif isinstance(operation, Concat) and not operation.post_ops:
        found = [elements[i] for i in np.concatenate(list(inputs.values()), operation.axis).flat]
    elif isinstance(operation, Reduce) and src.ndim == len(operation.axes) == 1 and src.size:
        reduce = (
            None if operation.pre_ops or operation.post_ops else _REDUCTIONS.get(operation.kind)
        )
        found = [reduce([elements[i] for i in src])] if reduce else None
    return found and _converted(found, dtype)


def _scattered(axis: int, inputs: Mapping[str, NDArray[np.intp]], elements: Elements) -> Elements:
    """Exporters write `shape[2] = n` so. The indices are constants, and have been checked."""
    places, updates = inputs["src"].copy(), inputs["updates"]
    for at in np.ndindex(updates.shape):
        picks = (elements[i] for i in inputs["indices"][at])
        places[(*at[:axis], *picks, *at[axis + 1 :])] = updates[at]
    return [elements[i] for i in places.flat]


def _mapped(
    operation: Elementwise, inputs: Mapping[str, NDArray[np.intp]], elements: Elements, src: DType
) -> Elements | None:
    is_float = src.kind == "f"
    if not operation.post_ops:
        rounds = is_float and not operation.wraps and operation.result.dtype not in (F32, F64)
        return None if rounds else [elements[i] for i in inputs["src"].flat]
    step, *others = operation.post_ops
    function = (_FLOAT_STEPS if is_float else _INTEGER_STEPS).get(step.op)
    if function is None or others or operation.result.dtype not in (src, BOOL):
        return None
    places = np.broadcast(*(inputs[name] for name in ("src", *step.operands)))
    rows = [[elements[i] for i in row] for row in places]
    if not is_float and any(isinstance(x, float) for row in rows for x in row):
        return None
    if is_float and step.op == "div" and not all(divisor for _, divisor in rows):
        return None
    return [function(*row) for row in rows]


def _converted(elements: Elements, dtype: DType) -> Elements | None:
    """None where the type does not hold them."""
    if dtype == BOOL:
        return [1 - sizes.equal(x, 0) for x in elements]
    if dtype.kind == "f":
        return [sizes.to_float32(x) if dtype == F32 else x * 1.0 for x in elements]
    limits = np.iinfo(dtype)
    whole = [math.trunc(x) if isinstance(x, float) else x for x in elements]
    return whole if all(limits.min <= x <= limits.max for x in whole) else None
