"""Stable Diffusion's VAE decoder: group norm, SiLU, 3x3 layers, one attention, upsampling."""

import torch.nn.functional as F
from torch import Tensor, nn


def _unit(src: int, dst: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, src), nn.SiLU(), nn.Conv2d(src, dst, 3, padding=1))


class _Residual(nn.Module):
    def __init__(self, src: int, dst: int) -> None:
        super().__init__()
        self.units = nn.Sequential(_unit(src, dst), _unit(dst, dst))
        self.skip = nn.Conv2d(src, dst, 1) if src != dst else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.units(x)


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x).flatten(2).transpose(1, 2))[:, None].chunk(3, -1)
        y = self.out(F.scaled_dot_product_attention(q, k, v)[:, 0])
        return x + y.transpose(1, 2).reshape(x.shape)


def sd_vae_decoder() -> nn.Module:
    layers = [
        nn.Conv2d(4, 512, 3, padding=1),
        _Residual(512, 512),
        _Attention(512),
        _Residual(512, 512),
    ]
    for src, dst in (512, 512), (512, 512), (512, 256), (256, 128):
        layers += [_Residual(src, dst), _Residual(dst, dst), _Residual(dst, dst)]
        layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(dst, dst, 3, padding=1)]
    return nn.Sequential(*layers[:-2], _unit(128, 3))  # the last level does not upsample
