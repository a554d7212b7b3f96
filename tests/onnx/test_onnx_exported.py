"""Files from both of PyTorch's exporters, with free sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tolerances import F32_MODEL, F32_SUM
from torch import nn

import dnnlpy as dn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.SiLU())
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        x = F.interpolate(self.stem(x), scale_factor=2.0, mode="bilinear")
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        q, k, v = self.qkv(tokens).reshape(x.shape[0], -1, 6, 8).transpose(1, 2).chunk(3, 1)
        y = F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)).clone()
        y[:, :, 0] = 1
        return y.mean(2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_an_export_with_free_sizes(dynamo, tmp_path, device):
    torch.manual_seed(0)
    module = Mixed().eval()
    free = {0: "batch", 2: "height"}
    options = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": {"x": free}}
    example = (torch.randn(2, 3, 8, 6),)
    path = tmp_path / "m.onnx"
    torch.onnx.export(module, example, path, input_names=["x"], dynamo=dynamo, **options)
    model = dn.load(path, device=device)
    for x in (torch.randn(2, 3, 8, 6), torch.randn(3, 3, 11, 6)):
        np.testing.assert_allclose(model(x.numpy()), module(x).detach(), 2 * F32_MODEL, 2 * F32_SUM)
