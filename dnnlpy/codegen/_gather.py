"""What the CPU's and the GPU's gathers share: the views, and the check of each index."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._problems.gather import GatherProblem
from .._problems.tensor import Tensor
from ..ir import _dsl as ir
from ._epilogue import Access
from ._maps import BITS_OF_SIZE, Places, at_fixed_rank
from ._plan import Tensors, stride_values

_S64 = ir.Scalar.S64


class GatherVariant(NamedTuple):
    dst: Access
    src: Access
    indices: Access

    def find(self, k: ir.Builder, position: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Expr]:
        """The offset in "src" for a result, and whether its index is valid. If not, it faults."""
        indices, strides = self.indices.bind(k)
        index = k.let("index", ir.cast(ir.load(indices, ir.dot(position, strides)), _S64))
        length = k.argument("length", _S64)
        valid = k.let("valid", (index >= k.argument("lowest", _S64)) & (index < length))
        with k.when(~valid):
            k.store(k.buffer("fault", ir.Scalar.S32), 0, ir.Const(1, ir.Type(ir.Scalar.S32)))
        place = ir.select(valid, index + ir.select(index < 0, length, 0), 0)
        offset = ir.cast(place, k.index_type.scalar) * k.argument("pitch")
        return k.let("offset", offset + ir.dot(position, self.src.bind(k)[1])), valid

    def copy_one(self, k: ir.Builder, position: Sequence[ir.Expr]) -> None:
        offset, valid = self.find(k, position)
        dst, strides = self.dst.bind(k)
        k.store(dst, ir.dot(position, strides), ir.load(self.src.bind(k)[0], offset, mask=valid))


class GatherPiece(NamedTuple):
    variant: GatherVariant
    shape: tuple[int, ...]
    values: dict[str, int]
    places: Places


def pieces(problem: GatherProblem, tensors: Tensors) -> Iterator[GatherPiece]:
    """Views all three tensors with the result's shape. In that of "src", the index is 0."""
    src, indices, dst = (tensors[name] for name in ("src", "indices", "dst"))
    before, after = src.strides[: problem.axis], src.strides[problem.axis + 1 :]
    gathered = (0,) * (len(dst.shape) - len(before) - len(after))
    around = ((), ()) if problem.elements else ((0,) * len(before), (0,) * len(after))
    bits = BITS_OF_SIZE[dst.dtype.itemsize]
    broadcast = {
        "dst": dst._replace(dtype=bits),
        "src": Tensor(dst.shape, before + gathered + after, bits),
        "indices": Tensor(dst.shape, around[0] + indices.strides + around[1], indices.dtype),
    }
    length = src.shape[problem.axis]
    values = {
        "length": length,
        "lowest": -length if problem.negative else 0,
        "pitch": src.strides[problem.axis],
    }
    for views, places in at_fixed_rank(broadcast, {}):
        variant = GatherVariant(*(Access.general(name, view) for name, view in views.items()))
        yield GatherPiece(variant, views["dst"].shape, values | stride_values(views), places)
