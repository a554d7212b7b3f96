"""Statements, and the kernel that holds them."""

from __future__ import annotations

from dataclasses import dataclass

from ._expr import Buffer, Expr, IrNode, Var


class Stmt(IrNode):
    """A statement. It is immutable, like an expression."""


@dataclass(frozen=True)
class Block(Stmt):
    """A sequence, and the scope of what it declares. Passes find a group by its `label`."""

    body: tuple[Stmt, ...]
    label: str = ""


@dataclass(frozen=True)
class Let(Stmt):
    """Declares `var` for the rest of the enclosing block. No other statement declares it."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Assign(Stmt):
    """Gives a mutable variable a new value."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Allocate(Stmt):
    """Declares a private or local buffer, uninitialised, for the rest of the enclosing block."""

    buffer: Buffer


@dataclass(frozen=True)
class Store(Stmt):
    """Lane i goes to `buffer[index + i * stride]` where `mask` holds, as in `Load`."""

    buffer: Buffer
    index: Expr
    stride: Expr
    mask: Expr
    value: Expr


@dataclass(frozen=True)
class Evaluate(Stmt):
    """Makes a call for its effect: a barrier, a prefetch."""

    value: Expr


@dataclass(frozen=True)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = Block(())


@dataclass(frozen=True)
class For(Stmt):
    """`var` runs from `start` to below `stop`. The body must not change `stop` or `step` (> 0).

    `unroll` is the number of copies of the body that each iteration should hold.
    """

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Block
    unroll: int = 1


@dataclass(frozen=True)
class While(Stmt):
    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Kernel:
    """A whole kernel. Its arguments are the `buffers`, then one structure of all `scalars`."""

    name: str
    buffers: tuple[Buffer, ...]
    scalars: tuple[Var, ...]
    body: Block
    work_group: tuple[int, int, int] = (1, 1, 1)
    sub_group: int = 0  # the required sub-group size, if any
    doubles_registers: bool = False  # an Intel GPU runs half as many threads, with twice as many
    vector_lanes: int = 0  # if not 0, it is vectorised already and the compiler must not do so
    # If set, buffers are passed as addresses in the structure. The CPU runtime looks up every
    # pointer argument at every launch, which doubles the cost of launching.
    takes_addresses: bool = False
    reserved_regs: int = 0  # registers that its innermost loops need for themselves
    libraries: tuple[str, ...] = ()  # files of `kernels/` whose functions it calls

    def __str__(self) -> str:
        parameters = ", ".join([*(b.name for b in self.buffers), *(v.name for v in self.scalars)])
        return str(Block(self.body.body, f"{self.name}({parameters})"))
