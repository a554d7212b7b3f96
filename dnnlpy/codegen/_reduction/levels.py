"""Plans a reduction's launches: levels of states, and then the results."""

import abc
import math
from dataclasses import replace

from ..._problems.reduce import NORMALISING, Reduction
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._epilogue import Access, Fusion, parameter_values
from .._plan import Launch, Place, Plan, Tensors, Values, numbered, stride_values
from .._target import Target
from .._types import SCALARS
from .kernel import PROLOGUE, ReductionVariant
from .nest import Nest, indices_in_rows, one_for_each_row
from .statistics import FACTOR_COUNTS, Statistic


class ReductionPlanner(abc.ABC):
    """A generator's subclass decides how rows are cut, and launches its kernel.

    `sources` and `axes` are those of the level that is being planned.
    """

    def __init__(self, problem: Reduction, tensors: Tensors, target: Target, real: ir.Scalar):
        self.problem = problem
        self.tensors = tensors
        self.target = target
        self.statistic = Statistic(problem.kind, SCALARS[problem.value_type], real, merges=False)
        self.axes = problem.axes
        self.sources = {name: tensors[name] for name in ("src", *problem.prologue.operands)}
        if problem.kind.startswith("arg"):
            self.sources["index"] = indices_in_rows(tensors["src"], problem.axes)
        self.scratch: dict[str, int] = {}
        self._launches: list[Launch] = []
        self._places = {f"{PROLOGUE}_{name}": Place(name) for name in problem.prologue.operands}

    @abc.abstractmethod
    def axes_to_cut(self) -> tuple[int, ...] | None:
        """The axes that this level reduces to states, or None if it can finish the rows.

        The first level may leave out the source's innermost axis.
        """

    @abc.abstractmethod
    def lane_axis(self, nest: Nest, axes: tuple[int, ...]) -> int: ...

    @abc.abstractmethod
    def launch(self, variant: ReductionVariant, nest: Nest, values: Values) -> tuple[Launch, int]:
        """The launch, and the number of parts into which it cuts a row."""

    def plan(self) -> Plan:
        first_axes = axes = self.axes_to_cut()
        while axes is not None:
            self._add_states(axes)
            axes = self.axes_to_cut()
        names = {"dst", "variance", *self.problem.epilogue.operands}
        results = {name: view for name, view in self.tensors.items() if name in names}
        if self.problem.kind in NORMALISING and first_axes is not None:
            self._add_normalisation(first_axes, results)
        else:
            self._add("finish", results, self.axes, {})
        return Plan(f"{self.target.path}:{self.problem.kind}", tuple(self._launches), self.scratch)

    def _add_states(self, axes: tuple[int, ...]) -> None:
        rows = one_for_each_row(self.sources["src"], axes)
        sizes = [scalar.size for scalar in self.statistic.fields]
        arrays = [f"level{len(self._launches)}_{i}" for i in range(len(sizes))]
        self._places |= {f"state{i}": Place(array) for i, array in enumerate(arrays)}
        parts = self._add("gather", {"rows": rows}, axes, {"rows": rows.size})
        self.scratch |= {a: parts * rows.size * size for a, size in zip(arrays, sizes, strict=True)}

        self._places = {f"earlier{i}": Place(array) for i, array in enumerate(arrays)}
        states = Tensor((parts, *rows.shape), (rows.size, *rows.strides), rows.dtype)
        self.sources = {"src": states}
        self.axes = (0, *(axis + 1 for axis in self.axes))
        self.statistic = self.statistic._replace(merges=True)

    def _add_normalisation(self, axes: tuple[int, ...], results: Tensors) -> None:
        """The factors are repeated along an axis that the first level left out of `axes`.

        So those of a group norm become one for each channel, and can be read in vectors.
        """
        problem = self.problem
        src = self.tensors["src"]
        view = one_for_each_row(src, axes)._replace(dtype=problem.value_type)
        copies = math.prod(view.shape[axis] for axis in problem.axes)
        strides = tuple(0 if a in problem.axes else step for a, step in enumerate(view.strides))
        self._add(
            "factors", {"rows": view._replace(strides=strides)}, self.axes, {"copies": copies}
        )

        for i in range(FACTOR_COUNTS[problem.kind]):
            self.scratch[f"factor{i}"] = view.size * view.dtype.itemsize

        self._places = {}
        self.sources = {"src": src}
        self.statistic = self.statistic._replace(merges=False)
        self._add("apply", {**results, "rows": view}, axes, {})

    def _add(self, stage: str, results: Tensors, axes: tuple[int, ...], values: Values) -> int:
        """Adds a launch, and gives the number of its parts."""
        problem = self.problem
        shape = self.sources["src"].shape
        results = {name: _with_rank(view, len(shape)) for name, view in results.items()}
        nest = Nest.of(self.sources | results, axes)
        lane_axis = self.lane_axis(nest, axes)
        has_prologue = problem.prologue.steps and not self.statistic.merges
        sources = {name: nest.tensors[name] for name in self.sources}
        variant = ReductionVariant(
            self.statistic,
            stage,
            nest.kept,
            lane_axis,
            Access.of("src", nest.tensors["src"], lane_axis),
            Fusion.of(problem.prologue, sources, lane_axis) if has_prologue else None,
            Fusion.of(problem.epilogue, nest.tensors, lane_axis) if "dst" in results else None,
        )
        common = {**stride_values(nest.tensors), **numbered("extent", nest.shape)}
        length = math.prod(self.tensors["src"].shape[axis] for axis in problem.axes)
        values = {
            **values,
            **common,
            **parameter_values(problem.epilogue),
            **ir.scoped(PROLOGUE, {**common, **parameter_values(problem.prologue)}),
            "row_length": length,
            "eps": problem.eps,
        }
        launch, parts = self.launch(variant, nest, values)
        self._launches.append(replace(launch, places=dict(self._places)))
        return parts


def _with_rank(view: Tensor, rank: int) -> Tensor:
    """Each level has one more axis than the one before, at the front."""
    return view.insert_axes(*range(rank - len(view.shape)))
