"""Writes a kernel statement by statement, so that a generator reads like the code it emits."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeVar

from ._bounds import bounds, variable_for
from ._expr import TRUE, Buffer, Const, Expr, Value, Var
from ._ops import broadcast, call, checked_mask, index, unify
from ._stmt import Allocate, Assign, Block, Evaluate, For, If, Kernel, Let, Stmt, Store, While
from ._types import Scalar, Type

_T = TypeVar("_T")


def scoped(scope: str, named: Mapping[str, _T]) -> dict[str, _T]:
    """The same items, under the names that `Builder.scope(scope)` gives to them."""
    return {f"{scope}_{name}": item for name, item in named.items()}


class Builder:
    """Buffers and arguments are declared by their first use, and found again by name."""

    def __init__(self, name: str, index_type: Scalar = Scalar.S64) -> None:
        self.name = name
        self.index_type = Type(index_type)
        self._buffers: dict[str, Buffer] = {}
        self._scalars: dict[str, Var] = {}
        self._blocks: list[list[Stmt]] = [[]]  # those that are open, the innermost last
        self._prefix = ""

    def scope(self, name: str) -> "Builder":
        """A builder for one stage of this kernel, with buffers and arguments of its own.

        It writes its statements where this one does. Its argument "x" is the kernel's `name_x`.
        """
        stage = copy.copy(self)
        stage._prefix = f"{self._prefix}{name}_"
        return stage

    def buffer(self, name: str, scalar: Scalar) -> Buffer:
        name = self._prefix + name
        return self._buffers.setdefault(name, Buffer(name, scalar))

    def argument(self, name: str, scalar: Scalar | None = None, low: int | None = None) -> Var:
        name = self._prefix + name
        declared = Type(scalar) if scalar else self.index_type
        return self._scalars.setdefault(name, Var(name, declared, low))

    def arguments(self, name: str, count: int, low: int | None = None) -> list[Expr]:
        """The index arguments `name0`, `name1` and so on."""
        return [self.argument(f"{name}{i}", low=low) for i in range(count)]

    def allocate(
        self, name: str, scalar: Scalar, size: int, space: Literal["private", "local"] = "private"
    ) -> Buffer:
        """Local memory belongs to the whole kernel, and private memory to the current block."""
        buffer = Buffer(name, scalar, space, size)
        self._blocks[0 if space == "local" else -1].append(Allocate(buffer))
        return buffer

    def let(self, name: str, value: Value) -> Expr:
        """The value as it is now. It gets a name unless it is a constant or has one."""
        value = self._typed(value)
        if isinstance(value, Const) or (isinstance(value, Var) and not value.mutable):
            return value
        var = variable_for(name, value)
        self._add(Let(var, value))
        return var

    def mutable(self, name: str, value: Value) -> Var:
        value = self._typed(value)
        var = Var(name, value.type, mutable=True)
        self._add(Let(var, value))
        return var

    def assign(self, var: Var, value: Value) -> None:
        value = unify(var, value)[1]
        if not var.mutable or value.type != var.type:
            raise TypeError(f"{value.type} cannot be assigned to {var}")
        self._add(Assign(var, value))

    def store(
        self, buffer: Buffer, at: Value, value: Expr, stride: Value = 1, mask: Expr = TRUE
    ) -> None:
        if value.type.scalar is not buffer.scalar:
            raise TypeError(f"{value.type} cannot be stored in {buffer}")
        value = broadcast(value, max(value.type.lanes, mask.type.lanes))
        mask = checked_mask(mask, value.type.lanes)
        self._add(Store(buffer, index(at), index(stride), mask, value))

    def run(self, name: str, *args: Expr) -> None:
        """Calls a function for its effect."""
        self._add(Evaluate(call(name, *args, returns=self.index_type, pure=False)))

    @contextmanager
    def loop(
        self, name: str, stop: Value, start: Value = 0, step: Value = 1, unroll: int = 1
    ) -> Iterator[Expr]:
        first, end, stride = unify(*(self.let(f"{name}_bound", v) for v in (start, stop, step)))
        low = bounds(first)[0]
        var = Var(name, first.type, low, max(bounds(end)[1] - 1, low))
        with self._block() as body:
            yield var
        self._add(For(var, first, end, stride, Block(tuple(body)), unroll))

    @contextmanager
    def loops(self, name: str, stops: Sequence[Value]) -> Iterator[list[Expr]]:
        """Nested loops from 0, the last innermost."""
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(f"{name}{i}", n)) for i, n in enumerate(stops)]

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self._add(While(condition, Block(tuple(body))))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self._add(If(checked_mask(condition, 1), Block(tuple(body))))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before."""
        branch = self._blocks[-1].pop()
        if not isinstance(branch, If):
            raise TypeError("`otherwise` must follow `when`")
        with self._block() as body:
            yield
        self._add(replace(branch, otherwise=Block(tuple(body))))

    @contextmanager
    def group(self, label: str) -> Iterator[None]:
        with self._block() as body:
            yield
        self._add(Block(tuple(body), label))

    def finish(self, **attributes: Any) -> Kernel:
        """The kernel, with these further fields of `Kernel`."""
        (body,) = self._blocks
        # Widest first, so that host and device lay the structure out alike.
        scalars = sorted(self._scalars.values(), key=lambda var: -var.type.size)
        buffers = tuple(self._buffers.values())
        return Kernel(self.name, buffers, tuple(scalars), Block(tuple(body)), **attributes)

    def _typed(self, value: Value) -> Expr:
        return value if isinstance(value, Expr) else Const(value, self.index_type)

    def _add(self, stmt: Stmt) -> None:
        self._blocks[-1].append(stmt)

    @contextmanager
    def _block(self) -> Iterator[list[Stmt]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()
