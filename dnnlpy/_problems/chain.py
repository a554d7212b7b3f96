"""Convolutions that follow one another and share one kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from . import conv
from .epilogue import PREVIOUS
from .problem import Conv, Description, Problem, Role
from .tensor import Spec, Tensor, dense

_T = TypeVar("_T")


def layer_scope(layer: int) -> str:
    return f"layer{layer}"


def input_name(layer: int, name: str) -> str:
    """A chain's name for an input of one of its layers, such as "weights" or "operand0"."""
    return f"{layer_scope(layer)}_{name}"


@dataclass(frozen=True)
class ConvChainProblem(Problem):
    """Each layer's result is the next one's source, rounded to its own type but never stored whole.

    "src" is the first layer's and "dst" the last's. Their other arrays are named by `input_name`.
    """

    layers: tuple[Conv, ...]

    @property
    def roles(self) -> Mapping[str, Role]:
        layers = enumerate(self.layers)
        return {input_name(i, n): role for i, layer in layers for n, role in layer.roles.items()}

    @property
    def reads_result(self) -> bool:
        return self.layers[-1].reads_result

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    def result_of(self, layer: int) -> Spec:
        problem = self.layers[layer]
        channels = problem.groups * problem.out_channels
        shape = (problem.batch, channels, *(axis.dst for axis in problem.axes))
        return Spec(shape, problem.epilogue.dst_type, "channels_last")

    def arrays_of(self, layer: int, arrays: Mapping[str, _T]) -> dict[str, _T]:
        """Those of the chain's arrays that one layer uses, by the layer's own names for them."""
        return _arrays_of(layer, len(self.layers), arrays)


@dataclass(frozen=True)
class ConvChain:
    """Its inputs are "src", and each layer's others under `input_name`."""

    layers: tuple[conv.Forward, ...]

    @property
    def names(self) -> Mapping[str, str]:
        return {"src": self.layers[0].src_name}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        problems = []
        views = {"src": inputs["src"]}
        src = inputs["src"]
        for i, layer in enumerate(self.layers):
            described = layer.describe({**_arrays_of(i, len(self.layers), inputs), "src": src})
            assert isinstance(described.problem, Conv)
            if described.problem.reads_result and i < len(self.layers) - 1:
                raise ValueError(f"layer {i} of a chain has no stored result for a `sum` to read")
            problems.append(described.problem)
            views |= {input_name(i, n): view for n, view in described.inputs.items() if n != "src"}
            src = dense(described.results["dst"])
        return Description(ConvChainProblem(tuple(problems)), views, described.results)


def _arrays_of(layer: int, layers: int, arrays: Mapping[str, _T]) -> dict[str, _T]:
    prefix = input_name(layer, "")
    own = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
    ends = ["src"] * (layer == 0) + ["dst", PREVIOUS] * (layer == layers - 1)
    return own | {name: arrays[name] for name in ends if name in arrays}
