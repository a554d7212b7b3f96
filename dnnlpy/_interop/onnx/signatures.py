"""A schema for an operator that ONNX does not define, derived from its translator's signature.

The parameters before `*` are the inputs, and one that may be None is optional. Those after it are
the attributes, and one without a default is required. A result of type `Value` is one output, a
tuple has as many outputs as members, and a list any number.
"""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from ..._graph.graph import Value
from .schemas import Attribute, Definition, Parameter, Schema
from .table import Operator, Translator

_T = TypeVar("_T", bound=Translator)

# Inputs whose kind of type is checked. A plain `Value` may have any type.
Floats = Annotated[Value, "tensor(float)"]
Integers = Annotated[Value, "tensor(int32)"]

_ANY_KIND = ["tensor(float)", "tensor(int32)", "tensor(bool)"]
GIVEN_BY_WRITER = ("version", "outputs")
_ANY_NUMBER = 2**31 - 1
_ATTRIBUTE_KINDS: dict[object, str] = {
    int: "INT",
    float: "FLOAT",
    str: "STRING",
    list[int]: "INTS",
    list[float]: "FLOATS",
    list[str]: "STRINGS",
}


def with_attributes_of(other: Translator) -> Callable[[_T], _T]:
    """Declares that a translator's `**attributes` are the keyword-only parameters of `other`."""

    def declare(translate: _T) -> _T:
        signature = inspect.signature(translate)
        *own, _ = signature.parameters.values()
        others = inspect.signature(other).parameters.values()
        taken = [each for each in others if each.kind == each.KEYWORD_ONLY]
        vars(translate)["__signature__"] = signature.replace(parameters=[*own, *taken])
        return translate

    return declare


def derived_schema(domain: str, name: str, operator: Operator) -> Schema:
    signature = inspect.signature(operator.translate)
    inputs, attributes, allowed = [], {}, {"result": _ANY_KIND}
    fewest = most = 0
    for each in signature.parameters.values():
        annotation = operator.formals[each.name].annotation
        if each.kind != each.KEYWORD_ONLY:
            is_variadic = each.kind == each.VAR_POSITIONAL
            is_optional = not is_variadic and types.NoneType in typing.get_args(each.annotation)
            inputs.append(Parameter(each.name, f"type of {each.name}", is_optional, False))
            allowed[f"type of {each.name}"] = list(getattr(annotation, "__metadata__", _ANY_KIND))
            fewest = fewest if is_optional else len(inputs)
            most = _ANY_NUMBER if is_variadic else len(inputs)
        elif each.name not in GIVEN_BY_WRITER:
            kind = attribute_kind(annotation) or "INT"  # an element type is a number too
            attributes[each.name] = Attribute(kind, each.default is each.empty)
    outputs = 1, _most_outputs(signature.return_annotation)
    definition = Definition(inputs, ["result"], allowed, (fewest, most), outputs)
    return Schema(domain, name, 1, definition, attributes, is_derived=True)


def attribute_kind(annotation: Any) -> str | None:
    """None for anything but numbers, strings and lists of them."""
    if typing.get_origin(annotation) in (list, Sequence):
        annotation = types.GenericAlias(list, typing.get_args(annotation))
    return _ATTRIBUTE_KINDS.get(annotation)


def _most_outputs(annotation: Any) -> int:
    if typing.get_origin(annotation) is list:
        return _ANY_NUMBER
    return len(typing.get_args(annotation)) if typing.get_origin(annotation) is tuple else 1
