"""The intermediate representation of kernels, and its passes."""

from . import _expr, _ops, _printer
from ._hoist_exprs import hoist_exprs
from ._hoist_masks import hoist_send_masks

__all__ = ["hoist_exprs", "hoist_send_masks"]

# The simplifying constructors and the printer import the nodes, so the nodes cannot import them.
# They are attached here, which runs before any module of this package can be used.
_expr.Expr._apply = _ops.apply
_expr.IrNode._print = _printer.text
