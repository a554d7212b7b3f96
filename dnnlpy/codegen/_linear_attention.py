"""Linear attention for the CPU and the GPU. Each column of a state has a recurrence of its own."""

from typing import NamedTuple

from .._problems.linear_attention import LinearAttentionProblem
from ..ir import _dsl as ir
from ._epilogue import Access
from ._plan import Tensors, stride_values

_F32 = ir.Scalar.F32
_BY_COLUMNS = ("values", "past", "dst", "state", "states")


def accesses_of(tensors: Tensors) -> tuple[Access, ...]:
    return tuple(
        Access.of(name, tensor, len(tensor.shape) - 1)
        if name in _BY_COLUMNS
        else Access.general(name, tensor)
        for name, tensor in sorted(tensors.items())
    )


def values_of(problem: LinearAttentionProblem, tensors: Tensors) -> dict[str, float]:
    extents = zip(("heads", "tokens", "queries", "depth"), tensors["src"].shape[1:], strict=True)
    width = tensors["values"].shape[-1]
    return {**stride_values(tensors), **dict(extents), "width": width, "scale": problem.scale}


class Columns(NamedTuple):
    """Some neighbouring columns of one head's state, which are updated where the result lies."""

    k: ir.Builder
    accesses: tuple[Access, ...]
    head: list[ir.Expr]  # its places along the first two axes
    first: ir.Expr
    lanes: int = 1
    mask: ir.Expr = ir.TRUE

    def run(self) -> None:
        k = self.k
        with k.loop("row", k.argument("depth")) as row:
            self._store("state", self._load("past", row), row)
        with k.loop("token", k.argument("tokens")) as token:
            self._update(token)
            with k.loop("query", k.argument("queries")) as query:
                total = k.mutable("total", ir.Const(0, ir.Type(_F32, self.lanes)))
                with k.loop("row", k.argument("depth")) as row:
                    factor = self._load("src", token, query, row)
                    k.assign(total, ir.fma(factor, self._load("state", row), total))
                self._store("dst", total * k.argument("scale", _F32), token, query)

    def _update(self, token: ir.Expr) -> None:
        k, names = self.k, [access.name for access in self.accesses]

        def gated(row: ir.Expr) -> ir.Expr:
            state = self._load("state", row)
            return state * self._load("gates", token, row) if "gates" in names else state

        update = self._load("values", token)
        if "rates" in names:
            recalled = k.mutable("recalled", ir.Const(0, update.type))
            with k.loop("row", k.argument("depth")) as row:
                k.assign(recalled, ir.fma(self._load("keys", token, row), gated(row), recalled))
            update = k.let("update", self._load("rates", token) * (update - recalled))
        with k.loop("row", k.argument("depth")) as row:
            state = k.let("updated", ir.fma(self._load("keys", token, row), update, gated(row)))
            self._store("state", state, row)
            if "states" in names:
                self._store("states", state, token, row)

    def _find(self, name: str, places: tuple[ir.Expr, ...]) -> tuple[ir.Buffer, ir.Expr, ir.Expr]:
        buffer, strides = next(each for each in self.accesses if each.name == name).bind(self.k)
        column = [self.first] if name in _BY_COLUMNS else []
        return buffer, ir.dot([*self.head, *places, *column], strides), strides[-1]

    def _load(self, name: str, *places: ir.Expr) -> ir.Expr:
        buffer, at, stride = self._find(name, places)
        lanes, mask = (self.lanes, self.mask) if name in _BY_COLUMNS else (1, ir.TRUE)
        return self.k.let("loaded", ir.cast(ir.load(buffer, at, lanes, stride, mask), _F32))

    def _store(self, name: str, value: ir.Expr, *places: ir.Expr) -> None:
        buffer, at, stride = self._find(name, places)
        self.k.store(buffer, at, value, stride, self.mask)
