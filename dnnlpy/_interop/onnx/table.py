"""The table of operators. A translator's signature says what it handles.

A node's inputs go to the translator's parameters by position, and its attributes by name, so one
parameter serves where an attribute of an old opset became an input. An attribute with no parameter
is refused. The annotations mean this:

    Value                       an array of the graph
    list[int], int, Array ...   for an input: its elements, which the host must know. Those of a
                                list or a number may be free sizes, and an array pins them
    Literal[...]                the values that are handled; others are refused
    DType                       an attribute that names an element type

The parameter `version` gets the opset in which the operator last changed, and `outputs` the
number of the node's outputs. With `draws`, the parameter `key` gets two random int64s, which are
new at each run. If the node has a seed, a parameter `chances` gets uniform numbers instead, one
for each element of the first input.

A *host step* is no translator, but runs between two programs at each call. It gets NumPy arrays
for `Array`, lists of arrays for `Tensors`, numbers for `int`, `float` and `bool`, and for `Any`
what it is given. It returns one value, or a tuple of several. None is an empty optional.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from numpy.typing import NDArray

from ..._graph.graph import Value
from ..._problems.errors import UnsupportedError

Array = NDArray[Any]
Tensors = list[Any]  # a sequence. Its arrays may lie on a device, and nobody changes the list
Subgraph = Callable[..., tuple[Any, ...]]  # an attribute that is a graph, ready to run
Translator = Callable[..., Any]  # gives a value, or a list of values
_T = TypeVar("_T", bound=Translator)

STANDARD = ""  # the domain of ONNX's own operators, which files may also call "ai.onnx"
OLDEST_OPSET = 7  # before it, arithmetic broadcast by other rules


class Formal(NamedTuple):
    """One parameter of a translator."""

    annotation: Any  # without its `| None`
    choices: tuple[Any, ...] | None
    takes_inputs: bool = True  # a keyword-only parameter does not

    @property
    def is_on_host(self) -> bool:
        return Value not in (self.annotation, *typing.get_args(self.annotation))


@dataclass(frozen=True)
class Operator:
    translate: Translator
    since: int = OLDEST_OPSET  # the version that this opset has is handled, and all later ones
    check: Callable[[Any], None] | None = None  # refuses a node at load, where a signature cannot
    limits: str = ""  # for the docs: what `check` or the translator refuses
    host_inputs: tuple[int, ...] = ()  # more inputs that the host must know, by their places
    is_host_step: bool = False
    fixed_axes: tuple[int, ...] = ()  # of a host step's results: those that no data changes
    takes_nibbles: bool = False  # initializers of int4 and uint4
    draws: bool | Callable[[Any], bool] = False  # whether it, or this node of it, is random

    @functools.cached_property
    def formals(self) -> dict[str, Formal]:
        parameters = inspect.signature(self.translate).parameters
        return {name: _formal(each) for name, each in parameters.items()}

    def needs_on_host(self, place: int) -> bool:
        return place in self.host_inputs or self.formal_at(place).is_on_host

    def formal_at(self, place: int) -> Formal:
        """The parameter that takes an input."""
        formals = [each for each in self.formals.values() if each.takes_inputs]
        return formals[min(place, len(formals) - 1)]  # the last may be variadic


OPERATORS: dict[tuple[str, str], Operator] = {}  # by domain and name


def operator(name: str, domain: str = STANDARD, **options: Any) -> Callable[[_T], _T]:
    """Enters a translator in the table. The options are the fields of `Operator`."""

    def enter(translate: _T) -> _T:
        OPERATORS[domain, name] = Operator(translate, **options)
        return translate

    return enter


def require_choice(operator: str, name: str, value: Any, formal: Formal) -> None:
    if formal.choices and value not in formal.choices:
        raise UnsupportedError(f"{operator} with {name}={value!r}")


def _formal(parameter: inspect.Parameter) -> Formal:
    annotation = parameter.annotation
    takes_inputs = parameter.kind != parameter.KEYWORD_ONLY
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        members = [each for each in typing.get_args(annotation) if each is not types.NoneType]
        annotation = members[0] if len(members) == 1 else annotation
    if typing.get_origin(annotation) is Literal:
        choices = typing.get_args(annotation)
        return Formal(type(choices[0]), choices, takes_inputs)
    return Formal(annotation, None, takes_inputs)
