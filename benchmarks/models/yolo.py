"""The layout of Ultralytics' YOLOv8-n: a C2f backbone, SPPF, a PAN neck and a decoupled head."""

import torch
from torch import Tensor, nn


def _conv(src: int, dst: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(src, dst, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(dst), nn.SiLU())


def _heads(width: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(_conv(src, width, 3), _conv(width, width, 3), nn.Conv2d(width, width, 1))
        for src in (64, 128, 256)
    )


class _C2f(nn.Module):
    def __init__(self, src: int, dst: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = dst // 2
        self.residual = residual
        self.first = _conv(src, dst)
        self.last = _conv((2 + depth) * half, dst)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class YoloV8n(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p3 = nn.Sequential(
            _conv(3, 16, 3, 2),
            _conv(16, 32, 3, 2),
            _C2f(32, 32, 1, residual=True),
            _conv(32, 64, 3, 2),
            _C2f(64, 64, 2, residual=True),
        )
        self.p4 = nn.Sequential(_conv(64, 128, 3, 2), _C2f(128, 128, 2, residual=True))
        self.p5 = nn.Sequential(
            _conv(128, 256, 3, 2), _C2f(256, 256, 1, residual=True), _conv(256, 128)
        )
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.sppf = _conv(512, 256)
        self.up = nn.Upsample(scale_factor=2.0)
        self.neck = nn.ModuleList([_C2f(384, 128), _C2f(192, 64), _C2f(192, 128), _C2f(384, 256)])
        self.down = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.boxes = _heads(64)
        self.classes = _heads(80)

    def forward(self, x: Tensor) -> Tensor:
        p3 = self.p3(x)
        p4 = self.p4(p3)
        pooled = [self.p5(p4)]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        p5 = self.sppf(torch.cat(pooled, 1))
        n4 = self.neck[0](torch.cat([self.up(p5), p4], 1))
        o3 = self.neck[1](torch.cat([self.up(n4), p3], 1))
        o4 = self.neck[2](torch.cat([self.down[0](o3), n4], 1))
        o5 = self.neck[3](torch.cat([self.down[1](o4), p5], 1))
        levels = [
            torch.cat([boxes(level), classes(level)], 1).flatten(2)
            for boxes, classes, level in zip(self.boxes, self.classes, (o3, o4, o5), strict=True)
        ]
        return torch.cat(levels, 2)
