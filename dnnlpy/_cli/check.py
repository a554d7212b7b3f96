"""Run problems or a model on a device, and compare the results with the reference."""

import argparse
from collections import Counter

from ..verify._check import check
from .common import (
    add_problem_arguments,
    choose_device,
    command_for,
    exit_status,
    printable,
    read_problems,
    with_progress,
)
from .models import add_model_arguments, check_model, model_path

_SHOWN_WEAK = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_arguments(parser)
    add_model_arguments(parser, checks=True)


def run(args: argparse.Namespace) -> int:
    if path := model_path(args):
        return check_model(path, args)
    cases = read_problems(args)
    device, description = choose_device(args)
    print(f"Checking on {description}", flush=True)
    counts: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    try:
        for case in with_progress(cases, len(cases), "Checking"):
            outcome = check(case, device)
            counts[outcome.status] += 1
            counts["weak"] += outcome.weak
            if outcome.status == "failed":
                lines = (f"FAILED: {command_for(args, case)}", *outcome.details)
                print(printable("\n  ".join(lines)), flush=True)
            elif outcome.status == "skipped":
                reasons.update(outcome.details)
            elif outcome.weak and counts["weak"] <= _SHOWN_WEAK:
                print(f"weak: {command_for(args, case)}", flush=True)
    finally:  # an interrupted run still tells what it found
        for reason, count in reasons.most_common():
            print(f"skipped ({count}): {printable(reason)}")
        if counts["weak"]:
            print(
                f"weak ({counts['weak']}): the right result is nearly constant, and proves little"
            )
        print(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")))
    return exit_status(counts["passed"], counts["failed"])
