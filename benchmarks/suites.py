"""Who races on what."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks import calls, filters, language, networks, traffic
from benchmarks.libraries import LIBRARIES
from benchmarks.models import MODELS, TRAINING_STEPS
from benchmarks.workloads import FULL_WEIGHT, Product, Workload

PEERS = ("torch", "onednn", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Comparison:
    """One row of the summary: one of our contestants against each workload's best peer.

    "total" compares the total times, "mean" their geometric means, and "memory" peak memory.
    With `exact_only`, a peer counts only where it does not saturate.
    """

    title: str
    workloads: tuple[Workload, ...]
    ours: str = "dnnlpy"
    peers: tuple[str, ...] = PEERS
    measure: Literal["total", "mean", "memory"] = "total"
    exact_only: bool = False


@dataclass(frozen=True)
class Pace:
    """In each round every contestant has one turn, which lasts at least `seconds`."""

    rounds: int
    seconds: float


class Suite:
    """Comparisons that share their timings. One that is `on_request` runs only when named."""

    def __init__(self, pace: Pace, *comparisons: Comparison, on_request: bool = False) -> None:
        self.pace = pace
        self.comparisons = comparisons
        self.on_request = on_request
        self.workloads = list(dict.fromkeys(w for each in comparisons for w in each.workloads))

    def contestants(self, work: Workload | None = None) -> list[str]:
        """Those that race on a workload, or on any. Ours come first."""
        rows = [each for each in self.comparisons if work is None or work in each.workloads]
        return list(dict.fromkeys([r.ours for r in rows] + [p for r in rows for p in r.peers]))


_BY_LAYER = Pace(5, 0.03)
_BY_NETWORK = Pace(9, 0.12)
_BY_MODEL = Pace(5, 0.15)

_RESNET = networks.resnet50(1)
_MOBILENET = networks.mobilenet_v1()
_VGG = networks.vgg16_features()
_RESNET_CONVS = [layer for layer in _RESNET.layers if layer.op == "conv"]
_LAYERS = networks.alone(_RESNET_CONVS)
_MIXED = networks.alone(networks.MIXED_LAYERS)


def _start_rows(name: str) -> list[Comparison]:
    model, ours, floor = (MODELS[name],), "dnnlpy-start", ("empty-kernel-start",)
    peers = ("openvino-cached-start", "onnxruntime-start")
    return [
        Comparison(f"Start of {name}, warm", model, ours, peers),
        Comparison(f"Start of {name}, warm / an empty kernel", model, ours, floor),
        Comparison(f"Start of {name}, empty cache", model, "dnnlpy-cold-start", peers),
        Comparison(f"Start of {name}, peak memory / OpenVINO", model, ours, peers[:1], "memory"),
        Comparison(f"Start of {name}, peak memory / an empty kernel", model, ours, floor, "memory"),
    ]


def _against_exact(row: Comparison, *libraries: str) -> Comparison:
    """The row without the peers that saturate, and with these libraries' exact modes."""
    peers = (*row.peers, *(f"{library}-exact-int8" for library in libraries))
    return replace(row, title=f"{row.title} / exact peers", peers=peers, exact_only=True)


def _model_suites() -> dict[str, Suite]:
    nine = tuple(MODELS.values())
    quantised = tuple(model for model in nine if model.quantised)
    resnet = (MODELS["resnet50"],)
    runtimes = ("openvino", "onnxruntime")
    compiled = Comparison("Nine models, torch.compile", nine, "dnnlpy-compile", runtimes, "mean")
    training = Comparison(
        "Training steps / eager PyTorch", TRAINING_STEPS, "dnnlpy-train", ("torch-train",), "mean"
    )
    in_bytes = Comparison(
        "Three models, int8",
        quantised,
        "dnnlpy-int8",
        ("openvino-int8", "onnxruntime-int8"),
        "mean",
    )
    return {
        "models": Suite(
            _BY_MODEL,
            Comparison("Nine models", nine, "dnnlpy", runtimes, "mean"),
            Comparison("Pretrained ResNet-50", resnet, "dnnlpy", runtimes),
        ),
        "models-bf16": Suite(
            _BY_MODEL,
            Comparison("Nine models, bfloat16", nine, "dnnlpy-bf16", ("openvino-bf16",), "mean"),
        ),
        "models-int8": Suite(_BY_MODEL, in_bytes, _against_exact(in_bytes, "onnxruntime")),
        "start": Suite(Pace(5, 0), *_start_rows("resnet50"), *_start_rows("minilm")),
        "compile": Suite(_BY_MODEL, compiled),
        "training": Suite(Pace(5, 0), training),
        # Inductor takes many minutes to compile these.
        "inductor": Suite(
            _BY_MODEL,
            replace(compiled, title="Nine models, torch.compile / Inductor", peers=("inductor",)),
            replace(training, title="Training steps / Inductor", peers=("inductor-train",)),
            on_request=True,
        ),
    }


def _traffic_suites() -> dict[str, Suite]:
    contestants = "dnnlpy-traffic", ("openvino-traffic", "onnxruntime-traffic")
    streams = (traffic.SENTENCES, traffic.BATCHES, *traffic.IMAGES)
    compiled = Comparison(
        f"Traffic: {traffic.COMPILED_SENTENCES.name} / eager PyTorch or Inductor",
        (traffic.COMPILED_SENTENCES,),
        "dnnlpy-compile-traffic",
        ("torch-traffic", "inductor-traffic"),
    )
    rows = (Comparison(f"Traffic: {stream.name}", (stream,), *contestants) for stream in streams)
    quantised = Comparison(
        f"Traffic: {traffic.QUANTISED_SENTENCES.name} / ONNX Runtime",
        (traffic.QUANTISED_SENTENCES,),
        "dnnlpy-int8-traffic",
        ("onnxruntime-int8-traffic",),
    )
    return {
        "traffic": Suite(Pace(3, 0), *rows, quantised),
        "traffic-compile": Suite(Pace(3, 0), compiled),
    }


def _shared_core_suites() -> dict[str, Suite]:
    three = tuple(MODELS[name] for name in ("resnet50", "minilm", "mobilenetv2"))
    servers = ("openvino-throughput", "openvino-queue", "onnxruntime-throughput")
    rows = [
        Comparison(f"Requests a second: {model.name}", (model,), "dnnlpy-throughput", servers)
        for model in three
    ]
    default = "dnnlpy-default-throughput"
    rows.append(Comparison("Requests a second, default threads", three, default, servers, "mean"))
    slowed = ("openvino-unequal", "onnxruntime-unequal")
    unequal = Comparison("One slow core", three, "dnnlpy-unequal", slowed, "mean")
    ideal = replace(unequal, title="One slow core / the ideal", peers=("ideal-unequal",))
    return {"throughput": Suite(Pace(5, 0), *rows), "unequal": Suite(Pace(3, 0), unequal, ideal)}


def _library_suites() -> dict[str, Suite]:
    contestants = "dnnlpy-sessions", ("onnxruntime-sessions",)
    jobs = tuple(LIBRARIES.values())
    row = Comparison("Six libraries' sessions / ONNX Runtime", jobs, *contestants, "mean")
    return {"libraries": Suite(Pace(2, 0), row)}


def _language_suites() -> dict[str, Suite]:
    ours, peers = "dnnlpy-generate", ("onnxruntime-genai", "llama.cpp")
    writing = (language.TOKENS, language.LATE_TOKENS)
    rows = [
        Comparison(f"SmolLM2, {w.name}", (w,), ours, peers) for w in (language.PROMPT, *writing)
    ]
    rows += [
        Comparison(
            "SmolLM2, peak memory / onnxruntime-genai", writing[:1], ours, peers[:1], "memory"
        ),
        Comparison("SmolLM2, writing / only reading its bytes", writing, ours, ("memory",), "mean"),
    ]
    return {"language": Suite(Pace(3, 0), *rows)}


def _float32_suites() -> dict[str, Suite]:
    pointwise = networks.alone(c for c in _RESNET_CONVS if c.kernel == (1, 1))
    dense = networks.alone(c for c in _RESNET_CONVS if c.kernel == (3, 3) and c.stride == (1, 1))
    depthwise = networks.alone(layer for layer in _MOBILENET.layers if layer.groups > 1)
    pooling = networks.alone(networks.POOLING_LAYERS)
    no_onednn = ("torch", "onnxruntime", "openvino")  # PyTorch has no packed form of pooling.
    return {
        "layers": Suite(
            _BY_LAYER,
            Comparison("ResNet-50, convolution layers", _LAYERS),
            Comparison("ResNet-50, 1x1 layers", pointwise),
            Comparison("ResNet-50, 3x3 stride-1 layers", dense),
        ),
        "resnet50": Suite(
            _BY_NETWORK,
            Comparison("ResNet-50, batch 1", (_RESNET,)),
            Comparison("ResNet-50, batch 8", (networks.resnet50(8),)),
        ),
        "vgg16": Suite(_BY_NETWORK, Comparison("VGG-16, convolutions and pooling", (_VGG,))),
        "unet3d": Suite(Pace(2, 0), Comparison("3D U-Net, 3x3x3 layers", networks.unet3d_layers())),
        "mixed": Suite(
            _BY_LAYER, Comparison("Mixed untuned layers", _MIXED, peers=(*PEERS, "torch-plain"))
        ),
        "mobilenet": Suite(_BY_NETWORK, Comparison("MobileNet v1", (_MOBILENET,))),
        "depthwise": Suite(_BY_LAYER, Comparison("MobileNet v1, depthwise layers", depthwise)),
        "pooling": Suite(_BY_LAYER, Comparison("Pooling", pooling, peers=no_onednn)),
    }


def _narrow_type_suites() -> dict[str, Suite]:
    vgg = networks.alone(layer for layer in _VGG.layers if layer.op == "conv")
    mobilenet = networks.alone(layer for layer in _MOBILENET.layers if layer.op == "conv")
    bfloat16 = "dnnlpy-bf16", ("openvino-bf16", "onednn-bf16")
    float16 = "dnnlpy-f16", ("openvino-f16", "onednn-f16")
    int8 = "dnnlpy-int8", ("openvino-int8", "onednn-int8", "onnxruntime-int8")
    full_layers = networks.alone(replace(c, max_weight=FULL_WEIGHT) for c in _RESNET_CONVS)
    full = Comparison("int8 with full-range weights", full_layers, *int8)
    return {
        "bf16": Suite(
            _BY_LAYER,
            Comparison("bfloat16, ResNet-50's layers", _LAYERS, *bfloat16),
            Comparison("bfloat16, VGG-16's layers", vgg, *bfloat16),
            Comparison("bfloat16, MobileNet v1's layers", mobilenet, *bfloat16),
            Comparison("bfloat16, mixed untuned layers", _MIXED, *bfloat16),
        ),
        "f16": Suite(_BY_LAYER, Comparison("float16, ResNet-50's layers", _LAYERS, *float16)),
        "int8": Suite(_BY_LAYER, Comparison("int8, ResNet-50's layers", _LAYERS, *int8)),
        "int8-full": Suite(
            _BY_LAYER, _against_exact(full, "openvino", "onednn", "onnxruntime"), full
        ),
    }


def _product_suite(name: str, products: tuple[Product, ...], *unpacked_peers: str) -> Suite:
    peers = ("onednn-call", *unpacked_peers)
    return Suite(
        Pace(5, 0.06),
        Comparison(f"{name}, one call", products, "dnnlpy-call", peers, "mean"),
        Comparison(f"{name}, b packed / oneDNN", products, "dnnlpy", ("onednn",), "mean"),
    )


def _call_suites() -> dict[str, Suite]:
    squares = tuple(Product(f"{n}x{n}x{n}", n) for n in (256, 512, 1024, 2048))
    blocks = tuple(Product(f"{batch} of 64x64x64", 64, batch) for batch in (16, 64, 256))
    bare = networks.alone(_RESNET_CONVS, relu=False)
    data = tuple(replace(n, name=f"bwd_d {n.name}", direction="backward_data") for n in bare)
    weights = tuple(replace(n, name=f"bwd_w {n.name}", direction="backward_weights") for n in bare)
    tiny = Comparison("Tiny calls / PyTorch", calls.TINY, "dnnlpy-object", ("torch-layer",), "mean")
    eager = ("torch", "torch-plain")
    return {
        "matmul": _product_suite("matmul", squares, "numpy"),
        "brgemm": _product_suite("brgemm", blocks, "addbmm"),
        "call": Suite(
            Pace(5, 0.04), Comparison("dn.conv / F.conv2d", bare, "dnnlpy-call", ("torch-plain",))
        ),
        "backward": Suite(
            Pace(3, 0.04),
            Comparison("Backward data / PyTorch", data, peers=eager),
            Comparison("Backward weights / PyTorch", weights, peers=eager),
        ),
        "launch": Suite(Pace(5, 0.02), tiny),
        "threads": Suite(
            _BY_NETWORK,
            Comparison("Two threads / one", (_RESNET,), "dnnlpy-2-threads", ("dnnlpy-1-thread",)),
        ),
    }


def _filter_suites() -> dict[str, Suite]:
    ours = "dnnlpy-ndimage"
    images = Comparison("Image filters / OpenCV", filters.IMAGES, ours, ("opencv",), "mean")
    volumes = Comparison("Volume filters / SciPy", filters.VOLUMES, ours, ("scipy",), "mean")
    return {"filters": Suite(Pace(3, 0.04), images), "volumes": Suite(Pace(2, 0.04), volumes)}


_FUNCTIONS = "dnnlpy-function", ("numpy-function", "torch-function")


def sweep_suite(seed: int) -> Suite:
    return Suite(
        Pace(3, 0.012), Comparison("Random shapes", calls.sweep(seed), *_FUNCTIONS, "mean")
    )


def _shape_suites() -> dict[str, Suite]:
    thin = Comparison("Thin and tiny problems", calls.THIN, *_FUNCTIONS, "mean")
    return {"thin": Suite(Pace(5, 0.04), thin), "sweep": sweep_suite(calls.SWEEP_SEED)}


SUITES = _model_suites() | _traffic_suites() | _library_suites() | _shared_core_suites()
SUITES |= _float32_suites() | _narrow_type_suites()
SUITES |= _call_suites() | _filter_suites() | _shape_suites() | _language_suites()
