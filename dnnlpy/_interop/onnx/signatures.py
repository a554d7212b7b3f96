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

from onnx import defs

from ..._graph.graph import Value
from .table import Operator, Translator

_T = TypeVar("_T", bound=Translator)

# Inputs whose kind of type is checked. A plain `Value` may have any type.
Floats = Annotated[Value, "tensor(float)"]
Integers = Annotated[Value, "tensor(int32)"]

_ANY_KIND = ["tensor(float)", "tensor(int32)", "tensor(bool)"]
_GIVEN_BY_WRITER = ("version", "outputs")
_Formal = defs.OpSchema.FormalParameter
_Option = defs.OpSchema.FormalParameterOption
_Kind = defs.OpSchema.AttrType
_ATTRIBUTE_KINDS: dict[object, _Kind] = {
    int: _Kind.INT,
    float: _Kind.FLOAT,
    str: _Kind.STRING,
    list[int]: _Kind.INTS,
    list[float]: _Kind.FLOATS,
    list[str]: _Kind.STRINGS,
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


def derived_schema(domain: str, name: str, operator: Operator) -> defs.OpSchema:
    assert operator.translate
    signature = inspect.signature(operator.translate)
    inputs, attributes, constraints = [], [], [("result", _ANY_KIND, "")]
    for each in signature.parameters.values():
        annotation = operator.formals[each.name].annotation
        if each.kind != each.KEYWORD_ONLY:
            inputs.append(_formal(each.name, f"type of {each.name}", _option(each)))
            kinds = list(getattr(annotation, "__metadata__", _ANY_KIND))
            constraints.append((f"type of {each.name}", kinds, ""))
        elif each.name not in _GIVEN_BY_WRITER:
            kind, is_required = _attribute_kind(annotation), each.default is each.empty
            attributes.append(defs.OpSchema.Attribute(each.name, kind, required=is_required))
    options = _output_options(signature.return_annotation)
    outputs = [_formal(f"output {i}", "result", option) for i, option in enumerate(options)]
    return defs.OpSchema(
        name, domain, 1, inputs=inputs, outputs=outputs, type_constraints=constraints,
        attributes=attributes,
    )  # fmt: skip


def _formal(name: str, variable: str, option: _Option) -> _Formal:
    return _Formal(name, variable, param_option=option, is_homogeneous=False)


def _option(parameter: inspect.Parameter) -> _Option:
    if parameter.kind == parameter.VAR_POSITIONAL:
        return _Option.Variadic
    may_be_none = types.NoneType in typing.get_args(parameter.annotation)
    return _Option.Optional if may_be_none else _Option.Single


def _attribute_kind(annotation: Any) -> _Kind:
    if typing.get_origin(annotation) in (list, Sequence):
        return _ATTRIBUTE_KINDS[types.GenericAlias(list, typing.get_args(annotation))]
    return _ATTRIBUTE_KINDS.get(annotation, _Kind.INT)  # an element type is a number too


def _output_options(annotation: Any) -> list[_Option]:
    if typing.get_origin(annotation) is list:
        return [_Option.Variadic]
    count = len(typing.get_args(annotation)) if typing.get_origin(annotation) is tuple else 1
    return [_Option.Single, *[_Option.Optional] * (count - 1)]
