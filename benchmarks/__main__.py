"""Race dnnlpy against its peers. A suite that runs in full is saved under build/bench/."""

import argparse
import os
import re
import sys
from contextlib import closing
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from subprocess import CalledProcessError

from rich.console import Console
from rich.progress import track

from benchmarks import holds, report
from benchmarks.contestants import CONTESTANTS
from benchmarks.models import ROOT
from benchmarks.race import Race, RaceError
from benchmarks.results import Results, Timing
from benchmarks.suites import SUITES, sweep_suite
from benchmarks.workloads import Workload

SAVED = ROOT / "build" / "bench"
CHART = ROOT / "docs" / "benchmark.svg"
_PACKAGES = ("dnnlpy", "intel-opencl-rt", "numpy", "torch", "onnxruntime", "openvino")
_PACKAGES += ("scipy", "opencv-python-headless", "onnxruntime-genai")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"Suites: {', '.join(SUITES)}. Contestants: {', '.join(CONTESTANTS)}.",
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="what to run (default: all but inductor)")
    add("--match", metavar="REGEX", default="", help="only workloads whose name matches")
    add("--only", metavar="CONTESTANT,...", help="only these contestants")
    add("--rounds", type=int, metavar="N", help="turns for each contestant, for a quicker run")
    add("--seed", type=int, metavar="N", help="draw other problems for the suite sweep")
    add("--hold", choices=holds.HOLDS, help="hold everyone to this instruction set; saved apart")
    add("--held-too", action="store_true", help="with AVX-512, run the main suites again on AVX2")
    add("--report", action="store_true", help="run nothing: print the saved results as Markdown")
    add("--chart", action="store_true", help="draw docs/benchmark.svg from the saved results")
    args = parser.parse_args()
    args.in_full = not args.match and args.only is None and args.rounds is None
    if args.seed is not None:
        if args.report or args.chart:
            parser.error("--seed cannot go with --report or --chart, which show the saved results")
        SUITES["sweep"] = sweep_suite(args.seed)
    args.suites = args.suites or [name for name in SUITES if not SUITES[name].on_request]
    args.only = list(CONTESTANTS) if args.only is None else args.only.split(",")
    for kind, names, known in (
        ("suite", args.suites, SUITES),
        ("contestant", args.only, CONTESTANTS),
    ):
        for name in names:
            if name not in known:
                parser.error(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    if args.hold and not holds.cpu_has(holds.HOLDS[args.hold].flag):
        parser.error(f"--hold is {args.hold}, which this CPU lacks")
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}, but must be at least 1")
    try:
        args.match = re.compile(args.match)
    except re.error as error:
        parser.error(f"--match {args.match!r} is not a regular expression: {error}")
    if not any(_chosen(name, args) for name in args.suites):
        parser.error("--match and --only leave nothing to run in these suites")
    return args


def _chosen(name: str, args: argparse.Namespace) -> dict[Workload, list[str]]:
    """The suite's workloads that --match and --only leave, each with its contestants."""
    suite = SUITES[name]
    races = {
        work: [each for each in suite.contestants(work) if each in args.only]
        for work in suite.workloads
        if args.match.search(work.name)
    }
    return {work: contestants for work, contestants in races.items() if contestants}


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {d.name: d.version for name in _PACKAGES for d in distributions(name=name)}
    hardware = [model[1] if model else os.uname().machine, f"{len(os.sched_getaffinity(0))} CPUs"]
    return ", ".join(hardware + [f"{name} {version}" for name, version in versions.items()])


def _time_suite(
    race: Race, name: str, args: argparse.Namespace, console: Console
) -> dict[str, Timing]:
    """A workload that fails is reported and left out."""
    pace = replace(SUITES[name].pace, rounds=args.rounds or SUITES[name].pace.rounds)
    races = _chosen(name, args).items()
    timings = {}
    # A bar that refreshed itself would take a core from the contestant being timed.
    for work, contestants in track(
        races, name, auto_refresh=False, transient=True, disable=not console.is_terminal
    ):
        try:
            timings[work.name] = race.time(work, contestants, pace)
        except (RaceError, CalledProcessError) as error:
            print(f"{name}, {work.name}: {error}", file=sys.stderr)
            race.close()  # Other contestants may be in the middle of a request.
    return timings


def _passes(args: argparse.Namespace) -> dict[str | None, list[str]]:
    """The suites to run under each hold, or under none."""
    passes = {args.hold: args.suites}
    if args.held_too and holds.has_avx512():
        passes.setdefault("avx2", [name for name in args.suites if name in holds.HELD_SUITES])
    return passes


def _run(args: argparse.Namespace, console: Console) -> bool:
    """Runs the chosen suites. True if no workload failed."""
    console.print(_machine())
    done: dict[str, Results] = {}
    outcomes = [_run_pass(*each, args, console, done) for each in _passes(args).items()]
    if any(report.scores(done)):
        console.print(report.summary_table(done))
    return all(outcomes)


def _run_pass(
    hold: str | None,
    suites: list[str],
    args: argparse.Namespace,
    console: Console,
    done: dict[str, Results],
) -> bool:
    """Adds each suite's results to `done`. True if no workload failed."""
    peak = None
    succeeded = True
    with closing(Race(hold=holds.HOLDS[hold] if hold else None)) as race:
        for name in suites:
            if not (races := _chosen(name, args)):
                continue
            if peak is None and any(work.flops for work in races):
                peak = race.peak_gflops()
                console.print(f"FMA peak: {peak:.0f} GFLOP/s")
            run = holds.run_name(name, hold)
            done[run] = Results(_time_suite(race, name, args, console), _machine(), peak)
            succeeded &= len(done[run].timings) == len(races)
            console.print(report.workload_table(run, done[run]))
            if args.in_full and (name != "sweep" or args.seed is None):
                done[run].save(SAVED / f"{run}.json")
    return succeeded


def main() -> int:
    args = _parse()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    succeeded = args.report or _run(args, console)
    if args.report or args.chart:
        runs = (holds.run_name(name, hold) for hold in (None, *holds.HOLDS) for name in SUITES)
        paths = {run: SAVED / f"{run}.json" for run in runs}
        saved = {name: Results.load(path) for name, path in paths.items() if path.exists()}
        if not any(report.scores(saved)):
            sys.exit(f"{SAVED} holds no results: run a suite in full first")
        if args.report:
            print(report.markdown(saved))
        if args.chart:
            from benchmarks.chart import draw

            draw(saved, CHART)
    return 0 if succeeded else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
