"""Search for convolutions' fastest parameters, and save them in your tuning table."""

import argparse
import sys
import time

from .._benchdnn.case import Case
from .._benchdnn.errors import InputError, Unsupported
from .._timing.search import Search
from ..tuning import _store
from ..tuning._revision import user_path
from ..tuning._table import parameters_text
from .common import (
    add_problem_arguments,
    choose_device,
    exit_status,
    positive,
    printable,
    read_problems,
    with_progress,
)

_SECONDS_PER_PROBLEM = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser)
    parser.add_argument(
        "--budget",
        type=positive,
        metavar="SECONDS",
        help=f"the time for all problems together (default: {_SECONDS_PER_PROBLEM} for each)",
    )
    parser.add_argument(
        "--export", choices=("user", "shipped"), help="print that table as CSV, and tune nothing"
    )


def run(args: argparse.Namespace) -> int:
    path = user_path()
    if args.export:
        if args.words:
            raise InputError("--export prints a whole table, and takes no problems")
        (_store.read(path) if args.export == "user" else _store.shipped()).write_csv(sys.stdout)
        return 0
    cases = read_problems(args)
    device, description = choose_device(args)
    if device == "reference":
        raise InputError("the reference has no parameters to tune; choose a device")
    _store.save(path, [])  # fails now, not after the search, if the table is unusable
    print(printable(f"Tuning on {description}, into {path}"), flush=True)
    deadline = time.perf_counter() + (args.budget or _SECONDS_PER_PROBLEM * len(cases))
    counts = dict.fromkeys(("tuned", "failed", "skipped"), 0)
    for done, case in enumerate(cases):
        if (left := deadline - time.perf_counter()) <= 0:
            print(f"The time is up, with {len(cases) - done} problems left.")
            counts["skipped"] += len(cases) - done
            break
        share_ends = time.perf_counter() + left / (len(cases) - done)
        counts[_tune(case, device, path, share_ends, f"[{done + 1}/{len(cases)}]")] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return exit_status(counts["tuned"], counts["failed"])


def _tune(case: Case, device: object, path: str, deadline: float, place: str) -> str:
    print(printable(f"{place} {case}"), flush=True)
    try:
        search = Search(case, device)
    except (Unsupported, ValueError, TypeError, MemoryError) as refusal:
        print(printable(f"  skipped: {refusal}"))
        return "skipped"
    except RuntimeError as error:
        print(printable(f"  FAILED: {error}"))
        return "failed"
    outcome = "tuned"
    try:
        trials = search.run(deadline - time.perf_counter())
        for schedule, faults in with_progress(trials, len(search.schedules), "Candidates"):
            if faults:
                outcome = "failed"
                heading = (
                    f"  FAILED, and left out: {schedule.algorithm} {parameters_text(schedule)}"
                )
                print(printable("\n    ".join([heading, *faults])), flush=True)
    finally:  # an interrupted search keeps what it has found
        _save(search, path)
    return outcome


def _save(search: Search, path: str) -> None:
    """Saves the winner only if it beats the default. Otherwise an older entry is removed."""
    if (winner := search.winner) is None:
        return
    entry = search.entry(winner.schedule)
    speed = f"{winner.seconds * 1e3:.4f} ms"
    if search.beats_default:
        _store.save(path, [entry])
        print(f"  saved {entry}")
        speed += f", {winner.gain:.2f} times the default's speed"
    else:
        _store.save(path, [], removing=[entry])
        print("  nothing is clearly faster than the default, so no entry is kept")
        if search.is_overridden:
            print("  an entry for a wider filter, or a shipped one, still replaces the default")
    print(f"  {speed}; tried {search.tried} of {len(search.schedules)} candidates", flush=True)
