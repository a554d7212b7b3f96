"""What the installed `onnx` package says that each version of an operator takes."""

import functools
from typing import Any

from onnx import defs

from ..._problems.errors import UnsupportedError
from .schemas import Attribute, Definition, Parameter, Schema
from .signatures import derived_schema
from .table import OPERATORS, STANDARD

# ONNX Runtime's optimiser writes these into opsets before the one in which ONNX adopted them.
ADOPTED = {(STANDARD, "LayerNormalization"): 17}


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, name: str, opset: int) -> Schema:
    if not defs.has(name, domain):
        return derived_schema(domain, name, OPERATORS[domain, name])
    try:
        source = defs.get_schema(name, max(opset, ADOPTED.get((domain, name), 0)), domain)
    except defs.SchemaError:
        raise UnsupportedError(f"{name} in opset {opset}") from None
    definition = Definition(
        [_parameter(each) for each in source.inputs],
        [each.type_str for each in source.outputs],
        {each.type_param_str: sorted(each.allowed_type_strs) for each in source.type_constraints},
        (source.min_input, source.max_input),
        (source.min_output, source.max_output),
    )
    declared: dict[str, Any] = source.attributes
    attributes = {key: Attribute(each.type.name, each.required) for key, each in declared.items()}
    return Schema(domain, name, source.since_version, definition, attributes)


def _parameter(formal: defs.OpSchema.FormalParameter) -> Parameter:
    is_optional = formal.option == defs.OpSchema.FormalParameterOption.Optional
    return Parameter(formal.name, formal.type_str, is_optional, formal.is_homogeneous)
