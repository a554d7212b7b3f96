"""The reference's reductions, softmax and norms against PyTorch, and their wrong arguments."""

import functools

import numpy as np
import pytest
import torch
from tolerances import F64_SUM
from torch.nn import functional

import dnnlpy as dn

X = np.random.default_rng(0).standard_normal((2, 6, 4, 5))
assert_close = functools.partial(
    np.testing.assert_allclose, rtol=F64_SUM, atol=F64_SUM, strict=True
)


@pytest.mark.parametrize("axis", [None, -1, (0, 2), [3, 1]])
@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reduce(kind, axis, keepdims):
    function = getattr(torch, {"max": "amax", "min": "amin"}.get(kind, kind))
    expected = function(torch.tensor(X), (0, 1, 2, 3) if axis is None else axis, keepdims)
    assert_close(dn.reduce(X, kind, axis, keepdims=keepdims, device="reference"), expected.numpy())


@pytest.mark.parametrize("log", [False, True])
def test_softmax(log):
    expected = (torch.log_softmax if log else torch.softmax)(torch.tensor(X), 1)
    assert_close(dn.softmax(X, 1, log=log, device="reference"), expected.numpy())


def test_layer_norm():
    weight, bias = X[0, 0], X[0, 1]
    expected = functional.layer_norm(torch.tensor(X), (4, 5), *map(torch.tensor, (weight, bias)), 1)
    actual = dn.layer_norm(X, weight, bias, axis=-2, eps=1, device="reference")
    assert_close(actual, expected.numpy())


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm(groups):
    weight, bias = X[0, :, 0, 0], X[1, :, 0, 0]
    expected = functional.group_norm(torch.tensor(X), groups, *map(torch.tensor, (weight, bias)))
    actual = dn.group_norm(X, groups, weight, bias, post_ops=[dn.post.add(X)], device="reference")
    assert_close(actual, expected.numpy() + X)


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "message"),
    [
        (dn.reduce, (X, "median"), {}, "kind must be one of"),
        (dn.reduce, (X, "sum", 4), {}, "axis 4 is out of range"),
        (dn.reduce, (X, "sum", (1, -3)), {}, "names an axis twice"),
        (dn.reduce, (X[:0], "max", 0), {}, "has no max"),
        (dn.softmax, (X, -5), {}, "axis -5 is out of range"),
        (dn.layer_norm, (X, np.ones(4)), {}, r"weight has shape \(4,\)"),
        (dn.layer_norm, (X,), {"eps": -1}, "eps must be at least 0"),
        (dn.group_norm, (X, 4), {}, "must divide the 6 channels"),
        (dn.group_norm, (X, 2, None, np.ones(2)), {}, "one for each of 6 channels"),
        (dn.group_norm, (X[0, 0, 0], 1), {}, "must have a batch axis"),
    ],
)
def test_wrong_arguments(function, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments, device="reference", **keywords)
