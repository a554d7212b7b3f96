"""IR as text for people to read."""

from collections import Counter
from collections.abc import Iterator

from ._expr import Address, Buffer, Call, Const, Expr, IrNode, Load, Op, Var
from ._stmt import Allocate, Assign, Block, Evaluate, For, If, Let, Stmt, Store, While
from ._types import Scalar

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip


def text(node: IrNode) -> str:
    if isinstance(node, Expr):
        return _Printer().expr(node)
    assert isinstance(node, Stmt)
    return "\n".join(_Printer().lines(node))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._uses: Counter[str] = Counter()

    def lines(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Block(body, ""):
                for inner in body:
                    yield from self.lines(inner)
            case Block(body, label):
                yield from self._nested(label, Block(body))
            case Let(var, value):
                keyword = "var" if var.mutable else "let"
                yield f"{keyword} {self._name(var)}: {var.type} = {self.expr(value)}"
            case Assign(var, value):
                yield f"{self._name(var)} = {self.expr(value)}"
            case Allocate(buffer):
                yield f"{buffer.space} {self._name(buffer)}: {buffer.scalar.value}[{buffer.size}]"
            case Store(buffer, index, stride, mask, value):
                place = self._access(buffer, index, stride, mask, value.type.lanes)
                yield f"{place} = {self.expr(value)}"
            case Evaluate(value):
                yield self.expr(value)
            case If(condition, then, otherwise):
                yield from self._nested(f"if {self.expr(condition)}", then)
                if otherwise.body:
                    yield from self._nested("else", otherwise)
            case For(var, start, stop, step, body, unroll):
                head = f"for {self._name(var)} in range({self._list(start, stop, step)})"
                yield from self._nested(head + f" unroll {unroll}" * (unroll > 1), body)
            case While(condition, body):
                yield from self._nested(f"while {self.expr(condition)}", body)

    def expr(self, expr: Expr) -> str:
        match expr:
            case Const(value, (scalar, lanes)):
                number = str(bool(value)).lower() if scalar is Scalar.BOOL else repr(value)
                return number if lanes == 1 else f"{expr.type}({number})"
            case Var():
                return self._name(expr)
            case Op(op, args) if op in _INFIX:
                return f" {_INFIX[op]} ".join(map(self._operand, args))
            case Op("cast" | "broadcast" | "vector", args):
                return f"{expr.type}({self._list(*args)})"
            case Op("bitcast" | "ramp" | "lanes" as op, args):
                return f"{op}<{expr.type}>({self._list(*args)})"
            case Op(name, args) | Call(name, args):
                return f"{name}({self._list(*args)})"
            case Load(buffer, index, stride, mask):
                return self._access(buffer, index, stride, mask, expr.type.lanes)
            case Address(buffer, index):
                return f"&{self._name(buffer)}[{self.expr(index)}]"
        raise TypeError(f"{expr!r} is not an expression")

    def _nested(self, head: str, body: Block) -> Iterator[str]:
        yield f"{head}:"
        yield from ("    " + line for line in self.lines(body))

    def _operand(self, expr: Expr) -> str:
        infix = isinstance(expr, Op) and expr.op in _INFIX
        return f"({self.expr(expr)})" if infix else self.expr(expr)

    def _list(self, *exprs: Expr) -> str:
        return ", ".join(map(self.expr, exprs))

    def _access(self, buffer: Buffer, index: Expr, stride: Expr, mask: Expr, lanes: int) -> str:
        options = {"lanes": str(lanes), "stride": self.expr(stride), "if": self.expr(mask)}
        unusual = (
            f", {key} {value}" for key, value in options.items() if value not in ("1", "true")
        )
        return f"{self._name(buffer)}[{self.expr(index)}{''.join(unusual)}]"

    def _name(self, thing: Var | Buffer) -> str:
        """Variables and buffers that share a name are printed as `x`, `x.1` and so on."""
        if thing not in self._names:
            earlier = self._uses[thing.name]
            self._names[thing] = f"{thing.name}.{earlier}" if earlier else thing.name
            self._uses[thing.name] += 1
        return self._names[thing]
