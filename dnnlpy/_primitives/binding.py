"""An operation bound to the geometry of one call's arrays: checked once, then run many times."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .. import _operations
from .. import _sizes as sizes
from .._problems.chain import ConvChainProblem
from .._problems.epilogue import PREVIOUS
from .._problems.problem import Conv, Gemm, Operation, Problem, Role
from .._problems.quantized import QuantizedGemm
from .._problems.tensor import Spec, Tensor, dense
from .._problems.types import F32
from ..codegen._schedule import Schedule
from ..codegen._target import VNNI_FEATURES, Target, cpu_features_for
from .arrays import require_room


@dataclass(frozen=True)
class Binding:
    problem: Problem
    tensors: dict[str, Tensor]  # the problem's views of its inputs and results
    results: dict[str, Spec]

    @property
    def is_empty(self) -> bool:
        return not any(self.tensors[name].size for name in self.results)

    @property
    def wanted_features(self) -> tuple[str, ...]:
        """The CPU's optional features that its products could use."""
        if isinstance(self.problem, QuantizedGemm):
            has_rows = not sizes.are_same(math.prod(self.problem.rows), 1)
            on_bytes = (*VNNI_FEATURES, "small_bytes", *["amx"] * has_rows)
            return on_bytes if self.problem.may_round else ()
        multiplies = not {Role.FACTOR, Role.WEIGHTS}.isdisjoint(self.problem.roles.values())
        features = cpu_features_for(self.tensors["src"].dtype) if multiplies else ()
        if isinstance(self.problem, Conv) and self.problem.algorithm == "fast":
            return (*features, *VNNI_FEATURES)  # for Winograd's 16-bit pairs
        return (*features, "amx_parts") if self._may_split_floats else features

    @property
    def _may_split_floats(self) -> bool:
        """Whether AMX could gain on its float32. The first such layer has to wait for a check."""
        problem = self.problem
        layers = problem.layers if isinstance(problem, ConvChainProblem) else (problem,)
        if not any(isinstance(layer, Conv | Gemm) and layer.admits_parts for layer in layers):
            return False
        weights = (name for name, role in problem.roles.items() if role is Role.WEIGHTS)
        return any(self.tensors[name].dtype == F32 for name in weights)

    def schedule(self, target: Target, reused: bool) -> Schedule:
        problem = self.problem
        if isinstance(problem, Conv) and problem.batch == 0:  # an object keeps it for other batches
            problem = replace(problem, batch=1)
        return _operations.schedule(problem, self.tensors, target, reused)


def bind(operation: Operation, inputs: Mapping[str, Tensor], outs: list[Tensor]) -> Binding:
    description = operation.describe({**inputs, PREVIOUS: outs[0]} if outs else inputs)
    problem = description.problem
    results = description.results
    if outs:
        _check_outs(outs, list(results.values()))
    else:
        for spec in results.values():
            require_room(spec)
    tensors = dict(description.inputs)
    for name, view in zip(results, outs or map(dense, results.values()), strict=True):
        tensors[name] = description.result_view(name, view)
    if problem.reads_result:
        tensors[PREVIOUS] = tensors["dst"]
    return Binding(problem, tensors, results)


def _check_outs(outs: list[Tensor], specs: list[Spec]) -> None:
    if len(outs) != len(specs):
        wanted = "one array" if len(specs) == 1 else "a pair of arrays"
        raise ValueError(f"out must be {wanted}, one for each result; it holds {len(outs)}")
    for out, spec in zip(outs, specs, strict=True):
        if out.shape != spec.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has {spec.shape}")
        if out.dtype != spec.dtype:
            raise TypeError(f"out has type {out.dtype}, but the result has {spec.dtype}")
        if out.overlaps_itself():
            raise ValueError(f"out overlaps itself: shape {out.shape}, strides {out.strides}")
