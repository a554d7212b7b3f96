"""What the installed `onnx` package says that each version of an operator takes."""

import functools
from collections.abc import Sequence

from onnx import defs

from ..._problems.errors import UnsupportedError
from ..._problems.types import BOOL, F32, FLOAT8, FLOATS, S32, S64, DType
from .signatures import derived_schema
from .table import OPERATORS, STANDARD

NEWEST_OPSET = 29  # the last one whose changes the operators follow
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
# ONNX Runtime's optimiser writes these into opsets before the one in which ONNX adopted them.
ADOPTED = {(STANDARD, "LayerNormalization"): 17}

_FIXED_TYPES = {
    "tensor(bool)": BOOL,
    "tensor(float)": F32,
    "tensor(int32)": S32,
    "tensor(int64)": S64,
}
_Option = defs.OpSchema.FormalParameterOption


class Schema:
    """An operator in one opset. `version` is the opset in which it last changed."""

    def __init__(self, domain: str, name: str, opset: int) -> None:
        self.source = _source(domain, name, opset)
        self.key = domain, name
        self.opset = opset
        self.version: int = self.source.since_version
        self.attributes = dict(self.source.attributes)
        self._inputs = [(each.name, each.type_str, each.option) for each in self.source.inputs]
        self._outputs = [each.type_str for each in self.source.outputs]
        self._allowed = {
            each.type_param_str: each.allowed_type_strs for each in self.source.type_constraints
        }
        self._shared = {each.type_str for each in self.source.inputs if each.is_homogeneous}
        self._shared &= self._allowed.keys()  # the variables whose inputs all have one type
        self._kinds = {
            variable: {_kind_of_name(name) for name in self._allowed.get(variable, [variable])}
            for _, variable, _ in self._inputs
        }

    def check_counts(self, given: Sequence[bool], outputs: int) -> None:
        """`given` tells for each input whether it has a name."""
        for what, count, low, high in (
            ("inputs", len(given), self.source.min_input, self.source.max_input),
            ("outputs", outputs, self.source.min_output, self.source.max_output),
        ):
            if not low <= count <= high:
                bound = f"at least {low}" if count < low else f"at most {high}"
                raise ValueError(f"it has {count} {what}, and must have {bound}")
        for place, is_given in enumerate(given):
            name, _, option = self._input(place)
            if not is_given and option != _Option.Optional:
                raise ValueError(f"its input {name} is missing")

    def output_types(self, inputs: Sequence[DType | None], count: int) -> list[DType | None]:
        """Checks the inputs' types. None stands for a type that is not known.

        Only the kind of a type is checked, so a width that a later opset added is taken too.
        """
        bound: dict[str, DType] = {}
        for place, dtype in enumerate(inputs):
            if dtype is None:
                continue
            name, variable, _ = self._input(place)
            if _kind(dtype) not in self._kinds[variable]:
                raise ValueError(f"its input {name} may not have type {dtype}")
            if variable in self._shared and bound.setdefault(variable, dtype) != dtype:
                raise ValueError(f"its inputs have types {bound[variable]} and {dtype}, not one")
        variables = (self._outputs[min(place, len(self._outputs) - 1)] for place in range(count))
        return [bound.get(variable, self._only_type(variable)) for variable in variables]

    def input_name(self, place: int) -> str:
        return self._input(place)[0]

    def gives_tensor(self, place: int) -> bool:
        """Whether that output can be neither a sequence nor an optional."""
        variable = self._outputs[min(place, len(self._outputs) - 1)]
        return all(each.startswith("tensor(") for each in self._allowed.get(variable, [variable]))

    def _input(self, place: int) -> tuple[str, str, _Option]:
        return self._inputs[min(place, len(self._inputs) - 1)]  # the last may be variadic

    def _only_type(self, variable: str) -> DType | None:
        first, *others = self._allowed.get(variable, [variable])
        return None if others else _FIXED_TYPES.get(first)


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> Schema:
    return Schema(domain, name, opset)


def _source(domain: str, name: str, opset: int) -> defs.OpSchema:
    if not defs.has(name, domain) and OPERATORS[domain, name].translate:
        return derived_schema(domain, name, OPERATORS[domain, name])
    try:
        return defs.get_schema(name, max(opset, ADOPTED.get((domain, name), 0)), domain)
    except defs.SchemaError:
        raise UnsupportedError(f"{name} in opset {opset}") from None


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
