"""Races the portable kernels against cuBLAS and cuDNN on an NVIDIA card, in true float32.

It then runs ResNet-50 and MiniLM whole, with seeded random weights, against the reference.
It needs pyopencl, onnx, transformers and a CUDA build of PyTorch. `--tune` times other tilings.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dnnlpy as dn
from benchmarks.gpu_cases import CASES
from benchmarks.gpu_rig import DEVICE, Rig, disagreements
from benchmarks.gpu_rig_models import run_model
from benchmarks.models.architectures import seeded
from benchmarks.networks import alone, resnet50
from benchmarks.workloads import Layer
from dnnlpy._operations import plan
from dnnlpy._problems.problem import Conv
from dnnlpy.tuning._gpu_model import candidates
from dnnlpy.verify._model import compare

SIDE = 4096
BATCH = 64
TOLERANCE = 1e-5  # of the largest result


def peer_seconds(run: Callable[[], Any], repeats: int = 10, rounds: int = 5) -> float:
    """Timed as `Rig.seconds` times."""
    times = []
    for _ in range(rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e-3 / repeats)
    return float(statistics.median(times[1:]))


def require_agreement(ours: Any, exact: torch.Tensor) -> None:
    error = float((torch.from_numpy(ours).cuda() - exact).abs().max() / exact.abs().max())
    if not error <= TOLERANCE:
        raise AssertionError(f"the result is off by {error:.1e} of its largest element")


def race_product(rig: Rig) -> tuple[float, float]:
    """Our time, packing included, and cuBLAS's."""
    a, b = torch.randn(2, SIDE, SIDE, device="cuda")
    ours = dn.matmul(a.cpu().numpy(), b.cpu().numpy(), device=DEVICE)
    require_agreement(ours, a.double() @ b.double())
    return rig.seconds(rig.bind(rig.plan.prepare + rig.plan.launches)), peer_seconds(lambda: a @ b)


def race_layer(rig: Rig, layer: Layer) -> tuple[float, float]:
    """Our time with packed weights, and cuDNN's with its best algorithm and layout."""
    x, w = (torch.randn(shape, device="cuda") for shape in (layer.src_shape, layer.weight_shape))
    last = [tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, w)]
    window: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
    theirs = partial(torch.nn.functional.conv2d, **window)
    ours = dn.conv(last[0].cpu().numpy(), w.cpu().numpy(), device=DEVICE, **window)
    require_agreement(ours, theirs(x.double(), w.double()))
    best = min(peer_seconds(partial(theirs, *pair)) for pair in ((x, w), last))
    return rig.seconds(rig.bind(rig.plan.launches)), best


def check_model(rig: Rig, name: str, module: torch.nn.Module, x: torch.Tensor) -> bool:
    """Prints its error against the reference on a few samples, and its time for all of them."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        options: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(module, (x[:2],), path, dynamo=False, opset_version=18, **options)
        found, program = run_model(rig, dn.load(path), x.numpy())
        deviation = compare(found[-2:], dn.load(path, device="reference")(x[-2:].numpy()))
        theirs = peer_seconds(partial(module.cuda(), x.cuda()))
    seconds = rig.seconds(program.launches, repeats=2)
    print(
        f"{name} at batch {len(x)}: {len(program.launches)} launches in {seconds * 1e3:.2f} ms "
        f"(PyTorch: {theirs * 1e3:.2f} ms); error {deviation.error:.1e} of the largest result"
    )
    by_path: dict[str, float] = defaultdict(float)
    for kind, launches in program.steps:
        by_path[kind] += rig.seconds(launches, rounds=1)
    for kind, seconds in by_path.items():
        print(f"    {seconds * 1e3:6.2f} ms {kind}")
    return deviation.passed


def tune(rig: Rig, count: int) -> None:
    """Prints the speed of the latest convolution's first candidates, relative to the best."""
    problem = rig.binding.problem
    times = {}
    assert isinstance(problem, Conv)
    for schedule in candidates(problem, rig.target)[:count]:
        rig.adopt(plan(problem, rig.binding.tensors, rig.target, schedule))
        times[schedule] = rig.seconds(rig.bind(rig.plan.launches), rounds=1)
    for schedule, seconds in times.items():
        print(f"    {min(times.values()) / seconds:.2f} {dict(schedule.parameters)}")


def report(name: str, flops: float, ours: float, theirs: float) -> None:
    rates = " | ".join(f"{flops / seconds / 1e12:.1f}" for seconds in (ours, theirs))
    print(f"| {name} | {ours * 1e3:.3f} | {theirs * 1e3:.3f} | {rates} | {theirs / ours:.2f} |")


def nvidia_rig() -> Rig:
    """NVIDIA's OpenCL driver comes with CUDA's, but is often not registered."""
    with tempfile.TemporaryDirectory() as vendors:
        Path(vendors, "nvidia.icd").write_text("libnvidia-opencl.so.1\n", encoding="ascii")
        os.environ["OCL_ICD_VENDORS"] = vendors
        os.environ.pop("OCL_ICD_FILENAMES", None)
        return Rig()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=int, default=0, metavar="N", help="tilings for each layer")
    tilings = parser.parse_args().tune
    rig = nvidia_rig()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    failures = disagreements(rig, list(CASES))
    print(*failures, f"{rig.name}: {len(CASES) - len(failures)} of {len(CASES)} agree", sep="\n")
    print("| Work | ms | Peer's ms | TFLOP/s | Peer's TFLOP/s | Ratio |\n" + "|---" * 6 + "|")
    rows = []  # for each kind of layer, all their FLOPs, our time and cuDNN's
    with rig.installed():
        report(f"{SIDE}³ product", 2 * SIDE**3, *race_product(rig))
        works = alone(layer for layer in resnet50(BATCH).layers if layer.op == "conv")
        for work in works:
            layer = work.layers[0]
            row = (layer.flops, *race_layer(rig, layer))
            report(f"{work.count} × {work.name}", *row)
            rows.append(np.multiply(row, work.count))
            if tilings:
                tune(rig, tilings)
    dense = [(work.layers[0].kernel, work.layers[0].stride) == ((3, 3), (1, 1)) for work in works]
    report("ResNet-50's 3×3 stride-1 layers", *np.sum(np.array(rows)[dense], axis=0))
    report("ResNet-50's convolutions", *np.sum(rows, axis=0))
    agree = [check_model(rig, name, *seeded(name, BATCH)) for name in ("resnet50", "minilm")]
    return 1 if failures or not all(agree) else 0


if __name__ == "__main__":
    sys.exit(main())
