"""The part of an RNN, a GRU or an LSTM that runs step by step: from options to its problem."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from . import types
from .problem import Description, Problem, Role
from .result import Result, require_shape
from .tensor import Spec, Tensor
from .types import F32, F64, FLOATS, S32, S64, DType

GATES = {"rnn": 1, "gru": 3, "lstm": 4}


class Activation(NamedTuple):
    """One of the functions of ONNX's recurrent operators, by its name in lower case."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")
USUAL_ACTIVATIONS = {"rnn": (TANH,), "gru": (SIGMOID, TANH), "lstm": (SIGMOID, TANH, TANH)}


class Cell(NamedTuple):
    """What one step computes. The equations, the options and the order of the gates are ONNX's.

    An LSTM's gates are input, output, forget and candidate. A GRU's are update, reset and
    candidate. `clip` bounds what goes into each gate's activation, but not an LSTM's cell state.
    """

    kind: str
    activations: tuple[Activation, ...]
    clip: float | None = None
    input_forget: bool = False  # an LSTM's forget gate is 1 less its input gate
    linear_before_reset: bool = False  # a GRU's reset gate scales the product, and not the state

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def states(self) -> tuple[str, ...]:
        return ("hidden", "cell") if self.kind == "lstm" else ("hidden",)


@dataclass(frozen=True)
class RecurrenceProblem(Problem):
    """Runs a cell along each sequence of a batch, in one direction or in two.

    "src" is (steps, batch, directions, gates * hidden): the inputs' products, with the biases.
    A row of the hidden state is multiplied by "weights", (directions * gates, hidden, hidden).
    "dst" is (steps, batch, directions, hidden), and "last_hidden" and an LSTM's "last_cell" are
    (directions, batch, hidden). States stay in `sum_type` from step to step. These are optional:

    "first_hidden", "first_cell"    (directions, batch, hidden); 0 by default
    "peepholes"                     (directions, 3 * hidden), for an LSTM's first three gates
    "reset_bias"                    (directions, hidden), added before `linear_before_reset` scales
    "lengths"                       (batch,), with the int32 array "fault"

    Past a sequence's length, "dst" is 0. A sequence of no steps has last states of 0, as in ONNX
    Runtime. A length outside [0, steps] counts as 0, and stores 1 to "fault".
    """

    cell: Cell
    steps: int
    batch: int
    directions: int
    hidden: int
    reverse: bool  # of a single direction; of two, the second runs in reverse
    sum_type: DType

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"weights": Role.WEIGHTS}

    @property
    def multiply_adds(self) -> int:
        weights = self.directions * self.cell.gates * self.hidden * self.hidden
        return self.steps * self.batch * weights


@dataclass(frozen=True)
class Recurrence:
    result: Result
    cell: Cell
    reverse: bool = False
    keeps_types: ClassVar[bool] = True

    @property
    def names(self) -> Mapping[str, str]:
        return {}

    def describe(self, inputs: Mapping[str, Tensor]) -> Description:
        src, weights = inputs["src"], inputs["weights"]
        steps, batch, directions, _ = src.shape
        hidden, gates = weights.shape[-1], self.cell.gates
        state = (directions, batch, hidden)
        shapes = {
            "src": (steps, batch, directions, gates * hidden),
            "weights": (directions * gates, hidden, hidden),
            "first_hidden": state,
            "first_cell": state,
            "peepholes": (directions, 3 * hidden),
            "reset_bias": (directions, hidden),
            "lengths": (batch,),
            "fault": (1,),
        }
        views = {name: inputs[name] for name in shapes if name in inputs}
        for name, view in views.items():
            types.require(name, view.dtype, (S32, S64) if name in ("lengths", "fault") else FLOATS)
            require_shape(name, view.shape, shapes[name])
        dtype = self.result.dtype or weights.dtype
        results = {"dst": Spec((steps, batch, directions, hidden), dtype)}
        results |= {f"last_{name}": Spec(state, dtype) for name in self.cell.states}
        summed = F64 if weights.dtype == F64 else F32
        problem = RecurrenceProblem(
            self.cell, steps, batch, directions, hidden, self.reverse, summed
        )
        return Description(problem, views, results)
