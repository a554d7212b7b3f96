"""`bench` and `check` on a model's file."""

import argparse
import csv
import math
import re
import sys
from functools import partial
from typing import Any

import numpy as np

import dnnlpy as dn

from .._benchdnn.errors import InputError
from .._graph.settings import PRECISIONS
from .._timing.workload import seconds_per_run
from ..verify._fill import Array
from ..verify._model import compare, compare_rounded, random_inputs
from .common import choose_device, printable, progress_bar

_CSV_HEADER = ("operators", "result", "path", "time_ms", "peak_percent")


def add_model_arguments(parser: argparse.ArgumentParser, *, checks: bool = False) -> None:
    parser.usage = f"{parser.usage}\n       %(prog)s [options] MODEL.onnx"
    group = parser.add_argument_group("options for a model")
    group.add_argument(
        "--shape",
        type=_shape_of_input,
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="an input's shape, where the file leaves sizes free (default: 1 for each)",
    )
    group.add_argument("--precision", choices=PRECISIONS, help="default: float32")
    if checks:
        group.add_argument("--tolerance", type=_tolerance, help="the relative error to allow")


def model_path(args: argparse.Namespace) -> str | None:
    """The model's file, or None if the command line has benchdnn's problems."""
    words: list[str] = args.words
    # In benchdnn's words a driver comes first, so a first word that is no option names a file.
    is_model = bool(words) and not words[0].startswith("-") and re.search("[./]", words[0])
    if not is_model:
        if args.shape or args.precision or getattr(args, "tolerance", None):
            raise InputError("--shape, --precision and --tolerance need a model's file")
        return None
    if len(words) > 1 or args.sample:
        extra = words[1] if len(words) > 1 else "--sample"
        raise InputError(f"{extra!r} does not go with a model's file")
    return words[0]


def bench_model(path: str, args: argparse.Namespace) -> int:
    device, description = choose_device(args)
    notes = sys.stderr if args.csv else sys.stdout
    model, inputs, _ = _first_call(path, args, device)
    print(printable(f"Timing {path} on {description}\n{_describe(inputs)}"), file=notes)
    if device != "reference":
        profile = model.profile(**inputs)
        if args.csv:
            _print_csv(profile)
        else:
            print(profile)
    seconds = seconds_per_run(partial(model, **inputs), args.max_ms_per_prb / 1e3)
    print(f"A whole call takes {seconds * 1e3:.3f} ms", file=notes)
    return 0


def check_model(path: str, args: argparse.Namespace) -> int:
    device, description = choose_device(args)
    model, inputs, actual = _first_call(path, args, device)
    print(printable(f"Checking {path} on {description}\n{_describe(inputs)}"), flush=True)
    exact = _results(dn.load(path, device="reference"), inputs)
    if args.precision in (None, "float32"):
        errors = [compare(*pair, args.tolerance) for pair in zip(actual, exact, strict=True)]
    else:
        rounded = _results(dn.load(path, device="reference", precision=args.precision), inputs)
        triples = zip(actual, rounded, exact, strict=True)
        errors = [compare_rounded(*triple, args.tolerance) for triple in triples]
    for name, each in zip(model.outputs, errors, strict=True):
        verdict = "passed" if each.passed else "FAILED"
        print(f"{verdict}: {name!r}: {each.measure} {each.error:.1e}, allowed {each.allowed:.1e}")
    failed = sum(not each.passed for each in errors)
    print(f"{len(errors) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _first_call(
    path: str, args: argparse.Namespace, device: Any
) -> tuple[dn.Model, dict[str, Array], list[Array]]:
    """The model, its inputs and its results. A progress bar shows the kernels that are built."""
    try:
        model = dn.load(path, device=device, precision=args.precision or "float32")
        inputs = random_inputs(model.inputs, dict(args.shape), args.seed)
        with progress_bar("Building kernels") as report:
            model.on_build = report
            return model, inputs, _results(model, inputs)
    except (TypeError, IndexError, MemoryError, ImportError) as refusal:
        raise InputError(str(refusal)) from None


def _results(model: dn.Model, inputs: dict[str, Array]) -> list[Array]:
    results = model(**inputs)
    return list(map(np.asarray, results if isinstance(results, tuple) else [results]))


def _describe(inputs: dict[str, Array]) -> str:
    parts = (f"{name!r} {array.dtype}{list(array.shape)}" for name, array in inputs.items())
    return f"Random inputs: {', '.join(parts)}"


def _print_csv(profile: Any) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    for row in profile:
        figures = f"{row.seconds * 1e3:.4f}", f"{row.share_of_peak * 100:.1f}"
        writer.writerow([row.operators, "x".join(map(str, row.shape)), row.path, *figures])


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """The name may be empty."""
    name, _, sizes = text.rpartition("=")
    if not (text and re.fullmatch("([0-9]{1,12}(x[0-9]{1,12})*)?", sizes)):
        raise argparse.ArgumentTypeError(f"{text!r} must read like NAME=1x3x224x224")
    return name, tuple(int(size) for size in sizes.split("x") if size)


def _shape_of_input(text: str) -> tuple[str, tuple[int, ...]]:
    if not named_shape(text)[0]:
        raise argparse.ArgumentTypeError(f"{text!r} must read like NAME=1x3x224x224")
    return named_shape(text)


def _tolerance(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return value
