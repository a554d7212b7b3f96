"""Indices: their width, quick division, and the launch that supplies the arguments for both."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from ... import _sizes as sizes
from ..._problems.tensor import Tensor
from ..._problems.window import Axis
from ...ir import _dsl as ir
from .._plan import Launch, Tensors, Values, ceil_div
from .._recipe import KernelRecipe
from .._target import Target

LIBRARY = "gpu.cl"
_NARROW_LIMIT = 2**30  # half of what fits, which leaves room for the overhang of the last tile
_MAX_GROUPS = 2**16


class Divisor(NamedTuple):
    """An argument that divides by a multiplication, since GPUs have no integer divider."""

    value: ir.Expr
    magic: ir.Expr
    shift: ir.Expr

    @classmethod
    def argument(cls, k: ir.Builder, name: str) -> "Divisor":
        return cls(*(k.argument(name + part) for part in ("", "_magic", "_shift")))

    @classmethod
    def arguments(cls, k: ir.Builder, name: str, count: int) -> list["Divisor"]:
        return [cls.argument(k, f"{name}{i}") for i in range(count)]

    def divide(self, x: ir.Expr) -> ir.Expr:
        """For x >= 0."""
        return ir.call(f"dn_divide_{x.type}", x, self.magic, self.shift)

    def count_below(self, x: ir.Expr) -> ir.Expr:
        """How many of its multiples, from 0 on, are below x."""
        return self.divide(ir.maximum(x, 0) + self.value - 1)


def magic_numbers(divisor: int, bits: int) -> tuple[int, int]:
    """The multiplier, less 2^bits, and the shift of Granlund and Montgomery's division."""
    divisor = sizes.maximum(divisor, 1)  # nothing is divided by the extent of an empty axis
    if bits == 32:
        shift, power = sizes.floor_log2(2 * divisor - 1)
    else:  # this pins a free size, since the call's arithmetic has only 52 bits
        divisor = int(divisor)
        shift = (divisor - 1).bit_length()
        power = 2**shift
    # This is (power - divisor) * 2^bits // divisor, in two halves to keep the numbers small.
    half = 2 ** (bits // 2)
    high, remainder = divmod((power - divisor) * half, divisor)
    remainder = sizes.maximum(remainder, 0)  # so that a free one is not multiplied out below
    magic = high * half + remainder * half // divisor + 1
    return magic - 2**bits * (1 - sizes.less(magic, 2 ** (bits - 1))), shift


def unravel(k: ir.Builder, flat: ir.Expr, extents: Sequence[Divisor | ir.Expr]) -> list[ir.Expr]:
    """The coordinates of a flat index, given the extents of all axes but the first."""
    places: list[ir.Expr] = []
    for extent in reversed(extents):
        if isinstance(extent, Divisor):
            above = k.let("above", extent.divide(flat))
            size = extent.value
        else:
            above = k.let("above", flat // extent)
            size = extent
        places.insert(0, k.let("place", flat - above * size))
        flat = above
    return [flat, *places]


def work_item(k: ir.Builder, query: str) -> ir.Expr:
    """What a work-item function, such as `local_id`, says of the first dimension."""
    value = ir.call(f"dn_{query}", returns=ir.Type(ir.Scalar.S32))
    return k.let(query, ir.cast(value, k.index_type.scalar))


@contextmanager
def each_element(k: ir.Builder) -> Iterator[ir.Expr]:
    """Shares out the argument `count` of flat indices among all work-items."""
    start = work_item(k, "global_id")
    step = work_item(k, "global_size")
    with k.loop("element", k.argument("count"), start, step) as element:
        yield element


def element_group(target: Target) -> int:
    """The size of the work-groups that `each_element` runs in."""
    return min(target.max_work_group, 128)


def launch(recipe: KernelRecipe, values: Values, groups: int) -> Launch:
    complete = dict(values)
    for var in recipe.kernel.scalars:
        if (name := var.name.removesuffix("_magic")) != var.name:
            numbers = magic_numbers(cast(int, values[name]), 8 * var.type.size)
            complete[var.name], complete[f"{name}_shift"] = numbers
    return Launch(recipe, complete, (groups, 1, 1))


def launch_each(recipe: KernelRecipe, values: Values, count: int) -> Launch:
    groups = ceil_div(sizes.maximum(count, 1), recipe.kernel.work_group[0])
    return launch(recipe, {**values, "count": count}, sizes.minimum(groups, _MAX_GROUPS))


def index_type(tensors: Tensors, axes: Sequence[Axis] = (), *counts: int) -> ir.Scalar:
    """32 bits if the counts and all offsets fit, including offsets that a mask keeps unused."""
    reach = [
        sizes.maximum(a.src, a.dst) * a.stride + a.span + abs(a.before) + abs(a.after) + a.dilation
        for a in axes
    ]
    largest = [*counts, *reach, *(tensor.size for tensor in tensors.values())]
    largest += map(_largest_offset, tensors.values())
    if axes:
        src = tensors["src"]
        largest.append(_largest_offset(src._replace(shape=(*src.shape[:2], *reach))))
    return ir.Scalar.S32 if sizes.maximum(*largest) < _NARROW_LIMIT else ir.Scalar.S64


def _largest_offset(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.strides, strict=True)
    return sum(sizes.maximum(extent, 1) * abs(stride) for extent, stride in axes)


def require_allocatable(buffers: Mapping[str, int], target: Target) -> None:
    for name, size in buffers.items():
        if size > target.max_allocation:
            raise MemoryError(
                f"the buffer {name!r} needs {size} bytes, and the device's largest allocation is "
                f"{target.max_allocation}"
            )
