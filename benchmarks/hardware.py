"""Checks and times dnnlpy on your CPU or GPU, and prints one report that you can send to us.

Each part runs in a process of its own, so a crash in a driver becomes a line of the report.
"""

import argparse
import ctypes.util
import dataclasses
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import dnnlpy as dn
from benchmarks.amx_rates import has_amx
from benchmarks.gpu_cases import CASES, require_reference_result
from benchmarks.gpu_models import SMALL_MODELS, SmallModel
from benchmarks.networks import alone, resnet50
from dnnlpy._runtime import machine, ocloc

ROOT = Path(__file__).parents[1]
TYPES = ("f32", "f16", "bf16", "u8:s8:u8")
PACKAGES = ("dpctl", "intel-sycl-rt", "intel-opencl-rt", "numpy")
_FEATURES = re.compile(r"\b(?:avx|amx|fma|f16c|hybrid)\w*")


def describe(device: dn.Device) -> Iterator[str]:
    """It names no host, user or path."""
    yield f"dnnlpy {dn.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    yield f"{machine.usable_cores()} usable cores, {machine.memory_bytes() / 2**30:.0f} GiB"
    yield "CPU features: " + " ".join(_FEATURES.findall(machine.cpu_features()))
    loader = ctypes.util.find_library("ze_loader")
    yield f"libze_loader: {bool(loader)}, libocloc: {ocloc.available()}"
    for name in ("ARCH", "CPU_ISA", "NUM_THREADS", "FORCE_SPIRV"):
        if value := os.environ.get(f"DNNLPY_{name}"):
            yield f"DNNLPY_{name}={value}"
    for each in dn.devices():
        driver = each.queue.sycl_device.driver_version
        yield f"{each.filter}: {each.name}, driver {driver}, {each.path}"
    facts = dataclasses.asdict(device._stream.facts)
    extensions = sorted(name for name in facts.pop("extensions") if name.startswith("cl_intel"))
    facts |= {name: hex(facts[name]) for name in ("pci_id", "ip_version")}
    yield f"Under test is {device.filter}: " + ", ".join(f"{k}={v}" for k, v in facts.items())
    yield " ".join(extensions)


def check_kinds(device: dn.Device, pattern: str) -> int:
    """Small problems of every direction and type, and small models. Gives the exit status."""

    def check_model(small: SmallModel, precision: str) -> None:
        small.require_right(small.compiled(device.filter, precision)(small.x), precision)

    checks: dict[str, Callable[[], None]] = {
        name: partial(require_reference_result, case, device.filter)
        for name, case in CASES.items()
        if device.target.fp64 or not name.endswith("f64")
    }
    for name, small in SMALL_MODELS.items():
        for precision in ("float32", "bfloat16"):
            checks[f"{name}_model_{precision}"] = partial(check_model, small, precision)
    names = [name for name in checks if re.search(pattern, name)]
    failed = 0
    for name in names:
        print(name, end=" ", flush=True)  # after a crash, the last name tells where it was
        try:
            checks[name]()
        except Exception as fault:
            failed += 1
            print(f"\nFAILED: {name}: {fault!r}", flush=True)
    print(f"\n{len(names) - failed} of {len(names)} agree with the reference")
    return int(failed > 0)


class Report:
    """Prints its lines as they come, and keeps them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.failures: list[str] = []

    def add(self, line: str) -> None:
        self.lines.append(line.rstrip().replace(str(ROOT), ".").replace(str(Path.home()), "~"))
        print(self.lines[-1], flush=True)

    def run(self, title: str, arguments: list[str], threads: int | None = None) -> None:
        """Adds a Python command's output. With `threads`, that is its last line unless it fails."""
        self.add(f"\n## {title}")
        settings = {"DNNLPY_NUM_THREADS": str(threads)} if threads else {}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False,
        )  # fmt: skip
        lines = done.stdout.splitlines()
        for line in lines[-1:] if threads and not done.returncode else lines:
            self.add(line)
        if done.returncode:
            self.failures.append(title)
            self.add(f"FAILED with status {done.returncode}")


def write_report(device: dn.Device, args: argparse.Namespace) -> Report:
    report = Report()
    report.add(f"# dnnlpy on {device.name}")
    for line in describe(device):
        report.add(line)
    where = f"--device={device.filter}"
    itself = ["-m", "benchmarks.hardware", where, f"--kinds={args.kinds}", "--only-kinds"]
    report.run("Every kind of kernel, and two small models", itself)

    works = alone(layer for layer in resnet50(1).layers if layer.op == "conv")[: args.layers]
    layers = [f'{work.name}n"resnet50*{work.count}"' for work in works]

    def command(verb: str, dtypes: str, batch: int) -> list[str]:
        return ["-m", "dnnlpy", verb, where, "--conv", f"--dt={dtypes}", f"--mb={batch}", *layers]

    is_cpu = device.arch is dn.Arch.cpu
    if is_cpu and has_amx(device):
        report.run("AMX's rates", ["-m", "benchmarks.amx_rates"])
    batch = args.batch or (1 if is_cpu else 16)
    for dtypes in args.types:
        report.run(f"ResNet-50's layers in {dtypes}, checked", command("check", dtypes, 1))
        report.run(f"ResNet-50's layers in {dtypes}, timed", command("bench", dtypes, batch))
    fewer = range((dn.get_num_threads() - 1).bit_length()) if is_cpu else ()
    for threads in (2**power for power in fewer):
        title = f"ResNet-50's layers in {args.types[0]}, threads: {threads}"
        report.run(title, command("bench", args.types[0], batch), threads)
    report.add(
        "\n## Verdict\n" + ("; ".join(f"FAILED: {f}" for f in report.failures) or "All passed")
    )
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="a SYCL filter (default: gpu)")
    parser.add_argument("--batch", type=int, help="of the timed layers (default: 16; 1 on a CPU)")
    parser.add_argument("--types", nargs="+", default=TYPES, help="as benchdnn's --dt takes them")
    parser.add_argument("--layers", type=int, metavar="N", help="take only the first N layers")
    parser.add_argument("--kinds", default="", metavar="REGEX", help="check only these kinds")
    parser.add_argument("--only-kinds", action="store_true", help="check them, and write no report")
    parser.add_argument("--output", type=Path, help="a file that gets a copy of the report")
    args = parser.parse_args()
    try:
        device = dn.empty(1, "f4", device=args.device).device
    except dn.DeviceError as missing:
        parser.error(str(missing))
    if args.only_kinds:
        return check_kinds(device, args.kinds)
    report = write_report(device, args)
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text("\n".join(report.lines) + "\n", encoding="utf-8")
        print(f"\nThe report is in {args.output}. Please send us that file.")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
