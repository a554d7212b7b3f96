"""Cases for `simplify`, and for the passes that recognise an operation written out in pieces."""

import math

import numpy as np
from pass_cases import KINDS, NO_YES, Case, family

from dnnlpy._graph import ops
from dnnlpy._graph.graph import apply, constant, scalar
from dnnlpy._graph.ops import step
from dnnlpy._graph.views import Reshape, Transpose
from dnnlpy._problems.norm import GroupNorm
from dnnlpy._problems.types import BF16, BOOL, F16, F32, F64, FLOATS, S32

WIDE = (F32, F64)
CUBE = (4, 4, 4)  # equal sizes let a wrong axis through every shape check
FLOAT_NAMES = {dtype.name for dtype in FLOATS}

KINDS["simplify"] = {"mul", "power", "square", "reciprocal", "tanh", *FLOAT_NAMES}


@family("simplify", number=(1, -1, 1.5), first=NO_YES, shape=((), (4, 1, 1)), dtype=FLOATS)
def times_one(draw, number, first, shape, dtype):
    factor = ops.expand(scalar(number, dtype), shape)

    def build(x):
        return step("mul", factor, x) if first else step("mul", x, factor)

    return Case(build, [draw.with_specials((4, 4), dtype)], number == 1, 0)


@family("simplify", dtype=(F16, F64, BOOL, S32))
def times_one_that_converts(draw, dtype):
    return Case(lambda x: step("mul", scalar(1, F32), x), [draw.array((4, 4), dtype)], False, 0)


@family("simplify", identity=(("add", 0), ("mul", 0), ("power", 0.5), ("max", -np.inf)))
def identities_that_fail_for_special_values(draw, identity):
    return Case(lambda x: step(identity[0], x, identity[1]), [draw.with_specials(8)], False, 0)


@family("simplify", exponent=(2, -1, 3), shape=((), (4, 1, 1)), dtype=FLOATS)
def powers(draw, exponent, shape, dtype):
    power = ops.expand(scalar(exponent, dtype), shape)
    x = draw.with_specials((4, 4), dtype)
    return Case(lambda x: step("power", x, power), [x], exponent != 3)


@family("simplify", second=(0.0, -0.0, 1.0))
def repeated_work(draw, second):
    def build(x):
        return [step("tanh", step("linear", x, alpha=1, beta=beta)) for beta in (0.0, second)]

    return Case(build, [draw.with_specials(8)], repr(second) == "0.0", 0)


@family("simplify", order=((0, 2, 1), (1, 2, 0), (2, 0, 1)))
def views_of_views(draw, order):
    def build(x):
        for each in ((1, 2, 0), order):
            x = apply(Transpose(tuple(x.shape[axis] for axis in each), each), src=x)
        flat = apply(Reshape((x.size,)), src=x)
        return apply(Reshape((x.shape[0], x.shape[1] * x.shape[2])), src=flat)

    return Case(build, [draw.array(CUBE)], tolerance=0)


@family("simplify", axis=(0, 1, 2), miss=(None, "gap", "order", "source", "axis", "step"))
def joined_slices(draw, axis, miss):
    def build(x, y):
        first = slice(2 if miss == "axis" else 1)
        second = {"gap": slice(2, 3), "step": slice(1, 4, 2), "axis": slice(2, 4)}.get(
            miss, slice(1, 3)
        )
        parts = [ops.cut(x, axis, first), ops.cut(y if miss == "source" else x, axis, second)]
        return ops.concat(parts[::-1] if miss == "order" else parts, axis - (miss == "axis"))

    return Case(build, [draw.array(CUBE), draw.array(CUBE)], not miss, 0)


@family("simplify", axis=(0, 2), miss=(None, "order", "axis"))
def a_concat_that_extends_another(draw, axis, miss):
    def build(x, y, z):
        earlier = ops.concat([y, x] if miss == "order" else [x, y], 1 if miss == "axis" else axis)
        return [earlier, ops.concat([x, y, z], axis)]

    return Case(build, [draw.array(CUBE) for _ in range(3)], not miss, 0)


KINDS["recognise_norms"] = {"rsqrt", "reciprocal", "div", "square", "float32", "float64"}
DIVISIONS = {
    "div": lambda a, b: step("div", a, step("sqrt", b)),
    "rsqrt": lambda a, b: step("mul", step("rsqrt", b), a),
    "reciprocal": lambda a, b: step("mul", a, step("reciprocal", step("sqrt", b))),
    "one_over": lambda a, b: step("mul", a, step("div", scalar(1, b.dtype), step("sqrt", b))),
}


@family(
    "recognise_norms",
    axes=((0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)),
    division=DIVISIONS,
    centring=(None, "same", "other_axis", "swapped", "broadcast"),
)
def layer_norms(draw, axes, division, centring):
    """A deviation that is not quite `x - mean(x)` leaves an RMS norm of that deviation."""
    dtype, eps, by_power = draw.pick(*WIDE), draw.pick(None, 0.25), draw.pick(*NO_YES)

    def build(x):
        mean_axes = [(axes[0] + 1) % 3] if centring == "other_axis" else axes
        mean = ops.reduce(x, "mean", mean_axes, True)
        if centring == "broadcast":
            x = ops.expand(x, (4, 4, x.shape[2]))
        pair = (mean, x) if centring == "swapped" else (x, mean)
        deviation = step("sub", *pair) if centring else x
        squares = step("power", deviation, 2) if by_power else step("mul", deviation, deviation)
        variance = ops.reduce(squares, "mean", axes, True)
        return DIVISIONS[division](deviation, step("add", variance, eps) if eps else variance)

    return Case(build, [draw.array((4, 1, 4) if centring == "broadcast" else CUBE, dtype)])


@family(
    "recognise_norms",
    miss=("power", "sum", "dropped_axis", "eps_outside", "negative_eps", "numerator", F16, BF16),
)
def almost_layer_norms(draw, miss):
    dtype = F32 if isinstance(miss, str) else miss
    miss = str(miss)

    def build(x):
        deviation = step("sub", x, ops.reduce(x, "mean", [2], True))
        squares = step("power", deviation, 4 if miss == "power" else 2)
        variance = ops.reduce(
            squares, "sum" if miss == "sum" else "mean", [2], miss != "dropped_axis"
        )
        if miss == "eps_outside":
            return step("div", deviation, step("add", step("sqrt", variance), 0.25))
        root = step("sqrt", step("add", variance, -(2**-10) if miss == "negative_eps" else 0.25))
        return step("div", x if miss == "numerator" else deviation, root)

    return Case(build, [draw.array(CUBE, dtype)], False)


@family("recognise_norms", rank=(2, 3, 4, 5), groups=(1, 2, 4), miss=(None, "batch", "shape"))
def group_norms(draw, rank, groups, miss):
    dtype = draw.pick(*FLOATS)
    names = draw.pick((), ("scale",), ("scale", "bias"))
    affine = {name: draw.constant(draw.pick((groups,), (1,)), dtype) for name in names}

    def build(x):
        grouped = ops.reshape(x, (1 if miss == "batch" else x.shape[0], groups, 1, 1, 1, -1))
        normalised = apply(GroupNorm(ops.DEFAULT, (), groups, 0.25), src=grouped, **affine)
        return ops.reshape(normalised, (-1,) if miss == "shape" else x.shape)

    return Case(build, [draw.array((4,) * rank, dtype)], not miss)


KINDS["recognise_activations"] = {
    "swish",
    "hardswish",
    "gelu_erf",
    "gelu_tanh",
    "float32",
    "float64",
}
HALVINGS = {
    "x": lambda x, gate, half: step("mul", step("mul", x, half), gate),
    "gate": lambda x, gate, half: step("mul", step("mul", gate, half), x),
    "last": lambda x, gate, half: step("div", step("mul", x, gate), 1 / half),
}
CUBICS = {
    "power": lambda x, c: step("mul", step("power", x, 3), c),
    "last": lambda x, c: step("mul", step("mul", step("mul", x, x), x), c),
    "first": lambda x, c: step("mul", x, step("mul", x, step("mul", x, c))),
}


def activation_input(draw, dtype):
    """Without -inf, where the pieces give NaN and one step may give the limit."""
    x = draw.with_specials((4, 4), dtype)
    return np.where(x == -np.inf, 3, x).astype(dtype)


@family("recognise_activations", alpha=(None, 1.702, -2), first=NO_YES, dtype=FLOATS, other=NO_YES)
def swishes(draw, alpha, first, dtype, other):
    def build(x, y):
        gated = y if other else x
        gate = step("logistic", step("mul", gated, alpha) if alpha else gated)
        return step("mul", gate, x) if first else step("mul", x, gate)

    arrays = [activation_input(draw, dtype) for _ in range(2)]
    return Case(build, arrays, dtype in WIDE and not other)


@family(
    "recognise_activations",
    curve=("erf", "tanh"),
    halving=HALVINGS,
    miss=(None, "factor", "sign", "shift", "half", "argument", "broadcast"),
    dtype=WIDE,
)
def gelus(draw, curve, halving, miss, dtype):
    cubic = CUBICS[draw.pick(*CUBICS)]
    off = {"factor": 1.001, "sign": -1}.get(miss, 1)

    def build(x):
        argument = step("abs", x) if miss == "argument" else x
        if curve == "erf":
            inner = step("div", argument, math.sqrt(2) * off)
        else:
            polynomial = step("add", argument, cubic(x, 0.044715))
            inner = step("mul", polynomial, math.sqrt(2 / math.pi) * off)
        gate = step("add", step(curve, inner), 2 if miss == "shift" else 1)
        if miss == "broadcast":
            gate = ops.expand(gate, (4, *x.shape))
        return HALVINGS[halving](x, gate, 0.25 if miss == "half" else 0.5)

    return Case(build, [activation_input(draw, dtype)], not miss)


@family(
    "recognise_activations",
    division=("gate", "last"),
    miss=(None, "floor", "ceiling", "sign", "argument"),
    dtype=FLOATS,
)
def hard_swishes(draw, division, miss, dtype):
    shift, top = draw.pick((3, 6), (1, 4))
    bounds = {"alpha": -(miss == "floor"), "beta": 5 if miss == "ceiling" else top}
    divisor = -top if miss == "sign" else top

    def build(x, y):
        gate = step("clip", step("add", y if miss == "argument" else x, shift), **bounds)
        if division == "gate":
            return step("mul", step("div", gate, divisor), x)
        return step("div", step("mul", x, gate), divisor)

    arrays = [(3 * activation_input(draw, dtype)).astype(dtype) for _ in range(2)]
    return Case(build, arrays, dtype in WIDE and not miss)


@family("recognise_activations", factor=(1, 0.5), other=NO_YES)
def products_with_a_hard_sigmoid(draw, factor, other):
    def build(x, y):
        gate = step("hardsigmoid", y if other else x, alpha=0.2, beta=0.5)
        return step("mul", x, gate if factor == 1 else step("mul", gate, factor))

    arrays = [3 * activation_input(draw, F32) for _ in range(2)]
    return Case(build, arrays, factor == 1 and not other)


KINDS["gather_one_hots"] = {"eq", "select", "float32", "float16"}


@family(
    "gather_one_hots",
    form=("cast", "select"),
    miss=(None, "infinity", "order", "values", "axis", "floats"),
    dtype=(F32, F16),
)
def embeddings(draw, form, miss, dtype):
    kind = F32 if miss == "floats" else draw.pick(S32, np.dtype("int8"), np.dtype("uint64"))
    classes = np.arange(4)[:: -1 if miss == "order" else 1].astype(kind)
    classes = constant(classes[:, None].repeat(4, 1) if miss == "axis" else classes)
    table = draw.array((4, 3), dtype)
    table[1, 1] = np.inf if miss == "infinity" else 1
    order = draw.pick(1, -1)

    def build(indices):
        test = step(
            "ne" if (miss, form) == ("values", "cast") else "eq", *[indices, classes][::order]
        )
        off = scalar(0.5 if miss == "values" else 0, dtype)
        rows = ops.cast(test, dtype) if form == "cast" else ops.where(test, scalar(1, dtype), off)
        return ops.matmul(rows, constant(table))

    indices = np.array([3, 0, -1, 4, 2, 100, 1, -5]).reshape(2, 4, 1).astype(kind)
    return Case(build, [indices], not miss, 0)


KINDS["recognise_softmax"] = {"softmax", "log", "div", *FLOAT_NAMES}


def softmax_in_pieces(x, axes, log, miss=None):
    def reduced(value, kind):
        wrong = [(axis + 1) % x.rank for axis in axes] if miss == f"{kind}_axis" else axes
        return ops.reduce(value, kind, wrong, miss != f"{kind}_dropped")

    largest = reduced(step("abs", x) if miss == "other_max" else x, "max")
    if miss == "broadcast":
        x = ops.expand(x, (4, *x.shape))
    shifted = x if miss == "no_max" else step("sub", x, largest)
    total = reduced(step("exp", shifted), "sum")
    if log:
        return step("sub", shifted, step("log", total))
    return step("div", step("exp", shifted), total)


@family("recognise_softmax", axes=((0,), (1,), (2,), (1, 2)), log=NO_YES, dtype=FLOATS)
def softmaxes(draw, axes, log, dtype):
    x = draw.with_specials(CUBE, dtype)
    return Case(lambda x: softmax_in_pieces(x, axes, log), [x], len(axes) == 1)


@family(
    "recognise_softmax",
    miss=("max_axis", "sum_axis", "max_dropped", "sum_dropped", "other_max", "no_max", "broadcast"),
    log=NO_YES,
)
def almost_softmaxes(draw, miss, log):
    return Case(lambda x: softmax_in_pieces(x, [1], log, miss), [draw.array(CUBE)], False)


KINDS["recognise_attention"] = {"attention", "add", "select", "eq", "div", "float32", "float64"}
BATCHES = (((), (), ()), ((4,), (4,), (4,)), ((4, 4), (4, 1), (4, 1)), ((4,), (), (4, 4)))
MASKINGS = {
    "none": lambda scores, mask, fill: scores,
    "added": lambda scores, mask, fill: step("add", scores, mask),
    "added_first": lambda scores, mask, fill: step("add", mask, scores),
    "kept": lambda scores, mask, fill: ops.where(mask, scores, fill),
    "hidden": lambda scores, mask, fill: ops.where(mask, fill, scores),
}


def guarded(weights, number=0):
    return ops.where(step("isnan", weights), scalar(number, weights.dtype), weights)


@family("recognise_attention", batches=BATCHES, masking=MASKINGS, guard=NO_YES, dtype=WIDE)
def attentions(draw, batches, masking, guard, dtype):
    fill = scalar(draw.pick(-np.inf, np.finfo(F32).min, -3), dtype)
    q_scale, k_scale, divisor = (draw.pick(1, 0.5, -1.5) for _ in range(3))
    mask = draw.array(draw.pick((4,), (4, 1), (4, 4)), dtype)  # (4, 1) hides whole rows
    mask = np.where(mask < -0.5, -np.inf, mask).astype(dtype) if "add" in masking else mask > 0

    def build(q, k, v, mask):
        keys = ops.swap_last_axes(step("mul", k, k_scale))
        scores = step("div", ops.matmul(step("mul", q, q_scale), keys), divisor)
        weights = ops.softmax(MASKINGS[masking](scores, mask, fill), -1)
        return ops.matmul(guarded(weights) if guard else weights, v)

    return Case(build, [*(draw.array((*batch, 4, 4), dtype) for batch in batches), mask])


@family(
    "recognise_attention",
    miss=(
        "axis", "log", "swapped", "scaled_mask", "inverse", "larger_mask", "scale_array", "guard",
        "vector", "weights_are_read", "float16",
    ),
)  # fmt: skip
def almost_attentions(draw, miss):
    def build(q, k, v, mask):
        scores = ops.matmul(q, ops.swap_last_axes(k))
        if miss == "inverse":
            scores = step("div", scalar(2, F32), scores)
        scores = step("mul" if miss == "scale_array" else "add", scores, mask)
        scores = step("mul", scores, 3) if miss == "scaled_mask" else scores
        weights = ops.softmax(scores, 1 if miss == "axis" else -1, log=miss == "log")
        weights = guarded(weights, 1) if miss == "guard" else weights
        result = ops.matmul(v, weights) if miss == "swapped" else ops.matmul(weights, v)
        return [result, weights] if miss == "weights_are_read" else result

    shapes = [CUBE, CUBE, (4,) if miss == "vector" else CUBE, (4,) * (3 + (miss == "larger_mask"))]
    dtype = F16 if miss == "float16" else F32
    return Case(build, [draw.array(shape, dtype) for shape in shapes], False)
