"""Every post-op and conversion, fused, against the reference."""

import inspect
import itertools
import operator

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers
from tolerances import F32_FUNCTION, F32_NORM

import dnnlpy as dn
from dnnlpy._primitives.dispatch import call
from dnnlpy._problems import types
from dnnlpy._problems.elementwise import Elementwise
from dnnlpy._problems.epilogue import Epilogue, Step, append
from dnnlpy._problems.gemm import Matmul
from dnnlpy._problems.result import Result
from dnnlpy._problems.tensor import dense
from dnnlpy.codegen._epilogue import Fusion
from dnnlpy.codegen._types import OPENCL, SCALARS
from dnnlpy.ir._types import Scalar

SPECIAL = [0, -0.0, 0.5, 1.5, 2.5, -2.5, 30, -30, 100, -100, 1e-20, np.inf, np.nan]
X = np.concatenate([SPECIAL, np.linspace(-6, 6, 51)]).astype("f").reshape(1, 64, 1)
OTHER = np.where(np.arange(64) % 5, normal(64), X.ravel()).astype("f").reshape(64, 1)
CONSTRUCTORS = [name for name in vars(dn.post) if name.islower() and not name.startswith("_")]


def post_op(name):
    constructor = getattr(dn.post, name)
    arguments = {"array": OTHER, "condition": OTHER > 0, "alpha": -0.75, "a": 2, "lo": -2}
    return constructor(*(arguments.get(p, 1.5) for p in inspect.signature(constructor).parameters))


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_each_post_op(device, name):
    actual, expected = (
        dn.max_pool(X, 1, post_ops=[post_op(name)], out=np.ones_like(X), device=place)
        for place in (device, "reference")
    )
    np.testing.assert_allclose(actual, expected, rtol=2 * F32_NORM, atol=F32_FUNCTION)


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (dn.conv, [(2, 5, 7, 9), (19, 5, 3, 3)], {"padding": 1}),
        (dn.conv, [(2, 19, 7, 9), (19, 1, 3, 3)], {"groups": 19}),
        (dn.conv_transpose, [(2, 5, 7, 9), (5, 19, 3, 3)], {"stride": 2}),
        (dn.max_pool, [(2, 19, 7, 9)], {"kernel": 2}),
        (dn.brgemm, [(2, 7, 9), (2, 9, 19)], {"alpha": 2}),
    ],
)
def test_a_chain_with_broadcasts_and_a_residual_in_place(device, function, shapes, options):
    inputs = [whole_numbers(shape, seed=i) for i, shape in enumerate(shapes)]
    shape, found = function(*inputs, device="reference", **options).shape, []
    for place in (device, "reference"):
        out = placed(whole_numbers(shape, seed=7), "channels_last")
        chain = [
            dn.post.add(out),
            dn.post.prelu(placed(whole_numbers(19) / 4)),
            dn.post.mul(placed(whole_numbers(shape[-1:], "int8"))),
            dn.post.sum(0.5, 1),
            dn.post.max(placed(whole_numbers((shape[0], *[1] * (len(shape) - 1)), "float16"))),
            dn.post.sub(3),
            dn.post.relu(),
        ]
        found.append(function(*inputs, post_ops=chain, out=out, device=place, **options))
    assert_same(*found)
    assert len(np.unique(found[0])) > 5


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "bfloat16"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_results_are_rounded_once(device, source, dtype):
    ties = [1 + 2.0**-8, 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-8]
    x = np.array([*SPECIAL, *ties, -np.inf, 3e9, -3e9, 255.5, 65520, 1e-7], source).reshape(
        1, -1, 1
    )
    assert_same(*(dn.max_pool(x, 1, dtype=dtype, device=place) for place in (device, "reference")))


def test_every_type_crosses_the_bridge():
    assert set(SCALARS) == set(types.ALL)
    assert set(OPENCL) == set(Scalar)
    assert all(dtype.itemsize == scalar.size for dtype, scalar in SCALARS.items())


def run(x, steps, where, *operands, dtype=None, wraps=False):
    operation = Elementwise(Result(dtype and np.dtype(dtype), None), tuple(steps), wraps)
    named = {f"operand{i}": array for i, array in enumerate(operands)}
    return call(operation, {"src": x, **named}, None, where, x)


def each_in_one_kernel(steps, x, where, *operands, **options):
    """A row for each step's results. One chain holds them all, so they cost one build."""
    chain = []
    for i, step in enumerate(steps):
        before, chosen = f"@{len(chain)}", f"operand{len(operands) + i}"
        chain += [Step("take", ("@0",)), step, Step("select", (before, chosen))]
    rows = np.broadcast_to(x, (len(steps), x.size))
    return run(rows, chain, where, *operands, *np.eye(len(steps), dtype=bool)[..., None], **options)


# The most error that each may have, in units of the last place.
ULPS = {
    "exp": 2,
    "log": 2,
    "tanh": 3,
    "erf": 3,
    "logistic": 4,
    "swish": 4,
    "gelu_erf": 8,
    "mish": 8,
}


def test_the_inlined_functions_are_right_to_a_few_ulp(device):
    every_exponent = np.arange(0, 2**32, 40_009).astype(np.uint32).view("f")
    x = np.concatenate([every_exponent, np.linspace(-105, 90, 50_001), SPECIAL], dtype="f")
    x = np.concatenate([x, np.linspace(-14, 14, 50_001), [-np.inf]], dtype="f")
    steps = [Step(op, alpha=1) for op in ULPS]
    actual = each_in_one_kernel(steps, x, device)
    exact = each_in_one_kernel(steps, x, "reference", dtype="float64")
    with np.errstate(all="ignore"):
        for (op, most), found, wanted in zip(ULPS.items(), actual, exact, strict=True):
            rounded = wanted.astype("f")
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(found[~finite], rounded[~finite], op)
            ulps = np.abs(found - wanted) / np.spacing(np.abs(rounded))
            # These flush to 0 where their exponential leaves the normal floats.
            flushed = (np.abs(wanted) < 1e-36) & (x < -13) & (op not in ("exp", "log"))
            assert ulps[finite & ~flushed].max() <= most, op
            assert np.abs(found[flushed]).max(initial=0) < 1.1e-36, op


PRIVATE = """neg reciprocal rsqrt erf sin cos tan asin acos atan sinh cosh asinh acosh atanh log1p
    expm1 floor ceil trunc sign isnan isinf round_f16 round_bf16""".split()  # noqa: SIM905


def test_the_private_steps(device):
    steps = [Step(op) for op in PRIVATE] + [Step("pow", (), 2, 2), Step("pow", (), -1, 3)]
    steps += [Step(op, ("operand0",)) for op in ("power", "mod", "fmod", "floor_div")]
    x, y = X.ravel()[np.abs(X.ravel()) != 100], np.resize(np.float32([2, -0.75, 0, 3, -2]), 62)
    actual, expected = (each_in_one_kernel(steps, x, where, y) for where in (device, "reference"))
    for step, found, wanted in zip(steps, actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=F32_NORM, atol=2.0**-148, err_msg=step.op)


def wrapped(value):
    return (value + 2**63) % 2**64 - 2**63


def truncated(x, y):
    return y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


INTEGER_MATH = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": truncated,
    "floor_div": lambda x, y: y and x // y,
    "mod": lambda x, y: y and x % y,
    "fmod": lambda x, y: y and x - truncated(x, y) * y,
    "power": lambda x, y: pow(x, y, 2**64) if y >= 0 else (abs(x) == 1) * x ** (y % 2),
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "max": max,
    "lt": operator.lt,
}


@pytest.mark.parametrize("arch", [None, "unknown"])
def test_integer_math_is_exact_and_never_traps(device, arch, monkeypatch):
    if arch:
        monkeypatch.setenv("DNNLPY_ARCH", arch)
    numbers = [0, 1, -1, 2, 3, -7, 2**53 + 1, 2**63 - 1, -(2**63)]
    pairs = list(itertools.product(numbers, numbers))
    x, y = np.array(pairs).T
    steps = [Step(op, ("operand0",)) for op in INTEGER_MATH]
    expected = [[wrapped(function(*pair)) for pair in pairs] for function in INTEGER_MATH.values()]
    for where in (device, "reference"):
        assert each_in_one_kernel(steps, x, where, y, wraps=True).tolist() == expected


@pytest.mark.parametrize(
    ("values", "source", "dtype", "wraps", "expected"),
    [
        ([200, -129, 2**40 + 5], "int64", "int8", True, [-56, 127, 5]),
        ([200, -129, 2**40 + 5], "int64", "int8", False, [127, -128, 127]),
        ([2.7, -2.7, 65537.5], "float32", "uint16", True, [2, 65534, 1]),
        ([2.5, 1e30, -1e30, np.nan], "float32", "int64", False, [2, 2**63 - 1, -(2**63), 0]),
        ([0.25, -0.0, np.nan], "float16", "bool", True, [True, False, True]),
        ([256, 0, -1], "int32", "bool", False, [True, False, True]),
        ([2**31 - 1, -(2**31)], "int32", "int64", False, [2**31 - 1, -(2**31)]),
        ([True, False], "bool", "bfloat16", False, [1, 0]),
    ],
)
def test_conversions(device, values, source, dtype, wraps, expected):
    for where in (device, "reference"):
        found = run(np.array(values, source), [], where, dtype=dtype, wraps=wraps)
        assert (found.dtype, found.tolist()) == (dtype, expected)


def test_large_integers_are_selected_exactly(device):
    x, chain = np.array([2**62 + 1, 2**62 + 3]), [dn.post.max(2**62 + 2)]
    for where in (device, "reference"):
        assert dn.elementwise(x, chain, device=where).tolist() == [2**62 + 2, 2**62 + 3]


def test_appended_chains_read_their_own_values_after_a_bias(device):
    first = (Step("mul", ("operand0",)), Step("sub", ("@0",)))
    second = (Step("add", ("operand0",)), Step("mul", ("@0",)), Step("sub", ("operand1",)))
    steps, names = append(first, second, known={"operand1": "@1"})
    assert names == {"operand0": "operand1"}
    a, b, bias = whole_numbers((5, 7)), whole_numbers((7, 19)), whole_numbers(19, seed=1)
    p, q = whole_numbers(19, seed=2), whole_numbers((5, 1), seed=3)
    x = a @ b + bias
    y = x * p - x
    named = {"src": a, "weights": b, "bias": bias, "operand0": p, "operand1": q}
    for where in (device, "reference"):
        found = call(Matmul(Result(None, None), steps), named, None, where, a)
        assert_same(found, (y + q) * y - x * p)


def test_only_operands_that_repeat_in_every_row_are_treated_as_a_bias():
    def varying(rows):
        shapes = {"residual": (rows, 8), "scalar": (), "vector": (8,), "bias": (8,)}
        tensors = {n: dense(dn.Spec(s, "f")).broadcast((rows, 8), n) for n, s in shapes.items()}
        steps = tuple(Step("add", (name,)) for name in shapes)
        return Fusion.of(Epilogue(steps, types.F32, types.F32), tensors, 1).varying

    assert varying(5) == ["residual"]
    assert varying(1) == ["residual", "vector"]  # so that a residual costs no other build
