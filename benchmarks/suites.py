"""Who races on what, and the ratio that dnnlpy aims for."""

from dataclasses import dataclass, replace

from benchmarks import networks
from benchmarks.workloads import Network, Product, Workload

PEERS = ("torch", "onednn", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Target:
    """`goal` bounds the peers' time over ours: in total, or with `each` on every workload."""

    title: str
    goal: float | None
    workloads: tuple[Workload, ...]
    ours: str = "dnnlpy"
    peers: tuple[str, ...] = PEERS
    each: bool = False


@dataclass(frozen=True)
class Pace:
    """In each round every contestant has one turn, which lasts at least `seconds`."""

    rounds: int
    seconds: float
    calls_per_wait: int = 1


@dataclass(frozen=True)
class Suite:
    pace: Pace
    targets: tuple[Target, ...]

    @property
    def workloads(self) -> list[Workload]:
        return list(dict.fromkeys(work for target in self.targets for work in target.workloads))

    @property
    def contestants(self) -> list[str]:
        ours = [target.ours for target in self.targets]
        return list(dict.fromkeys(ours + [peer for t in self.targets for peer in t.peers]))


def _suites() -> dict[str, Suite]:
    by_layer, by_call, whole = Pace(5, 0.03, calls_per_wait=10), Pace(5, 0.04), Pace(15, 0.12)

    resnet, mobilenet = networks.resnet50(1), networks.mobilenet_v1()
    convs = [layer for layer in resnet.layers if layer.op == "conv"]
    layers, bare_layers = networks.alone(convs), networks.alone(convs, relu=False)
    pointwise = networks.alone(c for c in convs if c.kernel == (1, 1))
    dense = networks.alone(c for c in convs if c.kernel == (3, 3) and c.stride == (1, 1))
    depthwise = networks.alone(layer for layer in mobilenet.layers if layer.groups > 1)
    mixed, pooling = networks.alone(networks.MIXED_LAYERS), networks.alone(networks.POOLING_LAYERS)
    data = tuple(replace(n, name=f"bwd_d {n.name}", direction="backward_data") for n in bare_layers)
    weights = tuple(
        replace(n, name=f"bwd_w {n.name}", direction="backward_weights") for n in bare_layers
    )
    squares = tuple(Product(f"{n}x{n}x{n}", n) for n in (256, 512, 1024, 2048))
    blocks = tuple(Product(f"{batch} of 64x64x64", 64, batch) for batch in (16, 64, 256))
    tiny = (Network("tiny", (networks.conv((1, 8, 2, 2), 8, 1),)),)

    def suite(pace: Pace, *targets: Target) -> Suite:
        return Suite(pace, targets)

    def against(
        title: str, goal: float | None, workloads: tuple[Workload, ...], ours: str, *peers: str
    ) -> Target:
        return Target(title, goal, workloads, ours, peers)

    no_onednn = ("torch", "onnxruntime", "openvino")  # PyTorch has no packed form of pooling.
    eager = ("torch", "torch-plain")
    compiled = "dnnlpy-compile"
    return {
        "layers": suite(
            by_layer,
            Target("ResNet-50, convolution layers", 0.9, layers),
            Target("ResNet-50, 1x1 layers", 1.0, pointwise),
            Target("ResNet-50, 3x3 stride-1 layers", 2.0, dense),
        ),
        "resnet50": suite(
            whole,
            Target("ResNet-50, batch 1", 1.15, (resnet,)),
            Target("ResNet-50, batch 8", 1.15, (networks.resnet50(8),)),
        ),
        "vgg16": suite(
            whole, Target("VGG-16, convolutions and pooling", 2.0, (networks.vgg16_features(),))
        ),
        "unet3d": suite(
            Pace(2, 0), Target("3D U-Net, 3x3x3 layers", 2.0, networks.unet3d_layers())
        ),
        "mixed": suite(
            by_layer, Target("Mixed untuned layers", 1.1, mixed, peers=(*PEERS, "torch-plain"))
        ),
        "mobilenet": suite(whole, Target("MobileNet v1", 1.0, (mobilenet,))),
        "depthwise": suite(by_layer, Target("MobileNet v1, depthwise layers", 1.0, depthwise)),
        "pooling": suite(by_layer, Target("Pooling", 1.0, pooling, peers=no_onednn)),
        "matmul": suite(
            Pace(5, 0.1),
            Target("matmul / NumPy, worst size", 1.0, squares, "dnnlpy-call", ("numpy",), True),
        ),
        "brgemm": suite(
            Pace(5, 0.1),
            Target("brgemm / addbmm, worst batch", 1.0, blocks, "dnnlpy-call", ("addbmm",), True),
        ),
        "call": suite(
            by_call, against("dn.conv / F.conv2d", 1.0, bare_layers, "dnnlpy-call", "torch-plain")
        ),
        "int8": suite(
            by_layer,
            against("int8 / ONNX Runtime's int8", 1.0, layers, "dnnlpy-int8", "onnxruntime-int8"),
            against("int8 / our float32", 1.0, layers, "dnnlpy-int8", "dnnlpy"),
            against("int8 / our direct float32", 1.0, layers, "dnnlpy-int8", "dnnlpy-direct"),
        ),
        "halves": suite(
            by_layer,
            against("float16 / our float32", 0.85, layers, "dnnlpy-f16", "dnnlpy"),
            against("bfloat16 / our float32", 0.85, layers, "dnnlpy-bf16", "dnnlpy"),
        ),
        "backward": suite(
            Pace(3, 0.04),
            against("Backward data / PyTorch", 0.8, data, "dnnlpy", *eager),
            against("Backward weights / PyTorch", 0.8, weights, "dnnlpy", *eager),
        ),
        "launch": suite(
            Pace(9, 0.05), against("Tiny call / empty kernel", 1 / 1.5, tiny, "dnnlpy", "dpctl")
        ),
        "threads": suite(
            whole,
            against("Two threads / one", 1.8, (resnet,), "dnnlpy-2-threads", "dnnlpy-1-thread"),
        ),
        "compile": suite(
            whole,
            against("torch.compile / eager", 1.4, (resnet,), compiled, "torch"),
            against("torch.compile / our primitives", 1 / 1.1, (resnet,), compiled, "dnnlpy"),
            against("torch.compile / Inductor", None, (resnet,), compiled, "inductor"),
        ),
    }


SUITES = _suites()
