"""Every post-op and conversion, fused, against the reference."""

import inspect

import numpy as np
import pytest
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn
from dnnlpy._problems import types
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
    np.testing.assert_allclose(actual, expected, rtol=4e-6, atol=1e-6)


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
    assert set(SCALARS) == set(types.STORED)
    assert set(OPENCL) == set(Scalar)
    assert all(dtype.itemsize == scalar.size for dtype, scalar in SCALARS.items())
