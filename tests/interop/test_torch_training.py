"""Forward and backward passes through the backend, against eager mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from interop.torch_models import Bottleneck, randomised
from tolerances import F32_MODEL
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dnnlpy._interop.torch_backend.operators import attention


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, device="reference", **settings):
    reports = []
    options = {"device": device, "report": reports.append}
    return torch.compile(
        model, backend="dnnlpy", options=options, fullgraph=True, **settings
    ), reports


def assert_trains_alike(model, inputs, tolerance=F32_MODEL, **settings):
    """Gives the reports. Results, gradients and buffers agree at each step."""
    twin = copy.deepcopy(model)
    run, reports = compiled(model, **settings)
    for x in inputs:
        found = []
        for call, module in ((run, model), (twin, twin)):
            leaf = x.clone().requires_grad_()
            torch.manual_seed(1)
            y = call(leaf)
            y.backward(torch.randn(y.shape, dtype=y.dtype))
            grads = [p.grad for p in module.parameters() if p.requires_grad]
            found.append([y, leaf.grad, *grads, *module.buffers()])
            torch.optim.SGD(module.parameters(), 0.01).step()
            module.zero_grad()
        for ours, eager in zip(*found, strict=True):
            assert_close(ours, eager, rtol=0, atol=tolerance * max(eager.abs().max().item(), 1))
            # On axes of one element, PyTorch's trace itself differs from eager mode.
            assert ours.squeeze().stride() == eager.squeeze().stride()
    return reports


def pieces(reports):
    return [(report.kind, report.programs, *report.kept) for report in reports]


WHOLE = [("forward", 1), ("backward", 1)]


def every_layer():
    return nn.Sequential(
        Bottleneck(3, 2), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 8, 3, 2, groups=2, bias=False),
        nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(0.1, True),
        nn.Upsample(9, mode="bilinear"), nn.Conv2d(8, 8, 3, 2, 1, padding_mode="reflect"),
        nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2), nn.AvgPool2d(2, padding=1),
        nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 3),
        nn.LogSoftmax(1),
    )  # fmt: skip


def test_every_layer_on_the_device(device):
    model = randomised(every_layer()).train().to(memory_format=torch.channels_last)
    inputs = [x.to(memory_format=torch.channels_last) for x in torch.randn(2, 4, 3, 6, 6)]
    assert pieces(assert_trains_alike(model, inputs, device=device)) == WHOLE


def test_every_layer_with_fixed_statistics_and_frozen_weights():
    model = randomised(every_layer())
    model[0].body.requires_grad_(False)
    assert pieces(assert_trains_alike(model, torch.randn(2, 4, 3, 6, 6))) == WHOLE


def test_dynamic_sizes_are_traced_once():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2), nn.Dropout(0.3), nn.AdaptiveAvgPool2d(1),
    )  # fmt: skip
    inputs = [torch.randn(shape) for shape in [(2, 3, 8, 10), (5, 3, 11, 9)]]
    reports = assert_trains_alike(model, inputs, dynamic=True)
    assert pieces(reports) == [("forward", 1, "dropout_mask"), ("backward", 1)]


def test_global_pooling_of_channels_last_stays_in_the_program():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Tanh())
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert pieces(assert_trains_alike(model, [x])) == WHOLE


class Block(nn.Module):
    """Attention with shared keys, around an operator that stays in PyTorch."""

    def __init__(self, between):
        super().__init__()
        self.project = nn.Linear(6, 24)
        self.norm = nn.LayerNorm(3)
        self.between = between

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (8, 3)).transpose(1, 2).split([4, 2, 2], 1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.norm(self.between(y))


def test_attention_goes_by_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SCORES", 0)
    monkeypatch.setattr(attention, "_MIN_QUERIES", 3)
    assert pieces(assert_trains_alike(Block(torch.tanh), torch.randn(1, 2, 7, 6))) == WHOLE


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.cumprod(2).sin(),
        lambda y: checkpoint(lambda y: F.dropout(y.exp(), 0.2), y, use_reentrant=False),
    ],
)
def test_pytorchs_operators_between_pieces(between):
    reports = assert_trains_alike(Block(between), torch.randn(2, 2, 7, 6))
    assert all(report.kept for report in reports)


def test_autocast_is_lowered_whole():
    model = nn.Sequential(Bottleneck(3, 2), nn.Flatten(2), nn.Linear(36, 6), Block(F.silu))
    with torch.autocast("cpu"):
        assert pieces(assert_trains_alike(model, torch.randn(1, 4, 3, 6, 6), 0.15)) == WHOLE


def test_a_norms_result_is_not_saved():
    def saved_bytes(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        return sum(storages.values())

    model, x = Bottleneck(8, 2), torch.randn(4, 8, 6, 6).to(memory_format=torch.channels_last)
    inner = x.nbytes // 4
    assert saved_bytes(compiled(model)[0]) <= saved_bytes(model) - 2 * inner + 100


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_as_in_pytorch(device):
    """Batch norm keeps its statistics. With those of so few images, training is chaotic: eager
    mode's own second loss moves by a tenth when the images change by a millionth.
    """
    from benchmarks.models.architectures import build

    images = F.interpolate(torch.randn(16, 3, 8, 8), 64, mode="bicubic")
    labels = torch.arange(16) % 4
    model, _ = build("resnet50")
    model.to(memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    losses = []
    for call, module in ((compiled(model, device)[0], model), (twin, twin)):
        optimiser = torch.optim.SGD(module.parameters(), 1e-4)
        losses.append([])
        for _ in range(30):
            optimiser.zero_grad()
            loss = F.cross_entropy(call(images), labels)
            loss.backward()
            optimiser.step()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[0][-1] < 0.8 * losses[0][0]
