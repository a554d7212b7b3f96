"""Print a problem's complete OpenCL C. Needs no device."""

import argparse

import dnnlpy as dn

from .._benchdnn.errors import InputError
from .._primitives.dispatch import capture_source
from ..verify._call import build_call
from ..verify._fill import Unfilled
from .common import add_problem_arguments, read_problems


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser, runs=False)
    names = [arch.name for arch in dn.Arch]
    parser.add_argument("--arch", required=True, type=str.lower, choices=names)


def run(args: argparse.Namespace) -> int:
    cases = read_problems(args)
    if len(cases) > 1:
        raise InputError(f"it takes one problem, and these are {len(cases)}; --match picks one")
    case = cases[0]
    if case.unsupported:
        raise InputError(f"not supported: {case.unsupported}")
    try:
        call = build_call(case, Unfilled(case))
        with capture_source(dn.Arch[args.arch]) as sources:
            call.run(None, call.results)
    except (TypeError, MemoryError) as refusal:
        raise InputError(str(refusal)) from None
    print("\n".join(sources))
    return 0
