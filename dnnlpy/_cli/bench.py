"""Time problems, or profile a model."""

import argparse
import csv
import sys
from typing import NamedTuple

from .._benchdnn.case import Case
from .._benchdnn.errors import Unsupported
from .._primitives.peak import measure_peak
from .._timing.workload import prepare, seconds_per_run
from .common import (
    add_problem_arguments,
    choose_device,
    command_for,
    exit_status,
    positive,
    print_table,
    printable,
    read_problems,
    with_progress,
)
from .models import add_model_arguments, bench_model, model_path

_CSV_HEADER = (
    "problem",
    "name",
    "repeats",
    "path",
    "time_ms",
    "gflops",
    "gb_per_s",
    "peak_percent",
)
_TABLE_HEADER = ("problem", "path", "time (ms)", "GFLOP/s", "GB/s", "% of peak")


class _Timing(NamedTuple):
    case: Case
    path: str
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser)
    add_model_arguments(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV in place of the table")
    parser.add_argument(
        "--max-ms-per-prb",
        type=positive,
        default=200,
        metavar="MS",
        help="how long to time each problem (default: 200)",
    )


def run(args: argparse.Namespace) -> int:
    if path := model_path(args):
        return bench_model(path, args)
    cases = read_problems(args)
    device, description = choose_device(args)
    peak = None if device == "reference" else measure_peak(device)
    heading = f"Timing on {description}" + (f", FMA peak {peak:.0f} GFLOP/s" if peak else "")
    print(heading, file=sys.stderr if args.csv else sys.stdout, flush=True)
    timings = []
    failed = 0
    try:
        for case in with_progress(cases, len(cases), "Timing"):
            try:
                workload = prepare(case, device)
                seconds = seconds_per_run(workload.run, args.max_ms_per_prb / 1e3)
            except (Unsupported, ValueError, TypeError, MemoryError) as refusal:
                print(printable(f"skipped: {case}: {refusal}"), file=sys.stderr)
            except RuntimeError as error:
                print(printable(f"FAILED: {command_for(args, case)}\n  {error}"), file=sys.stderr)
                failed += 1
            else:
                timings.append(_Timing(case, getattr(workload.primitive, "path", ""), seconds))
    finally:  # an interrupted run still tells what it found
        (_print_csv if args.csv else _print_table)(timings, peak)
    return exit_status(len(timings), failed)


def _figures(seconds: float, flops: int, size: int, peak: float | None) -> list[str]:
    """Time, GFLOP/s, GB/s and share of the peak. Pooling has no flops to count."""
    rate = flops / seconds / 1e9
    return [
        f"{seconds * 1e3:.4f}",
        f"{rate:.3f}" if flops else "",
        f"{size / seconds / 1e9:.3f}",
        f"{100 * rate / peak:.1f}" if flops and peak else "",
    ]


def _label(case: Case) -> str:
    return " ".join((case.driver, *case.words[1:]))


def _print_table(timings: list[_Timing], peak: float | None) -> None:
    rows = [
        [_label(case), path, *_figures(seconds, case.flops, case.bytes, peak)]
        for case, path, seconds in timings
    ]
    if sum(timing.case.repeats for timing in timings) > 1:
        total = sum(case.repeats * seconds for case, _, seconds in timings)
        flops = sum(case.repeats * case.flops for case, _, _ in timings)
        size = sum(case.repeats * case.bytes for case, _, _ in timings)
        rows.append(["total", "", *_figures(total, flops, size, peak)])
    print_table(_TABLE_HEADER, rows, numeric=4)


def _print_csv(timings: list[_Timing], peak: float | None) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_CSV_HEADER)
    for case, path, seconds in timings:
        # A spreadsheet would take these for the start of a formula.
        name = "'" * case.shape.name.startswith(tuple("=+-@")) + case.shape.name
        figures = _figures(seconds, case.flops, case.bytes, peak)
        writer.writerow([_label(case), name, case.repeats, path, *figures])
