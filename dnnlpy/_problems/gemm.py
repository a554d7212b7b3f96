"""Matrix products: from options and shapes to problems."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import types
from .arguments import MAX_BATCH_AXES
from .epilogue import PREVIOUS, Epilogue, Step, fuse, operand_views, zero_point_views
from .problem import Description, Gemm
from .result import Result
from .tensor import Spec, Tensor, broadcast_shape
from .types import DType


@dataclass(frozen=True)
class _ProductOptions:
    result: Result
    post_ops: tuple[Step, ...]

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "a", "weights": "b"}

    def arithmetic(
        self, inputs: Mapping[str, Tensor], first: tuple[Step, ...] = ()
    ) -> tuple[DType, Epilogue]:
        src = inputs["src"].dtype
        weights = inputs["weights"].dtype
        types.require("a", src, types.SOURCES)
        dtype = self.result.type(inputs, types.default_result(src, weights, "scale" in inputs))
        summed = types.sum_type(src, weights, dtype)
        return summed, fuse(inputs, self.post_ops, summed, dtype, first)


def _require_inner(a: Tensor, b: Tensor, inputs: Mapping[str, Tensor]) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a has shape {inputs['src'].shape} and b {inputs['weights'].shape}; a's "
            f"{a.shape[-1]} columns must match b's {b.shape[-2]} rows"
        )


@dataclass(frozen=True)
class Matmul(_ProductOptions):
    small_weights: bool = False  # as in `Gemm`
    algorithm: str = "direct"
    keeps_precision: bool = False  # even in a model whose layers multiply in bfloat16

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        a, b = inputs["src"], inputs["weights"]
        if not a.shape or not b.shape:
            raise ValueError(f"a has shape {a.shape} and b {b.shape}; neither may be a scalar")
        is_row, is_column = len(a.shape) == 1, len(b.shape) == 1
        a, b = a.insert_axes(0) if is_row else a, b.insert_axes(1) if is_column else b
        _require_inner(a, b, inputs)
        if (axes := max(len(a.shape), len(b.shape)) - 2) > MAX_BATCH_AXES:
            raise ValueError(f"a and b have {axes} batch axes, over the limit of {MAX_BATCH_AXES}")
        try:
            batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(
                f"a has shape {a.shape} and b {b.shape}; their batch axes must broadcast"
            ) from None
        (m, k), n = a.shape[-2:], b.shape[-1]
        shape = batch + (m,) * (not is_row) + (n,) * (not is_column)
        inserted = (len(batch),) * is_row + (len(batch) + 1,) * is_column
        summed, epilogue = self.arithmetic(inputs)
        operands = operand_views(epilogue, inputs, shape, channel_axis=len(shape) - 1)
        views = {name: view.insert_axes(*inserted) for name, view in operands.items()}
        views |= zero_point_views(inputs, k, n)
        views["src"] = a.broadcast((*batch, m, k), "a")
        views["weights"] = b.broadcast((*batch, k, n), "b")
        problem = Gemm(batch, m, n, k, None, summed, epilogue, self.small_weights, self.algorithm)
        results = {"dst": Spec(shape, epilogue.dst_type)}
        return Description(problem, views, results, {"dst": lambda t: t.insert_axes(*inserted)})


@dataclass(frozen=True)
class Brgemm(_ProductOptions):
    alpha: float
    beta: float

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        views, counts = {}, []
        for name, label in (("src", "a"), ("weights", "b")):
            views[name] = picker = inputs[name]
            if len(picker.shape) != 3:
                raise ValueError(
                    f"{label} has shape {picker.shape}; it must be a 3D array or a list of matrices"
                )
            if f"{name}_offsets" in inputs:
                views[f"{name}_offsets"] = picker = inputs[f"{name}_offsets"]
            counts.append(picker.shape[0])
        if counts[0] != counts[1]:
            raise ValueError(f"a gives {counts[0]} matrices and b {counts[1]}; they must pair up")
        _require_inner(views["src"], views["weights"], inputs)
        (m, k), n = views["src"].shape[1:], views["weights"].shape[2]
        summed, epilogue = self.arithmetic(inputs, self._blend())
        views |= zero_point_views(inputs, k, n)
        views |= operand_views(epilogue, inputs, (m, n), channel_axis=1)
        problem = Gemm((), m, n, k, counts[0] if k else 0, summed, epilogue)
        return Description(problem, views, {"dst": Spec((m, n), epilogue.dst_type)})

    def _blend(self) -> tuple[Step, ...]:
        scale = () if self.alpha == 1 else (Step("linear", (), self.alpha, -0.0),)
        if self.beta == 0:
            return scale
        return (
            *scale,
            Step("add", (PREVIOUS,)) if self.beta == 1 else Step("sum", (PREVIOUS,), self.beta),
        )
