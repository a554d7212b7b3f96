"""The networks and lists of layers. Batch norms are folded into the convolutions for everyone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from benchmarks.workloads import Layer, Network, Shape


def conv(
    src: Shape,
    channels: int,
    kernel: int,
    stride: int = 1,
    *,
    padded: bool = True,
    groups: int = 1,
    relu: bool = True,
) -> Layer:
    rank = len(src) - 2
    padding = kernel // 2 if padded else 0
    window = (kernel,) * rank, (stride,) * rank, (padding,) * rank
    return Layer("conv", src, channels, *window, groups, relu)


def pool(
    op: Literal["max_pool", "avg_pool"], src: Shape, kernel: int, stride: int, padding: int = 0
) -> Layer:
    rank = len(src) - 2
    return Layer(op, src, src[1], (kernel,) * rank, (stride,) * rank, (padding,) * rank)


class _Builder:
    """Appends layers, each reading the newest value unless told otherwise."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    @property
    def value(self) -> int:
        return len(self.layers)

    @property
    def shape(self) -> Shape:
        return self.layers[-1].dst_shape

    def add(self, layer: Layer, src: int | None = None, residual: int | None = None) -> int:
        self.layers.append(replace(layer, src=src or self.value, residual=residual))
        return self.value

    def classify(self) -> None:
        self.add(pool("avg_pool", self.shape, self.shape[2], 1))
        self.add(replace(conv(self.shape, 1000, 1, relu=False), op="linear"))


def resnet50(batch: int) -> Network:
    """Version 1.5, which strides in the 3x3 layer."""
    net = _Builder()
    net.add(conv((batch, 3, 224, 224), 64, 7, 2))
    net.add(pool("max_pool", net.shape, 3, 2, 1))
    for width, blocks, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            src = net.value
            shape = net.shape
            stride = 1 if block else first_stride
            skip = src if block else net.add(conv(shape, 4 * width, 1, stride, relu=False))
            net.add(conv(shape, width, 1), src=src)
            net.add(conv(net.shape, width, 3, stride))
            net.add(conv(net.shape, 4 * width, 1), residual=skip)
    net.classify()
    return Network(f"resnet50 mb{batch}", tuple(net.layers))


def vgg16_features() -> Network:
    net = _Builder()
    shape: Shape = (1, 3, 224, 224)
    for width, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            net.add(conv(shape, width, 3))
            shape = net.shape
        net.add(pool("max_pool", shape, 2, 2))
        shape = net.shape
    return Network("vgg16 features", tuple(net.layers))


def mobilenet_v1() -> Network:
    net = _Builder()
    net.add(conv((1, 3, 224, 224), 32, 3, 2))
    blocks = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
    for width, stride in [*blocks, (1024, 2), (1024, 1)]:
        net.add(conv(net.shape, net.shape[1], 3, stride, groups=net.shape[1]))
        net.add(conv(net.shape, width, 1))
    net.classify()
    return Network("mobilenet_v1", tuple(net.layers))


def alone(layers: Iterable[Layer], *, relu: bool = True) -> tuple[Network, ...]:
    """Each distinct layer as a workload of its own, with its count."""
    counts = Counter(
        replace(layer, src=0, residual=None, relu=relu and layer.has_weights) for layer in layers
    )
    return tuple(
        Network(("" if layer.has_weights else f"{layer.op} ") + layer.descriptor, (layer,), count)
        for layer, count in counts.items()
    )


def unet3d_layers() -> tuple[Network, ...]:
    """The contracting path of 3D U-Net, unpadded, on a tile of 116 x 132 x 132."""
    layers = [
        (3, 32, 116, 132),
        (32, 64, 114, 130),
        (64, 64, 56, 64),
        (64, 128, 54, 62),
        (128, 128, 28, 30),
        (128, 256, 26, 28),
        (256, 256, 12, 13),
        (256, 512, 10, 11),
    ]
    return tuple(
        Network(
            f"ic{ic}id{depth}ih{side}iw{side}oc{oc}kd3kh3kw3",
            (conv((1, ic, depth, side, side), oc, 3, padded=False),),
        )
        for ic, oc, depth, side in layers
    )


# No shipped tuning table may list these: they measure the cost model.
MIXED_LAYERS = (
    conv((1, 37, 45, 45), 53, 3),
    conv((1, 67, 61, 61), 35, 3, 2),
    conv((1, 100, 33, 33), 150, 1),
    conv((1, 19, 90, 90), 23, 3),
    conv((1, 48, 35, 35), 64, 5),
    conv((1, 96, 27, 27), 256, 5, groups=2),
    conv((1, 128, 40, 40), 128, 3, groups=4),
    conv((1, 256, 28, 28), 256, 3, groups=32),
    conv((1, 80, 1500), 192, 3),
    conv((1, 64, 4000), 64, 9),
    conv((1, 192, 1000), 192, 5, 2),
)

POOLING_LAYERS = (
    pool("max_pool", (1, 64, 112, 112), 3, 2, 1),
    pool("max_pool", (1, 64, 224, 224), 2, 2),
    pool("max_pool", (1, 256, 56, 56), 2, 2),
    pool("max_pool", (1, 192, 28, 28), 3, 1, 1),
    pool("max_pool", (1, 32, 32, 32, 32), 2, 2),
    pool("avg_pool", (1, 128, 56, 56), 2, 2),
    pool("avg_pool", (1, 288, 35, 35), 3, 1, 1),
    pool("avg_pool", (1, 2048, 7, 7), 7, 1),
)
