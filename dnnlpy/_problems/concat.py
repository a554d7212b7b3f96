"""Arrays joined along an axis."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from . import arguments
from .elementwise import map_operands, stored_type
from .epilogue import PREVIOUS, Chain, Epilogue, map_epilogue
from .problem import Description, Problem
from .result import Result
from .tensor import Tensor
from .types import BF16, F32, DType


def source_name(i: int) -> str:
    """The inputs are "src", "src1", "src2" and so on."""
    return f"src{i or ''}"


@dataclass(frozen=True)
class ConcatProblem(Problem):
    """Each source goes through its epilogue into the next slice of "dst" along `axis`.

    The epilogues have the same steps. Their math types differ where the sources' types do.
    """

    axis: int
    epilogues: tuple[Epilogue, ...]

    @property
    def reads_result(self) -> bool:
        return PREVIOUS in self.epilogues[0].operands


@dataclass(frozen=True)
class Concat:
    result: Result
    post_ops: Chain
    axis: int
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": "arrays[0]"}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        names = itertools.takewhile(inputs.__contains__, map(source_name, itertools.count()))
        sources = {name: inputs[name] for name in names}
        first = sources["src"]
        rank = len(first.shape)
        if not rank:
            raise ValueError("arrays[0] is a scalar, which has no axis to join along")
        axis = arguments.integer("axis", self.axis, -rank, rank - 1) % rank
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for i, (shape, _, _) in enumerate(sources.values()):
            if len(shape) != rank or shape[:axis] != before or shape[axis + 1 :] != after:
                raise ValueError(
                    f"arrays[{i}] has shape {shape} and arrays[0] {first.shape}; they may differ "
                    f"only along axis {axis}"
                )
        shape = (*before, sum(source.shape[axis] for source in sources.values()), *after)
        dtypes = [source.dtype for source in sources.values()]
        dtype = stored_type(self.result, inputs, _common_type(set(dtypes)))
        epilogues = tuple(map_epilogue(inputs, self.post_ops, src, dtype) for src in dtypes)
        views = sources | map_operands(epilogues[0], inputs, shape)
        largest = max(sources.values(), key=lambda source: source.size)
        results = {"dst": self.result.spec(shape, dtype, largest)}
        return Description(ConcatProblem(axis, epilogues), views, results)


def _common_type(dtypes: set[DType]) -> DType:
    """NumPy's promotion. It has no rule for bfloat16, which counts as float32 among others."""
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.result_type(*(F32 if dtype == BF16 else dtype for dtype in dtypes))
