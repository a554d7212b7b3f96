"""Seeded random programs with views, writes in place and aliased inputs, against eager mode."""

import random

import pytest
import torch
import torch.nn.functional as F
from tolerances import F64_MODEL
from torch.testing import assert_close

SHAPE = (2, 6, 4, 4)
# Each takes two tensors of SHAPE and weights, and gives a tensor of SHAPE.
VIEWS = [
    lambda a, b, w: a.mT,
    lambda a, b, w: a.permute(0, 2, 3, 1).unsqueeze(1)[:, 0].permute(0, 3, 1, 2),
    lambda a, b, w: torch.cat([a, b], 1)[:, 3:9],
    lambda a, b, w: torch.stack([a, b], 2).unbind(2)[1],
]
OPERATORS = [
    lambda a, b, w: F.conv2d(a, w, padding=1),
    lambda a, b, w: F.conv_transpose2d(a, w, padding=1),
    lambda a, b, w: a @ b / 4,
    lambda a, b, w: a * b.sigmoid() - 1,
    lambda a, b, w: torch.where(a > 0.1, a, b[:1].mean(1, keepdim=True)),
    lambda a, b, w: F.gelu(F.group_norm(a, 2, w[0, :, 0, 0])),
    lambda a, b, w: F.batch_norm(a, None, None, training=True).relu(),
    lambda a, b, w: F.instance_norm(a) + F.layer_norm(b, (4, 4)),
    lambda a, b, w: F.scaled_dot_product_attention(a, b, b),
    lambda a, b, w: F.interpolate(F.avg_pool2d(a, 2), 4, mode="bilinear"),
    lambda a, b, w: F.pad(a[..., 1:], (0, 1, 0, 0), "replicate").softmax(1),
    lambda a, b, w: a.flip(1).roll(1, 2) + torch.arange(4),
    lambda a, b, w: a.contiguous(memory_format=torch.channels_last).clone(),
    lambda a, b, w: a.tanh().cumprod(3),  # which stays in PyTorch
]
WRITES = [
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[:, 1:4].add_(b[:, :3] * 2),
    lambda a, b: a[1, :, ::2].copy_(b[0, :, 1:3].sin()),
    lambda a, b: a.mT[..., 0].fill_(0.25),
]


def random_program(seed, writes_inputs):
    rng = random.Random(seed)
    steps = [
        (rng.choice(rng.choice([VIEWS, OPERATORS, OPERATORS, WRITES])), rng.random(), rng.random())
        for _ in range(10)
    ]
    steps = [(step, step in WRITES, p, q) for step, p, q in steps]

    def program(x, y, w):
        values = [x, y]
        for step, is_write, p, q in steps:
            a, b = values[int(p**0.5 * len(values))], values[int(q * len(values))]
            if not is_write:
                values.append(step(a, b, w))
                continue
            if not writes_inputs:  # autograd may have saved it
                values.append(a := a.clone())
            step(a, b)
        return values[-5:]

    return program


def outcome(run, seed, trains):
    """The results, the inputs afterwards and the gradients, and which results share memory."""
    torch.manual_seed(seed)
    base = torch.randn(3, *SHAPE[1:], dtype=torch.float64, requires_grad=trains)
    w = torch.randn(6, 6, 3, 3, dtype=torch.float64).div(7).requires_grad_(trains)
    other = base[1:] if seed % 2 else base[1:].clone(memory_format=torch.channels_last)
    results = run(base[:2], other, w)
    storages = [x.untyped_storage().data_ptr() for x in (base, other, *results)]
    grads = []
    if trains:
        loss = sum((y * torch.randn(SHAPE, dtype=y.dtype)).sum() for y in results) + w.sum()
        grads = torch.autograd.grad(loss, [base, w])
    return [*results, base, other, *grads], list(map(storages.index, storages))


def check(seed, trains, device):
    torch.compiler.reset()
    program = random_program(seed, writes_inputs=not trains)
    run = torch.compile(program, backend="dnnlpy", fullgraph=True, options={"device": device})
    (ours, our_aliases), (eager, aliases) = (outcome(f, seed, trains) for f in (run, program))
    assert_close(ours, eager, rtol=100 * F64_MODEL, atol=100 * F64_MODEL)
    assert our_aliases == aliases


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_on_the_reference(seed, trains):
    check(seed, trains, "reference")


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "seed", [6, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 40))]
)
def test_on_the_device(seed, trains, device):
    check(seed, trains, device)
