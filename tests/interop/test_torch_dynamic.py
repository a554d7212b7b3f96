"""PyTorch's dynamic sizes are free sizes, so that one plan serves them all."""

import pytest
import torch
import torch.nn.functional as F
from tolerances import F32_MODEL
from torch import nn
from torch.testing import assert_close

import dnnlpy as dn
from dnnlpy._graph.compiled import CompiledGraph


@pytest.fixture
def plans(monkeypatch):
    """One entry for each class that is planned."""
    torch.manual_seed(0)
    torch.compiler.reset()
    made, plan = [], CompiledGraph.__init__
    monkeypatch.setattr(CompiledGraph, "__init__", lambda *given: made.append(1) or plan(*given))
    return made


def assert_matches(found, expected):
    assert_close(found, expected, rtol=0, atol=F32_MODEL * expected.abs().max().item())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(100, 16)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        x = x + self.positions(torch.arange(length))
        heads = x.view(batch, length, 2, 8).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])
        return mixed.transpose(1, 2).reshape(batch, length, 16) / length


def text(batch, length):
    return torch.randn(batch, length, 16), torch.arange(length) <= torch.arange(batch)[:, None]


@pytest.mark.parametrize("front_end", ["compile", "export"])
@torch.no_grad()
def test_one_plan_serves_every_batch_and_length(device, plans, front_end):
    model = Encoder()
    if front_end == "compile":
        run = torch.compile(model, backend="dnnlpy", dynamic=True, options={"device": device})
    else:
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=90)}
        run = dn.load(
            torch.export.export(model, text(3, 5), dynamic_shapes=[axes] * 2), device=device
        )
    for extents in [(3, 5), (4, 4), (2, 90), (16, 2), (5, 16)]:
        inputs = text(*extents)
        assert_matches(run(*inputs), model(*inputs))
    assert len(plans) == 1
    if front_end == "export":
        with pytest.raises(ValueError, match="to 90 in place of 91"):
            run(*text(2, 91))


@torch.no_grad()
def test_adaptive_maxima_and_antialiasing_keep_sizes_free(device, plans):
    def model(x):
        shrunk = F.interpolate(x, (6, 40), mode="bilinear", antialias=True)
        return F.adaptive_max_pool2d(x, (3, 5)), shrunk

    run = torch.compile(model, backend="dnnlpy", dynamic=True, options={"device": device})
    for height, width in [(11, 14), (30, 25), (2, 3), (3, 5), (64, 127)]:
        x = torch.randn(1, 4, height, width)
        for pair in zip(run(x), model(x), strict=True):
            assert_matches(*pair)
    assert len(plans) == 1


def test_training_plans_each_graph_once(device, plans):
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Upsample(scale_factor=2)
    model = nn.Sequential(*layers)
    run = torch.compile(model, backend="dnnlpy", dynamic=True, options={"device": device})
    for batch, height, width in [(3, 9, 12), (2, 2, 2), (7, 40, 21), (4, 5, 5)]:
        x = torch.randn(batch, 32, height, width, requires_grad=True)
        leaves = [x, model[0].weight, model[1].weight]
        grad = torch.randn(batch, 32, 2 * height, 2 * width)
        found, expected = (torch.autograd.grad(each(x), leaves, grad) for each in (run, model))
        for pair in zip(found, expected, strict=True):
            assert_matches(*pair)
    assert len(plans) == 2
