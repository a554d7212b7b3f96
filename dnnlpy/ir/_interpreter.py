"""Runs IR without a device, as one work-item, and raises on any undefined behaviour."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems import types
from ._bounds import bounds
from ._expr import Address, Buffer, Call, Const, Expr, Load, Op, Var
from ._stmt import Allocate, Assign, Block, Evaluate, For, If, Let, Stmt, Store, While
from ._types import Scalar, Type

Lanes = NDArray[Any]  # every value is a vector, of one lane for a scalar

_DTYPES = types.BY_NAME | {"bool": np.bool_, "s16": np.int16, "u16": np.uint16}
_DTYPES |= {"u32": np.uint32, "s64": np.int64}
_LANEWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum,
    "max": np.maximum, "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "select": np.where,
    "broadcast": lambda value: value,
    "vector": lambda *parts: np.concatenate(parts),
    "shuffle": lambda value, *lanes: value[np.concatenate(lanes)],
    "bits": lambda mask: np.sum(mask << np.arange(mask.size)),
}  # fmt: skip


class UndefinedError(Exception):
    """The program did something that has no meaning on a device."""


class Interpreter:
    """`memory` holds the global buffers as 1D arrays, which stores change.

    `functions` answer calls. They are given lanes, or for an address the array from there on.
    """

    def __init__(
        self,
        arguments: Mapping[Var, Any],
        memory: Mapping[Buffer, Lanes],
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._scope: ChainMap[Var | Buffer, Lanes] = ChainMap()
        self._scope.update(memory.items())
        self._functions = functions or {}
        for var, value in arguments.items():
            self._declare(var, _typed(value, var.type))

    def run(self, stmt: Stmt) -> None:
        match stmt:
            case Block():
                self._block(stmt)
            case Let(var, value):
                self._declare(var, self.value(value))
            case Assign(var, value):
                self._find(var)[:] = self.value(value)
            case Allocate(buffer):
                self._scope[buffer] = np.zeros(buffer.size, _DTYPES[buffer.scalar.value])
            case Store(buffer, _, _, _, value):
                active, places = self._places(stmt, value.type.lanes)
                if active.any() or stmt.mask.type.lanes > 1:
                    self._find(buffer)[places] = self.value(value)[active]
            case Evaluate(value):
                self.value(value)
            case If(condition, then, otherwise):
                self._block(then if self.value(condition)[0] else otherwise)
            case For(var, start, stop, step, body):
                for turn in range(*(self.value(end)[0] for end in (start, stop, step))):
                    self._block(Block((Let(var, Const(turn, var.type)), body)))
            case While(condition, body):
                while self.value(condition)[0]:
                    self._block(body)

    def value(self, expr: Expr) -> Lanes:
        match expr:
            case Const(number):
                return _typed(number, expr.type)
            case Var():
                return self._find(expr).copy()
            case Op("select", (condition, a, b)) if condition.type.lanes == 1:
                return self.value(a if self.value(condition)[0] else b)
            case Op(_, args):
                operands = [self.value(arg) for arg in args]
                with np.errstate(all="ignore"):
                    return _typed(_operate(expr, *operands), expr.type)
            case Load(buffer):
                active, places = self._places(expr, expr.type.lanes)
                loaded = _typed(0, expr.type)
                loaded[active] = self._find(buffer)[places]
                return loaded
            case Address(buffer, index):
                return self._find(buffer)[self._inside(buffer, self.value(index))[0] :]
            case Call(name, args):
                result = self._functions[name](*map(self.value, args))
                return _typed(0 if result is None else result, expr.type)
        raise TypeError(f"{expr!r} is not an expression")

    def _block(self, block: Block) -> None:
        self._scope = self._scope.new_child()
        for stmt in block.body:
            self.run(stmt)
        self._scope = self._scope.parents

    def _declare(self, var: Var, value: Lanes) -> None:
        if var.type.scalar.is_integer:
            low, high = bounds(var)
            if value.min() < low or value.max() > high:
                raise UndefinedError(f"{var} is {value}, outside its range [{low}, {high}]")
        self._scope[var] = value

    def _find(self, thing: Var | Buffer) -> Lanes:
        try:
            return self._scope[thing]
        except KeyError:
            raise UndefinedError(f"{thing.name} is not in scope") from None

    def _places(self, access: Load | Store, lanes: int) -> tuple[Lanes, Lanes]:
        """Which lanes are active, and their elements."""
        active = np.broadcast_to(self.value(access.mask), lanes)
        if access.mask.type.lanes == 1 and not active[0]:
            return active, np.arange(0)
        places = self.value(access.index) + np.arange(lanes) * self.value(access.stride)
        return active, self._inside(access.buffer, places[active])

    def _inside(self, buffer: Buffer, places: Lanes) -> Lanes:
        size = self._find(buffer).size
        if ((places < 0) | (places >= size)).any():
            raise UndefinedError(f"{buffer.name} has {size} elements, and not {places}")
        return places


def _typed(value: Any, to: Type) -> Lanes:
    lanes = np.empty(to.lanes, _DTYPES[to.scalar.value])
    lanes[:] = value
    return lanes


def _operate(node: Op, *args: Lanes) -> Any:
    scalar, lanes = node.type
    match node.op:
        case "div" | "mod" if scalar.is_integer:
            if not args[1].all():
                raise UndefinedError(f"{node} divides by zero")
            remainder = np.fmod(*args)
            return remainder if node.op == "mod" else (args[0] - remainder) // args[1]
        case "fma":
            return [_fma(*lane) for lane in zip(*args, strict=True)]
        case "cast":
            return _saturated(args[0], scalar) if scalar.is_integer else args[0]
        case "bitcast":
            return args[0].view(_DTYPES[scalar.value])
        case "ramp":
            return args[0] + np.arange(lanes, dtype=args[0].dtype) * args[1]
        case "lanes":
            return args[0] >> np.arange(lanes) & 1
    return _LANEWISE[node.op](*args)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """Rounding to odd in float64 makes the later rounding to float32 act as the only one."""
    if not np.isfinite([a, b, c]).all() or not np.isfinite(rough := np.float64(a) * b + c):
        return np.float64(a) * b + c
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    nearest = np.float64(exact) if exact else rough  # a Fraction has no negative zero
    if a.dtype == np.float32 and Fraction(nearest) != exact and not nearest.view(np.int64) & 1:
        return np.nextafter(nearest, np.inf if exact > Fraction(nearest) else -np.inf)
    return nearest


def _saturated(value: Lanes, to: Scalar) -> list[int]:
    low, high = to.limits
    numbers = value.tolist() if value.dtype.kind in "biu" else value.astype(np.float64).tolist()
    return [round(min(max(number, low), high)) if number == number else 0 for number in numbers]
