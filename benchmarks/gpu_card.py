"""Checks every kind of kernel on your GPU against the reference, then times ResNet-50's layers."""

import argparse
import sys

import dnnlpy as dn
from benchmarks.gpu_cases import CASES, require_reference_result
from benchmarks.networks import alone, resnet50
from dnnlpy._cli import main as command

TYPES = ("f32", "f16", "bf16", "u8:s8:u8")


def check_kinds(device: str) -> int:
    """Small problems of every direction and type. Gives the number that failed."""
    failed = 0
    has_fp64 = dn.empty(1, "f4", device=device).device.target.fp64
    names = [name for name in CASES if has_fp64 or not name.endswith("f64")]
    for name in names:
        try:
            require_reference_result(CASES[name], device)
        except (AssertionError, dn.DeviceError) as fault:
            failed += 1
            print(f"FAILED: {name}: {fault}", flush=True)
    print(f"{len(names) - failed} of {len(names)} kinds of kernel agree with the reference")
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="a SYCL filter (default: gpu)")
    parser.add_argument("--batch", type=int, default=16, help="of the timed layers (default: 16)")
    parser.add_argument("--types", nargs="+", default=TYPES, help="as benchdnn's --dt takes them")
    parser.add_argument("--layers", type=int, metavar="N", help="take only the first N layers")
    args = parser.parse_args()
    try:
        status = int(check_kinds(args.device) > 0)
    except dn.DeviceError as missing:
        parser.error(str(missing))

    works = alone(layer for layer in resnet50(1).layers if layer.op == "conv")[: args.layers]
    layers = [f'{work.name}n"resnet50*{work.count}"' for work in works]
    for dtypes in args.types:
        options = [f"--device={args.device}", "--conv", f"--dt={dtypes}"]
        status |= command(["check", *options, *layers])
        status |= command(["bench", *options, f"--mb={args.batch}", *layers])
    return status


if __name__ == "__main__":
    sys.exit(main())
