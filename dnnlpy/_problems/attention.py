"""Scaled dot-product attention: from options and shapes to its problem."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .epilogue import Chain, Epilogue, fuse, operand_views
from .problem import Description, Problem, Role
from .result import Result
from .tensor import Spec, Tensor, broadcast_shape
from .types import BOOL, F32, F64, FLOATS, S32, DType

FOR_EACH_HEAD = {"offsets": (S32,), "lengths": (S32,), "sinks": FLOATS}  # with their types


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """`softmax(scale * src @ keys.T + mask) @ values`, for each matrix of a batch.

    "src" is (*batch, queries, depth), "keys" (*batch, keys, depth), "values" (*batch, keys, width)
    and "dst" (*batch, queries, width). The optional "mask" is (*batch, queries, keys). A boolean
    one replaces the score by `hidden_score` where it is false. `is_causal` replaces it by -inf for
    each key past the query's position, and a `window` for all but so many keys up to that position.
    A `soft_cap` first turns each score into `soft_cap * tanh(score / soft_cap)`. Either may be 0.

    These optional inputs are (*batch, 1, 1). Query `i` has the position `i + offsets`. Keys from
    number `lengths` on are not read. `sinks` is the score of one more key, whose value is 0.

    A row's softmax is undefined if all its scores are -inf, or one is NaN or +inf. Its weights are
    then NaN if `undefined_rows` is "nan", and 0 if it is "zero". With "masked_zero" they are 0 in
    the first case and NaN in the others, as in PyTorch.
    """

    batch: tuple[int, ...]
    queries: int
    keys: int
    depth: int
    width: int
    scale: float
    is_causal: bool
    undefined_rows: str
    hidden_score: float
    sum_type: DType
    epilogue: Epilogue
    window: int = 0
    soft_cap: float = 0.0

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"keys": Role.FACTOR, "values": Role.FACTOR}

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.batch) * self.queries * self.keys * (self.depth + self.width)


@dataclass(frozen=True)
class Attention:
    result: Result
    post_ops: Chain
    scale: float
    is_causal: bool
    undefined_rows: str = "masked_zero"
    hidden_score: float = -math.inf
    window: int = 0
    soft_cap: float = 0.0

    keeps_types = True  # a boolean mask must not become one that is added

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "q", "keys": "k", "values": "v"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        q, k, v = (inputs[name] for name in self.names)

        def misfit(rule: str) -> ValueError:
            return ValueError(f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; {rule}")

        for name, label in self.names.items():
            types.require(label, inputs[name].dtype, FLOATS)
        if min(len(each.shape) for each in (q, k, v)) < 2:
            raise misfit("each must have at least two axes")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise misfit("k must have as many columns as q, and as many rows as v")
        try:
            batch = broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        except ValueError:
            raise misfit("their batch axes must broadcast") from None
        queries, depth = q.shape[-2:]
        keys, width = v.shape[-2:]
        views = {
            name: inputs[name].broadcast((*batch, *inputs[name].shape[-2:]), label)
            for name, label in self.names.items()
        }
        if "mask" in inputs:
            types.require("mask", inputs["mask"].dtype, (BOOL, *FLOATS))
            views["mask"] = inputs["mask"].broadcast((*batch, queries, keys), "mask")
        for name, allowed in FOR_EACH_HEAD.items():
            if name in inputs:
                types.require(name, inputs[name].dtype, allowed)
                views[name] = inputs[name].broadcast((*batch, 1, 1), name)
        shape = (*batch, queries, width)
        summed = F64 if q.dtype == F64 else F32
        epilogue = fuse(inputs, self.post_ops, summed, self.result.type(inputs, q.dtype))
        views |= operand_views(epilogue, inputs, shape, channel_axis=len(shape) - 1)
        problem = AttentionProblem(
            batch, queries, keys, depth, width, self.scale, self.is_causal, self.undefined_rows,
            self.hidden_score, summed, epilogue, self.window, self.soft_cap,
        )  # fmt: skip
        return Description(problem, views, {"dst": Spec(shape, epilogue.dst_type)})
