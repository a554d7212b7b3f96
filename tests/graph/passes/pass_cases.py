"""How the cases for a pass are declared, and what they are built from.

A family is a function that is called with a seeded `Draw` and each combination of its options, and
returns a `Case`. It draws everything before it returns, so `Case.build` may be called many times.
"""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant
from dnnlpy._problems import conv, pool
from dnnlpy._problems.gemm import Matmul
from dnnlpy._problems.result import Result
from dnnlpy._problems.types import F32
from dnnlpy._problems.window import Window

RANKS = (1, 2, 3)  # how many spatial axes a layer may have
GROUPINGS = ("dense", "grouped", "depthwise")
NO_YES = (False, True)


class Case(NamedTuple):
    build: Callable  # from the input values to the output, or to a list of outputs
    arrays: list  # one for each input
    fires: bool = True  # false for a near miss, which the pass must leave alone
    tolerance: float | None = None  # by default that of the outputs' type; 0 compares the bits
    algorithm: str = "auto"  # the model's


_FAMILIES = defaultdict(list)
KINDS = {}  # by pass: the kinds of node that it must have changed or made in some case


def family(pass_name, **options):
    def register(function):
        _FAMILIES[pass_name].append((function, options))
        return function

    return register


def cases_of(pass_name):
    """Each case with its name, which is also its seed."""
    for function, options in _FAMILIES[pass_name]:
        for values in itertools.product(*options.values()):
            chosen = dict(zip(options, values, strict=True))
            name = f"{function.__name__}({', '.join(f'{k}={v}' for k, v in chosen.items())})"
            yield name, function(Draw(zlib.crc32(name.encode())), **chosen)


def conv_kinds(names=("conv", "conv_transpose"), ranks=RANKS, groupings=GROUPINGS):
    return {f"{n} {r}d {g}" for n, r, g in itertools.product(names, ranks, groupings)}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, shape, dtype=F32):
        return np.asarray(self.rng.standard_normal(shape)).astype(dtype)

    def constant(self, shape, dtype=F32):
        return constant(self.array(shape, dtype))

    def factor(self, shape, dtype=F32):
        """A constant of either sign that is safe to divide by."""
        data = self.array(shape)
        return constant(np.asarray(data + np.copysign(0.5, data)).astype(dtype))

    def with_specials(self, shape, dtype=F32):
        """An array that also holds NaN, both infinities and both zeros."""
        data = self.array(shape, dtype)
        places = self.rng.choice(data.size, 5, replace=False)
        data.flat[places] = [np.nan, np.inf, -np.inf, 0.0, -0.0]
        return data

    def bytes(self, shape, dtype):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape), dtype)


def groups_of(grouping, channels):
    return {"dense": 1, "grouped": 2, "depthwise": channels}[grouping]


def weight_shape(inputs, outputs, groups, kernel, transposed=False):
    return (
        (inputs, outputs // groups, *kernel) if transposed else (outputs, inputs // groups, *kernel)
    )


def convolution(x, weights, groups=1, transposed=False, algorithm="auto", dtype=None, **options):
    """`options` holds those of the window, and further inputs such as the bias."""
    of_window = {"stride": 1, "padding": 0, "dilation": 1, "padding_mode": "zeros"}
    window = Window.parse(**{name: options.pop(name, usual) for name, usual in of_window.items()})
    layer = conv.Forward(window, groups, transposed, Result(dtype, None), (), algorithm)
    return apply(layer, src=x, weights=weights, **_given(options))


def product(a, b, dtype=None, **others):
    return apply(Matmul(Result(dtype, None), ()), src=a, weights=b, **_given(others))


def pooling(x, kind, kernel=2, stride=1, padding=0, count_padding=False, ceil_mode=False):
    window = Window.parse(stride, padding, 1, ceil_mode)
    return apply(pool.Forward(kind, kernel, window, count_padding, ops.DEFAULT, (), False), src=x)


def along(axis, shape):
    """The shortest shape that varies along one axis of `shape`, and broadcasts along the others."""
    return (shape[axis], *[1] * (len(shape) - 1 - axis % len(shape)))


def _given(inputs):
    return {name: value for name, value in inputs.items() if value is not None}
