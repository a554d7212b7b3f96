"""What is timed, as plain data from which every contestant builds the same computation."""

from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from benchmarks.calls import FunctionCall, ObjectCall
from benchmarks.filters import ImageFilter
from benchmarks.language import Generation
from benchmarks.libraries import Library
from benchmarks.models import Model, TrainingStep
from benchmarks.traffic import Stream

Shape: TypeAlias = tuple[int, ...]
Floats: TypeAlias = NDArray[np.float32]
Op: TypeAlias = Literal["conv", "linear", "max_pool", "avg_pool"]

# Float data is 8-bit data times a scale, so contestants of every type compute the same function.
SRC_SCALE = 1 / 128
DST_SCALE = 1 / 16
# The peers' AVX2 kernels are exact with the first of these, and saturate with the second.
REDUCED_WEIGHT, FULL_WEIGHT = 63, 127


def random_bytes(shape: Shape, seed: int = 0) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def random_floats(shape: Shape, seed: int = 0) -> Floats:
    return np.multiply(random_bytes(shape, seed), SRC_SCALE, dtype=np.float32)


@dataclass(frozen=True)
class Layer:
    """`relu(op(src) + bias + residual)`. Value 0 is the input, value i + 1 layer i's result."""

    op: Op
    src_shape: Shape
    channels: int
    kernel: Shape
    stride: Shape
    padding: Shape
    groups: int = 1
    relu: bool = False
    src: int = 0
    residual: int | None = None
    max_weight: int = REDUCED_WEIGHT  # in size, as a byte

    @property
    def has_weights(self) -> bool:
        return self.op in ("conv", "linear")

    @property
    def dst_shape(self) -> Shape:
        axes = zip(self.src_shape[2:], self.kernel, self.stride, self.padding, strict=True)
        return (
            self.src_shape[0],
            self.channels,
            *((i + 2 * p - k) // s + 1 for i, k, s, p in axes),
        )

    @property
    def is_global_average(self) -> bool:
        return self.op == "avg_pool" and self.kernel == self.src_shape[2:]

    @property
    def weight_shape(self) -> Shape:
        return (self.channels, self.src_shape[1] // self.groups, *self.kernel)

    @property
    def flops(self) -> int:
        """Those of the direct method, whatever method a contestant uses."""
        return 2 * prod(self.dst_shape) * prod(self.weight_shape[1:]) if self.has_weights else 0

    @property
    def descriptor(self) -> str:
        """The shape in benchdnn's notation. Every spatial axis has the same size here."""
        batch, channels, size = self.src_shape[:3]
        axis = "whd"[len(self.kernel) - 1]
        fields = [
            ("g", self.groups, 1),
            ("mb", batch, 1),
            ("ic", channels, None),
            (f"i{axis}", size, None),
            ("oc", self.channels if self.has_weights else None, None),
            (f"k{axis}", self.kernel[0], None),
            (f"s{axis}", self.stride[0], 1),
            (f"p{axis}", self.padding[0], None),
        ]
        return "".join(f"{key}{value}" for key, value, omitted in fields if value != omitted)

    @property
    def weight_scale(self) -> float:
        """He's initialisation, which keeps a deep network's values far from denormal."""
        return sqrt(6 / prod(self.weight_shape[1:])) / self.max_weight

    def weight_bytes(self) -> NDArray[np.int8]:
        rng = np.random.default_rng([1, self.src])
        return rng.integers(-self.max_weight, self.max_weight + 1, self.weight_shape, np.int8)

    def weights(self) -> Floats:
        return np.multiply(self.weight_bytes(), self.weight_scale, dtype=np.float32)

    def bias(self) -> Floats:
        """A whole number of the integer sum's steps, since ONNX Runtime's int8 takes it so."""
        step = SRC_SCALE * self.weight_scale
        drawn = np.random.default_rng([2, self.src]).random(self.channels, np.float32) - 0.5
        return np.multiply(np.rint(drawn / step), step, dtype=np.float32)


@dataclass(frozen=True)
class Network:
    """One layer or many. `count` is how often it occurs in the network that it was taken from."""

    name: str
    layers: tuple[Layer, ...]
    count: int = 1
    direction: Literal["forward", "backward_data", "backward_weights"] = "forward"

    @property
    def src_shape(self) -> Shape:
        return self.layers[0].src_shape

    @property
    def flops(self) -> int:
        return sum(layer.flops for layer in self.layers)

    def last_reads(self) -> list[list[int]]:
        """For each layer, the values that no later layer reads."""
        last = {v: i for i, layer in enumerate(self.layers) for v in (layer.src, layer.residual)}
        return [[v for v in last if v and last[v] == i] for i in range(len(self.layers))]

    def at_least_2d(self) -> "Network":
        """A 1D layer as a 2D one of height 1, the form in which the peers have fast layouts."""
        if len(self.src_shape) > 3:
            return self
        (layer,) = self.layers
        batch, channels, width = layer.src_shape
        lifted = replace(
            layer,
            src_shape=(batch, channels, 1, width),
            kernel=(1, *layer.kernel),
            stride=(1, *layer.stride),
            padding=(0, *layer.padding),
        )
        return replace(self, layers=(lifted,))


@dataclass(frozen=True)
class Product:
    """A product of square matrices, or with `batch` the sum of that many products."""

    name: str
    size: int
    batch: int | None = None
    count: int = 1

    @property
    def flops(self) -> int:
        return 2 * (self.batch or 1) * self.size**3

    def operands(self) -> tuple[Floats, Floats]:
        shape = (self.batch, self.size, self.size) if self.batch else (self.size, self.size)
        return random_floats(shape), random_floats(shape, seed=1) - 1


Workload: TypeAlias = (
    Network
    | Product
    | Model
    | TrainingStep
    | ImageFilter
    | FunctionCall
    | ObjectCall
    | Stream
    | Library
    | Generation
)
