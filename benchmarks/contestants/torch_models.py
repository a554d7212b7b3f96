"""Whole models as PyTorch modules: compiled inference, and training steps."""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.contestants import Runner
from benchmarks.models import Model, TrainingStep
from benchmarks.models.architectures import build


def _inference(model: Model, backend: str) -> Runner:
    torch.compiler.reset()
    torch.set_grad_enabled(False)
    module, x = build(model.name)
    run = partial(torch.compile(module, backend=backend, dynamic=False), x)
    run()  # Compile now, while the other contestants prepare too.
    return Runner(run, Tensor.numpy)


def _training(step: TrainingStep, backend: str | None) -> Runner:
    torch.compiler.reset()
    torch.set_grad_enabled(True)
    module, x = build(step.name)
    module.train().to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    forward = torch.compile(module, backend=backend, dynamic=False) if backend else module

    def run() -> None:
        module.zero_grad()
        forward(x).square().mean().backward()

    def gradients(_: None) -> NDArray[Any]:
        return torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).numpy()

    run()
    return Runner(run, gradients)


def inductor_training(step: TrainingStep) -> Runner | None:
    """In PyTorch 2.13 it fails on the strides of a replicating pad's gradient, in either layout."""
    try:
        return _training(step, "inductor")
    except AssertionError as error:
        if "replication_pad2d_backward" not in str(error):
            raise
        return None


dnnlpy_inference = partial(_inference, backend="dnnlpy")
inductor_inference = partial(_inference, backend="inductor")
dnnlpy_training = partial(_training, backend="dnnlpy")
eager_training = partial(_training, backend=None)
