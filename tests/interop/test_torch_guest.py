"""What dnnlpy must neither lose nor spoil in a PyTorch program."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tolerances import F32_LARGE, F32_MODEL
from torch import nn
from torch.autograd import forward_ad
from torch.optim.sgd import sgd
from torch.testing import assert_close

import dnnlpy as dn
import dnnlpy.torch as dt
from dnnlpy._primitives import arrays, dispatch
from dnnlpy._primitives.calls import CallCache


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setenv("DNNLPY_DEVICE", "reference")
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, device=None):
    return torch.compile(model, backend="dnnlpy", options={"device": device})


def assert_resizable(*tensors):
    for tensor in tensors:
        assert tensor.detach().resize_(10_000).fill_(1).sum() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arguments_and_results_stay_resizable(dtype, device):
    x, out, residual = (torch.ones(1, 2, 4, dtype=dtype) for _ in range(3))
    w, bias, scale, row = torch.ones(2, 2, 1), torch.ones(2), torch.ones(2), torch.ones(3)
    options = {"post_ops": [dn.post.add(residual)], "quant": dn.Quant(weight_scale=scale)}
    dn.conv(x, w, bias, out=out, **options)
    dn.matmul([row, row], row)
    pooled = dn.max_pool(x, 2, return_indices=True, device=device)
    results = [dn.Convolution(x, w, bias)(x), dt.avg_pool(x, 2), *pooled]
    assert_resizable(x, out, residual, w, bias, scale, row, *results)


def test_a_result_is_allocated_by_pytorch_and_not_copied(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_calls", CallCache(8))  # a shortcut would not call `like`
    addresses, like = [], arrays.like
    monkeypatch.setattr(arrays, "like", lambda x, y: addresses.append(y.ctypes.data) or like(x, y))
    for _ in range(2):
        y = dn.max_pool(torch.ones(1, 2, 4), 2, return_indices=True, device=device)
        assert [tensor.data_ptr() for tensor in y] == addresses[-2:]


def test_an_object_follows_tensors_whose_memory_has_moved():
    x, out, residual = torch.ones(3, 1, 1, 4).unbind()
    out, residual = out.clone(), residual.clone()
    op = dn.Pooling(x, "max", 1, post_ops=[dn.post.add(residual)], out=out)
    twin = copy.copy(op)
    op(x)
    for tensor in (out, residual):
        tensor.resize_(100_000).resize_(1, 1, 4).fill_(5)
    assert (op(x) == 6).all() and (twin(x) == 2).all()
    residual.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage does not hold"):
        op(x)


def test_a_compiled_model_leaves_tensors_resizable_and_follows_them(device):
    model, x = nn.Conv1d(64, 128, 3).requires_grad_(False), torch.randn(1, 64, 5)
    fast = compiled(model, device)
    y = fast(x)
    model.weight.data.resize_(1_000_000)[100] = 9
    assert_close(fast(x), model(x))
    assert_resizable(x, y, *model.parameters())


DUAL_CALLS = {
    "source": lambda x, dual: dn.max_pool(dual, 1),
    "weights": lambda x, dual: dn.conv(x, dual),
    "operand": lambda x, dual: dn.avg_pool(x, 1, post_ops=[dn.post.add(dual)]),
    "out": lambda x, dual: dn.avg_pool(x, 1, out=dual),
    "list": lambda x, dual: dn.matmul(list(dual[0]), x),
    "scale": lambda x, dual: dn.Quant(weight_scale=dual[0, 0]),
    "asarray": lambda x, dual: dn.asarray(dual),
    "object": lambda x, dual: dn.Convolution(x, x)(dual),
    "set_weights": lambda x, dual: dn.Convolution(x, x).set_weights(dual),
    "differentiable": lambda x, dual: dt.conv(x, dual, post_ops=[dn.post.relu()]),
    "jvp": lambda x, dual: torch.func.jvp(lambda x: dn.max_pool(x, 1), (x,), (x,)),
}


@pytest.mark.parametrize("name", DUAL_CALLS)
def test_a_dual_tensor_is_refused(name):
    x, tangent = torch.ones(2, 2, 2, 2)
    with pytest.raises(NotImplementedError, match="dual tensor"):
        if name == "jvp":  # which enters its own level
            DUAL_CALLS[name](x, None)
        with forward_ad.dual_level():
            DUAL_CALLS[name](x, forward_ad.make_dual(x.clone(), tangent))


@pytest.mark.parametrize("function", [partial(F.avg_pool1d, kernel_size=2), F.interpolate])
def test_a_compiled_model_refuses_a_dual_tensor(function):
    fast = compiled(lambda x: function(x, 4) if function is F.interpolate else function(x))
    x = torch.ones(1, 2, 2)
    expected = fast(x)
    with forward_ad.dual_level():
        assert_close(fast(x), expected)
        with pytest.raises(NotImplementedError, match="dual tensor"):
            fast(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_tangents_made_inside_a_compiled_function_are_right(mode):
    def layer(x):
        return x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0, mode=mode)

    def by_jvp(x, v):
        return torch.func.jvp(layer, (x,), (v,))[1]

    def by_hand(x, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, v))).tangent

    x, v = torch.randn(1, 2, 6, 6), torch.randn(1, 2, 6, 6)
    tangent = by_jvp if mode == "nearest" else by_hand
    assert_close(compiled(tangent)(x, v), tangent(x, v))


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad


def test_every_optimiser_step_is_noticed(device, monkeypatch):
    """Only one row has a gradient, and PyTorch does not count a fused step as a write."""
    monkeypatch.setattr("dnnlpy._interop.torch_backend.weights._CALLS_THAT_PAY", 0)  # always pack
    model, x = nn.Linear(512, 1000, bias=False), torch.randn(2, 512)
    weights, fast = [model.weight], compiled(model, device)
    plain = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    optimisers = [
        kind(weights, lr=0.1, weight_decay=0, **{how: True})
        for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
        for how in ("fused", "foreach")
    ]
    steps = [optimiser.step for optimiser in (*optimisers, ThroughData(weights, {}))]
    for lr in (0.1, torch.tensor(0.1)):
        steps += [lambda lr=lr: sgd(weights, [weights[0].grad], [None], fused=True, lr=lr, **plain)]
    model(x)[:, 3].sum().backward()
    with torch.no_grad():
        for step in steps:
            before = fast(x)
            step()
            assert not torch.allclose(before, model(x), atol=1)
            assert_close(fast(x), model(x), rtol=F32_MODEL, atol=F32_LARGE)


def test_a_missing_private_name_is_explained(monkeypatch):
    fast = compiled(nn.MaxPool1d(2))
    from dnnlpy._interop import torch_backend, torch_release

    message = f"PyTorch {torch.__version__.partition('+')[0]}.* lacks a private name .*%s"
    with (
        pytest.raises(ImportError, match=message % "_gone"),
        torch_release.explaining_missing_names(),
    ):
        from torch._dynamo.backends.common import _gone  # noqa: F401
    monkeypatch.setattr(torch_backend, "Stages", lambda *_: torch.ops.aten._gone)
    with pytest.raises(RuntimeError, match=message % "_gone"):
        fast(torch.ones(1, 1, 2))
