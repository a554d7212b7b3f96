"""What one version of an operator takes and gives, in the terms of ONNX's schemas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._problems.types import BOOL, F32, FLOAT8, FLOATS, S32, S64, DType

NEWEST_OPSET = 29  # the last one whose changes the operators follow
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators

_FIXED_TYPES = {
    "tensor(bool)": BOOL,
    "tensor(float)": F32,
    "tensor(int32)": S32,
    "tensor(int64)": S64,
}


class Parameter(NamedTuple):
    name: str
    variable: str  # a key of the definition's `types`, or else a type such as "tensor(int64)"
    is_optional: bool
    is_homogeneous: bool  # whether it has the type of the other inputs of its variable


class Attribute(NamedTuple):
    kind: str  # such as "INTS"
    is_required: bool


class Definition(NamedTuple):
    """The last input and the last output may stand for any number."""

    inputs: Sequence[Parameter]
    outputs: Sequence[str]  # the variable of each
    types: Mapping[str, Sequence[str]]  # those that each variable allows
    input_counts: tuple[int, int]  # the least and the most
    output_counts: tuple[int, int]


class Schema:
    """`version` is the opset in which the operator last changed."""

    def __init__(
        self,
        domain: str,
        name: str,
        version: int,
        definition: Definition,
        attributes: Mapping[str, Attribute],
        is_derived: bool = False,
    ) -> None:
        self.name = name
        self.key = domain, name
        self.version = version
        self.definition = definition
        self.attributes = attributes
        self.is_derived = is_derived  # from its translator, since ONNX does not define it
        self._inputs, self._outputs, self._allowed = definition[:3]
        self._shared = {each.variable for each in self._inputs if each.is_homogeneous}
        self._shared &= self._allowed.keys()  # the variables whose inputs all have one type
        self._kinds = {
            variable: {_kind_of_name(name) for name in self._allowed.get(variable, [variable])}
            for variable in {each.variable for each in self._inputs}
        }

    def check_counts(self, given: Sequence[bool], outputs: int) -> None:
        """`given` tells for each input whether it has a name."""
        for what, count, low, high in (
            ("inputs", len(given), *self.definition.input_counts),
            ("outputs", outputs, *self.definition.output_counts),
        ):
            if not low <= count <= high:
                bound = f"at least {low}" if count < low else f"at most {high}"
                raise ValueError(f"it has {count} {what}, and must have {bound}")
        for place, is_given in enumerate(given):
            if not (is_given or self._input(place).is_optional):
                raise ValueError(f"its input {self.input_name(place)} is missing")

    def output_types(self, inputs: Sequence[DType | None], count: int) -> list[DType | None]:
        """Checks the inputs' types. None stands for a type that is not known.

        Only the kind of a type is checked, so a width that a later opset added is taken too.
        """
        bound: dict[str, DType] = {}
        for place, dtype in enumerate(inputs):
            if dtype is None:
                continue
            name, variable, _, _ = self._input(place)
            if _kind(dtype) not in self._kinds[variable]:
                raise ValueError(f"its input {name} may not have type {dtype}")
            if variable in self._shared and bound.setdefault(variable, dtype) != dtype:
                raise ValueError(f"its inputs have types {bound[variable]} and {dtype}, not one")
        variables = (self._outputs[min(place, len(self._outputs) - 1)] for place in range(count))
        return [bound.get(variable, self._only_type(variable)) for variable in variables]

    def input_name(self, place: int) -> str:
        return self._input(place).name

    def gives_tensor(self, place: int) -> bool:
        """Whether that output can be neither a sequence nor an optional."""
        variable = self._outputs[min(place, len(self._outputs) - 1)]
        return all(each.startswith("tensor(") for each in self._allowed.get(variable, [variable]))

    def _input(self, place: int) -> Parameter:
        return self._inputs[min(place, len(self._inputs) - 1)]  # the last may be variadic

    def _only_type(self, variable: str) -> DType | None:
        first, *others = self._allowed.get(variable, [variable])
        return None if others else _FIXED_TYPES.get(first)


def _kind(dtype: DType) -> str:
    if dtype in FLOAT8:
        return "float8"
    return "float" if dtype in FLOATS else "bool" if dtype == BOOL else "int"


def _kind_of_name(name: str) -> str:
    if "float8" in name:
        return "float8"
    return (
        "int" if "int" in name else "float" if "float" in name or "double" in name else name[7:-1]
    )
