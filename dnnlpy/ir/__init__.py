"""The intermediate representation of kernels, and its passes."""

from ._hoist_exprs import hoist_exprs
from ._hoist_masks import hoist_send_masks

__all__ = ["hoist_exprs", "hoist_send_masks"]
