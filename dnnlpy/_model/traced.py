"""The arrays that a traced function works on. What is done to them is written into a graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from .._graph import ops
from .._graph.evaluate import data_of
from .._graph.graph import Value, constant, node_of, scalar
from .._graph.quantized import Matrix
from .._graph.resampling import tables_by
from .._primitives import arrays, dispatch
from .._primitives.quantized_weights import QuantizedWeights
from .._problems import arguments, types
from .._problems.epilogue import PREVIOUS
from .._problems.packing import is_packed
from .._problems.problem import Operation
from .._problems.resize import AxisRule
from .._problems.types import BOOL, FLOATS, DType

_ON_BOOLEANS = {"add": "max", "bit_or": "max", "bit_and": "mul", "bit_xor": "ne"}
_KEY_ELEMENTS = 64


class Trace:
    """Turns arrays from outside into constants, which are copies."""

    def __init__(self, earlier: "Trace | None") -> None:
        # By shape, type and first bytes. A copy that the trace before made is packed already.
        self._copies: dict[tuple[Any, ...], list[Value]] = {}
        self._earlier = earlier._copies if earlier else {}

    def value(self, name: str, obj: Any, read: Callable[[str, Any], Any] = arrays.view) -> Value:
        if isinstance(obj, Traced):
            if obj._trace is not self:
                raise ValueError(f"{name} was kept from another trace of a compiled function")
            return obj._value
        array = np.asarray(read(name, obj))
        types.require(name, array.dtype, types.STORED)
        key = (array.shape, array.dtype, array.flat[:_KEY_ELEMENTS].tobytes())
        copies = self._copies.setdefault(key, [])
        alike = (*copies, *self._earlier.get(key, ()))
        known = next((each for each in alike if _same_bits(data_of(each), array)), None)
        known = known or constant(array if is_packed(array) else np.array(array, order="C"))
        copies += [known] * (known not in copies)
        return known


def _same_bits(a: NDArray[Any], b: NDArray[Any]) -> bool:
    bits = f"u{a.dtype.itemsize}"
    return a is b or (a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits)))


def _binary(op: str, ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., "Traced"]:
    def method(self: "Traced", other: Any) -> "Traced":
        # As in NumPy, a number adapts to the array's type.
        is_number = type(other) in (int, float) or sizes.is_free(other)
        pair = [self._value, other if is_number else self._trace.value("an operand", other)]
        pair = pair[::-1] if is_reflected else pair
        kinds = [each.dtype if isinstance(each, Value) else each.__class__ for each in pair]
        dtype = ufunc.resolve_dtypes((*kinds, None))[0]
        types.require("the result", dtype, types.STORED)
        if is_number and dtype.kind in "iu":
            if op in ops.COMPARISONS:  # NumPy compares with a number that the type does not hold
                dtype = types.S64
            if op == "power" and not is_reflected and other < 0:
                raise ValueError("an integer cannot be raised to a negative power")
        a, b = (ops.cast(v, dtype) if isinstance(v, Value) else scalar(v, dtype) for v in pair)
        return self._like(ops.step(_ON_BOOLEANS.get(op, op) if dtype == BOOL else op, a, b))

    return method


def _arithmetic(op: str, ufunc: np.ufunc) -> tuple[Callable[..., "Traced"], ...]:
    return _binary(op, ufunc), _binary(op, ufunc, is_reflected=True)


class Traced(dispatch.Placeholder):
    """An argument of a function that `dnnlpy.compile` traces. Its operators are NumPy's."""

    __array_ufunc__ = None  # so that `array + traced` is left to this class

    def __init__(self, value: Value, trace: Trace) -> None:
        self._value = value
        self._trace = trace
        self.shape = value.shape
        self.dtype = value.dtype
        self.ndim = value.rank
        self.size = value.size

    def _like(self, value: Value) -> "Traced":
        return Traced(value, self._trace)

    def record(self, operation: Operation, named: Mapping[str, Any], out: Any) -> Any:
        reads_out = any(PREVIOUS in step.operands for step in getattr(operation, "post_ops", ()))
        if out is not None or reads_out or getattr(operation, "beta", 0) != 0:
            raise ValueError("a traced function cannot use out, nor a sum or a beta that reads it")
        inputs: dict[str, Value] = {}
        for name, obj in named.items():
            read: Any = arrays.readable if inputs else arrays.source
            read = arrays.stored if getattr(operation, "keeps_types", False) else read
            inputs[name] = self._trace.value(dispatch.label(name, operation.names), obj, read)
        node = node_of(operation, inputs)
        results = tuple(self._like(node.result(name)) for name in node.results)
        return results if len(results) > 1 else results[0]

    def tables(self, rules: Mapping[int, AxisRule]) -> dict[str, Any]:
        found = zip(("indices", "weights"), tables_by(self._value, rules), strict=True)
        return {
            f"{name}{a}": self._like(table) for name, each in found for a, table in each.items()
        }

    __add__, __radd__ = _arithmetic("add", np.add)
    __sub__, __rsub__ = _arithmetic("sub", np.subtract)
    __mul__, __rmul__ = _arithmetic("mul", np.multiply)
    __truediv__, __rtruediv__ = _arithmetic("div", np.divide)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_div", np.floor_divide)
    __mod__, __rmod__ = _arithmetic("mod", np.remainder)
    __pow__, __rpow__ = _arithmetic("power", np.power)
    __and__, __rand__ = _arithmetic("bit_and", np.bitwise_and)
    __or__, __ror__ = _arithmetic("bit_or", np.bitwise_or)
    __xor__, __rxor__ = _arithmetic("bit_xor", np.bitwise_xor)
    __lt__ = _binary("lt", np.less)
    __le__ = _binary("le", np.less_equal)
    __gt__ = _binary("gt", np.greater)
    __ge__ = _binary("ge", np.greater_equal)
    __eq__ = _binary("eq", np.equal)  # type: ignore[assignment]
    __ne__ = _binary("ne", np.not_equal)  # type: ignore[assignment]

    def __neg__(self) -> "Traced":
        np.negative.resolve_dtypes((self.dtype, None))  # refuses booleans
        return self._like(ops.step("neg", self._value))

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return self._like(ops.step("abs", self._value))

    def __invert__(self) -> Any:
        return self ^ ~np.zeros((), self.dtype)

    def __matmul__(self, other: Any) -> "Traced":
        if isinstance(other, QuantizedWeights):
            packed = {name: self._trace.value("b", each) for name, each in other._arrays.items()}
            return self._like(Matrix(other._packing, other.shape, packed).product(self._value))
        return self._product(self, other)

    def __rmatmul__(self, other: Any) -> "Traced":
        return self._product(other, self)

    def _product(self, *factors: Any) -> "Traced":
        a, b = (self._trace.value("a factor of @", each) for each in factors)
        dtype = a.dtype if a.dtype == b.dtype else np.result_type(a.dtype, b.dtype)
        types.require("the result of @", dtype, FLOATS)
        return self._like(ops.matmul(ops.cast(a, dtype), ops.cast(b, dtype)))

    def reshape(self, *shape: Any) -> "Traced":
        return self._like(ops.reshape(self._value, _integers("shape", shape)))

    def transpose(self, *axes: Any) -> "Traced":
        is_default = not axes or axes[0] is None
        order = range(self.ndim)[::-1] if is_default else _integers("axes", axes)
        return self._like(ops.transpose(self._value, order))

    @property
    def T(self) -> "Traced":
        return self.transpose()

    def astype(self, dtype: Any) -> "Traced":
        wanted: DType = types.parse(dtype, types.STORED)
        return self._like(ops.cast(self._value, wanted))

    def __getitem__(self, index: Any) -> "Traced":
        parts = list(index) if isinstance(index, tuple) else [index]
        for part in parts:
            is_basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not is_basic or isinstance(part, bool):
                raise TypeError(f"a traced array takes only basic slices, not {part!r}")
        taken = sum(part is not None and part is not ... for part in parts)
        dots = [i for i, part in enumerate(parts) if part is ...] or [len(parts)]
        if taken > self.ndim or len(dots) > 1:
            raise IndexError(f"the index {index!r} does not fit an array of shape {self.shape}")
        parts[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - taken)
        value, axis = self._value, 0
        for part in parts:
            before, after = value.shape[:axis], value.shape[axis:]
            if part is None:
                value = ops.reshape(value, (*before, 1, *after))
            elif isinstance(part, slice):
                value = ops.cut(value, axis, part)
            elif -after[0] <= part < after[0]:
                value = ops.cut(value, axis, slice(part, part + 1 or None))
                value, axis = ops.reshape(value, (*before, *after[1:])), axis - 1
            else:
                raise IndexError(f"index {part} is out of bounds for an axis of size {after[0]}")
            axis += 1
        return self._like(value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced scalar has no length")
        return int(self.shape[0])

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced array has no elements yet; use dnnlpy's functions on it")

    def __bool__(self) -> bool:
        raise TypeError("a traced array has no elements yet, so a function cannot branch on it")

    def __repr__(self) -> str:
        return f"<traced array {self._value}>"


def _integers(name: str, given: tuple[Any, ...]) -> list[int]:
    """Given one by one, or as one sequence."""
    values = given[0] if len(given) == 1 and arguments.is_sequence(given[0]) else given
    return [n if sizes.is_free(n) else arguments.integer(name, n) for n in values]
