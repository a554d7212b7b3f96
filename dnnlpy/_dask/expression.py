"""Our tasks as a node of Dask's query planner, which has no public way to add one."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array
import dask.base
from dask.array._array_expr._expr import ArrayExpr


def planned_array(
    label: str, token: str, write: Callable[..., Any], inputs: Sequence[Any], chunks: Any, meta: Any
) -> Any:
    array_type: Any = dask.array.Array
    node_type: Any = _WrittenTasks
    return array_type(node_type(label, token, write, chunks, meta, *(a.expr for a in inputs)))


class _WrittenTasks(ArrayExpr):
    """The inputs follow the parameters. The planner may replace them, which renames this node."""

    _parameters = ["label", "token", "write", "chunks", "meta"]  # noqa: RUF012
    operand: Callable[[str], Any]

    @property
    def _meta(self) -> Any:
        return self.operand("meta")

    @property
    def _funcname(self) -> str:
        return str(self.operand("label"))

    def __dask_tokenize__(self) -> Any:
        tokenize: Any = dask.base.tokenize
        return tokenize(self.operand("token"), self._input_names())

    def _input_names(self) -> list[str]:
        return [operand._name for operand in self.operands[len(self._parameters) :]]

    def _layer(self) -> Any:
        return self.operand("write")(self._name, *self._input_names())
