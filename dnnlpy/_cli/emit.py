"""Print a problem's complete OpenCL C, or its IR after a pass. Needs no device."""

import argparse
from collections.abc import Iterable
from functools import partial

import dnnlpy as dn

from .._benchdnn.errors import InputError
from .._primitives.dispatch import capture_source
from ..codegen._emit import program
from ..codegen._target import CPU_ISAS, Target
from ..ir._pipeline import STAGES, optimise
from ..ir._stmt import Kernel
from ..verify._call import build_call
from ..verify._fill import Unfilled
from .common import add_problem_arguments, read_problems


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser, runs=False)
    names = [arch.name for arch in dn.Arch]
    parser.add_argument("--arch", required=True, type=str.lower, choices=names)
    parser.add_argument("--isa", type=str.lower, choices=CPU_ISAS, help="for --arch=cpu")
    parser.add_argument(
        "--stage", choices=STAGES, help="print the IR as it is generated, or after this pass"
    )


def run(args: argparse.Namespace) -> int:
    cases = read_problems(args)
    if len(cases) > 1:
        raise InputError(f"it takes one problem, and these are {len(cases)}; --match picks one")
    case = cases[0]
    if case.unsupported:
        raise InputError(f"not supported: {case.unsupported}")
    if args.isa and args.arch != "cpu":
        raise InputError(f"--isa names an instruction set of the CPU, and --arch is {args.arch}")
    target = Target.from_isa(args.isa) if args.isa else Target.from_arch(dn.Arch[args.arch])
    render = partial(_ir_after, args.stage) if args.stage else program
    try:
        call = build_call(case, Unfilled(case))
        with capture_source(target, render) as sources:
            call.run(None, call.results)
    except (TypeError, MemoryError) as refusal:
        raise InputError(str(refusal)) from None
    print("\n".join(sources))
    return 0


def _ir_after(stage: str, kernels: Iterable[Kernel], target: Target) -> str:
    return "\n\n".join(
        str(optimise(kernel, target.registers, target.register_bytes, stage))
        for kernel in dict.fromkeys(kernels)
    )
