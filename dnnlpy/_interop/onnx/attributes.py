"""A node's attributes, checked against ONNX's schema and against what its translator handles."""

from collections.abc import Mapping
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from ..._problems.errors import UnsupportedError
from ..._problems.types import DType
from .element_types import element_type
from .schemas import Schema
from .table import Formal, require_choice


def attributes_of(
    node: NodeProto, caller: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    """Inside a function, an attribute may refer to one of the caller's, which may be absent."""
    found = {}
    for attribute in node.attribute:
        if attribute.name[:2] == "__":  # ONNX leaves these names to tools for their own notes
            continue
        if attribute.name in found:
            raise ValueError(f"it has the attribute {attribute.name!r} twice")
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in caller:
            found[attribute.name] = caller[attribute.ref_attr_name]
    return found


def require_present(attributes: Mapping[str, AttributeProto], schema: Schema) -> None:
    for name, declared in schema.attributes.items():
        if declared.is_required and name not in attributes:
            raise ValueError(f"its attribute {name!r} is missing")


def value_of(name: str, attribute: AttributeProto, schema: Schema, formal: Formal | None) -> Any:
    """`formal` is the translator's parameter of that name. Tensors and graphs stay messages."""
    operator = schema.name
    if name not in schema.attributes or formal is None:
        raise UnsupportedError(f"{operator} with the attribute {name}")
    expected = schema.attributes[name].kind
    if (found := AttributeProto.AttributeType.Name(attribute.type)) != expected:
        raise ValueError(f"its attribute {name!r} has type {found}; it must be {expected}")
    if expected == "TYPE_PROTO":  # only that of an empty optional, which needs none
        return None
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
        if name == "auto_pad" and not value:  # some converters write this for the default
            value = "NOTSET"
    if expected == "STRINGS":
        value = [each.decode(errors="replace") for each in value]
    require_choice(operator, name, value, formal)
    if formal.annotation == DType:
        is_unset = value == 0 and not schema.attributes[name].is_required
        return None if is_unset else element_type(value)
    return value
