"""A kernel named by the function that writes it, so that its IR is written only when needed."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec

from ..ir import _dsl as ir

_Variant = ParamSpec("_Variant")


class KernelRecipe(NamedTuple):
    """Equal recipes give the same kernel. The variant holds all that is compiled into it."""

    writer: Callable[..., ir.Kernel]
    variant: tuple[Hashable, ...]

    @property
    def kernel(self) -> ir.Kernel:
        return _written(self)

    def __repr__(self) -> str:
        return f"{self.writer.__module__}.{self.writer.__qualname__}{self.variant!r}"


def kernel_writer(writer: Callable[_Variant, ir.Kernel]) -> Callable[_Variant, KernelRecipe]:
    """Makes a pure function of positional, hashable arguments give a recipe for its kernel."""

    @functools.wraps(writer)
    def recipe(*variant: Any) -> KernelRecipe:
        return KernelRecipe(writer, variant)

    return recipe  # type: ignore[return-value]


@functools.lru_cache(maxsize=16)  # each has thousands of nodes for the garbage collector to visit
def _written(recipe: KernelRecipe) -> ir.Kernel:
    return recipe.writer(*recipe.variant)
