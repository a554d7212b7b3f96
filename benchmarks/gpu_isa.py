"""Compiles ResNet-50's layers, pooling and brgemm for Intel GPUs with ocloc, and reads the ISA.

It needs no GPU. It fails on a spill, or where a kernel lacks the instruction of its family.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dnnlpy as dn
from benchmarks.networks import resnet50
from benchmarks.workloads import Layer
from dnnlpy._primitives.dispatch import capture_source
from dnnlpy._problems.types import BY_NAME

DEVICES = {
    "skl": dn.Arch.gen9,
    "icllp": dn.Arch.gen11,
    "tgllp": dn.Arch.xe_lp,
    "xe_hp_sdv": dn.Arch.xe_hp,
    "dg2": dn.Arch.xe_hpg,
    "pvc": dn.Arch.xe_hpc,
}
TYPES = {"f32": "f32", "f16": "f16", "bf16": "bf16", "u8": "s8"}  # of source and weights
PRODUCTS = ("winograd", "conv", "conv_transpose", "gradient", "matmul", "brgemm")

_INSTRUCTION = re.compile(r"\s*(?:\(\S+\)\s+)?([a-z][a-z0-9]*)\S*\s+(?:\((\d+)\|)?")


class Isa(NamedTuple):
    """One kernel. Its inner loop is the shortest that has most of its multiplications."""

    name: str
    spills: bool
    inner_loop: list[tuple[str, int]]  # mnemonics and their widths

    def share(self, instruction: str) -> float:
        """Of the inner loop's instructions. Gen9 and Gen11 multiply integers with `mul`."""
        names = ("mad", "mul") if instruction == "mad" else (instruction,)
        count = sum(name in names and width >= 8 for name, width in self.inner_loop)
        return count / max(len(self.inner_loop), 1)


def compile_for(device: str, source: str) -> list[Isa]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source, encoding="utf-8")
        options = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
        command = ["ocloc", "compile", "-file", "kernel.cl", "-device", device, "-options", options]
        dumping = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        run = subprocess.run(
            command, cwd=folder, env=os.environ | dumping, capture_output=True, text=True
        )
        kernels = [read_isa(path.read_text("utf-8")) for path in Path(folder).glob("*.asm")]
    # ocloc reports success for some kernels that it did not compile.
    missing = set(re.findall(r"kernel void (\w+)", source)) - {isa.name for isa in kernels}
    if run.returncode or missing:
        raise RuntimeError(f"ocloc did not compile {missing} for {device}:\n{run.stdout}")
    return kernels


def read_isa(text: str) -> Isa:
    instructions: list[tuple[str, int]] = []
    labels: dict[str, int] = {}
    loops: list[list[tuple[str, int]]] = [[]]
    for line in (line.partition("//")[0].strip() for line in text.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif found := _INSTRUCTION.match(line):
            instructions.append((found[1], int(found[2] or 1)))
            loops += (instructions[labels[word] :] for word in line.split() if word in labels)

    def multiplications(loop: list[tuple[str, int]]) -> int:
        weights = {"mul": 1, "mad": 1, "dp4a": 4, "dpas": 64}
        return sum(weights.get(name, 0) for name, width in loop if width >= 8)

    most = max(map(multiplications, loops))
    inner = min((loop for loop in loops if 2 * multiplications(loop) >= most), key=len)
    name = re.findall(r"//\.kernel (\w+)", text)[0]
    return Isa(name, "//.spill size" in text, inner)


def source_of(arch: dn.Arch, call: Callable[[], Any]) -> str:
    with capture_source(arch) as sources:
        call()
    return sources[0]


def layer_call(layer: Layer, src: str) -> Callable[[], Any]:
    """A layer on channels-last data, with its bias, residual and ReLU."""

    def empty(shape: tuple[int, ...]) -> Any:
        return np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), BY_NAME[src]), -1, 1)

    x = empty(layer.src_shape)
    window: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}
    if not layer.has_weights:
        return partial(getattr(dn, layer.op), x, layer.kernel, **window)
    post_ops = [dn.post.add(empty(layer.dst_shape))] * (layer.residual is not None)
    post_ops += [dn.post.relu()] * layer.relu
    weights, bias = (
        np.empty(layer.weight_shape, BY_NAME[TYPES[src]]),
        np.empty(layer.channels, "f4"),
    )
    quant = dn.Quant(weight_scale=np.full(layer.channels, 0.5)) if src == "u8" else None
    return partial(
        dn.conv, x, weights, bias, post_ops=post_ops, quant=quant, dtype=x.dtype, **window
    )


def brgemm_call(src: str) -> Callable[[], Any]:
    a, b = (np.empty((8, 1024, 1024), BY_NAME[name]) for name in (src, TYPES[src]))
    return partial(dn.brgemm, a, b)


def distinct_kernels(arch: dn.Arch, src: str, batch: int) -> Iterator[str]:
    """A program for each kernel that differs from the others. All hold the same `pack`."""
    calls = [*(layer_call(layer, src) for layer in resnet50(batch).layers), brgemm_call(src)]
    yield from dict.fromkeys(source_of(arch, call) for call in calls)


def promised(arch: dn.Arch, src: str) -> str:
    return dn.codegen.Target.from_arch(arch).instruction(BY_NAME[src], BY_NAME[TYPES[src]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    faults = 0
    print("| Device | Source | Kernels | Spills | Instruction | Lowest | Median | Highest |")
    print("|---" * 8 + "|")
    for device in args.devices:
        for src in args.types:
            arch = DEVICES[device]
            programs = [
                compile_for(device, text) for text in distinct_kernels(arch, src, args.batch)
            ]
            kernels = [isa for program in programs for isa in program]
            shares = [isa.share(promised(arch, src)) for isa in kernels if isa.name in PRODUCTS]
            spills = sum(isa.spills for isa in kernels)
            faults += spills + shares.count(0)
            figures = " | ".join(f"{share:.0%}" for share in np.quantile(shares, (0, 0.5, 1)))
            row = f"{device} | {src} | {len(programs)} | {spills} | {promised(arch, src)}"
            print(f"| {row} | {figures} |", flush=True)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
