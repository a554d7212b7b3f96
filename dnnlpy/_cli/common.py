"""What the commands share: choosing problems and a device, progress, and safe printing."""

import argparse
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table
from rich.text import Text

import dnnlpy as dn

from .._benchdnn.batch import Suite
from .._benchdnn.case import Case
from .._benchdnn.errors import InputError
from .._runtime.discovery import INSTALL_HINT, resolve

T = TypeVar("T")


def add_problem_arguments(parser: argparse.ArgumentParser, *, runs: bool = True) -> None:
    """Lets a command take problems, and if it `runs` them, a device and a sample."""
    parser.set_defaults(words=(), engine="")
    parser.usage = "%(prog)s [options] DRIVER [benchdnn options] (DESCRIPTOR | --batch=FILE)..."
    parser.epilog = (
        "Problems are written as for oneDNN's benchdnn. DRIVER is --conv, --deconv, --pool, "
        "--brgemm, --matmul or --ip, as in: %(prog)s --conv --dt=bf16 ic64ih56oc64oh56kh3ph1"
    )
    if runs:
        parser.add_argument("--device", help="a filter such as cpu, gpu or opencl:gpu:0; reference")
        parser.add_argument("--sample", type=positive, metavar="N", help="take N of the problems")
        parser.add_argument(
            "--seed", type=int, default=0, help="for the sample, or a model's inputs (default: 0)"
        )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def read_problems(args: argparse.Namespace) -> Suite | list[Case]:
    """The problems of the command line. Its --engine goes to `args.engine`."""
    suite = Suite(args.words)
    args.engine = suite.engine
    if not suite:
        raise InputError(
            "no problem is given, or --match leaves none; for example: "
            f"dnnlpy {args.command} --conv ic64ih56oc64oh56kh3ph1"
        )
    return suite.sample(args.sample, args.seed) if getattr(args, "sample", None) else suite


def choose_device(args: argparse.Namespace) -> tuple[dn.Device | str, str]:
    """The `device=` argument and a description. The reference runs only when it is asked for."""
    with warnings.catch_warnings(action="ignore", category=dn.FallbackWarning):
        device = resolve(args.device or args.engine or None)
    if args.engine and args.device and not _is_engine(device, args.engine):
        raise InputError(f"--engine={args.engine} and --device={args.device} contradict each other")
    if device is not None:
        return device, f"{device.name} ({device.filter}, {device.path})"
    if (args.device or os.environ.get("DNNLPY_DEVICE")) != "reference":
        raise dn.DeviceError(f"no SYCL device was found. {INSTALL_HINT}")
    return "reference", "the reference"


def _is_engine(device: dn.Device | None, engine: str) -> bool:
    if device is None:
        return False
    if ":" in engine:
        numbered = resolve(engine)
        return numbered is not None and numbered.filter == device.filter
    return engine in device.filter.split(":")


def exit_status(done: int, failed: int) -> int:
    """A run in which every problem was skipped has shown nothing, so it does not succeed."""
    if not done and not failed:
        raise InputError("every problem was skipped, so nothing ran")
    return 1 if failed else 0


def command_for(args: argparse.Namespace, case: Case) -> str:
    """The shell command that runs one problem again."""
    arch = os.environ.get("DNNLPY_ARCH")
    prefix = f"DNNLPY_ARCH={shlex.quote(arch)} " if arch else ""
    chosen = args.device or args.engine
    device = [f"--device={chosen}"] if chosen else []
    return prefix + shlex.join(["dnnlpy", args.command, *device, *case.words])


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function `report(done, total)`. The bar shows only on a terminal."""
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    ) as progress:
        task = progress.add_task(description, total=None, visible=False)
        yield lambda done, total: progress.update(task, completed=done, total=total, visible=True)


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    with progress_bar(description) as report:
        for done, item in enumerate(items):
            report(done, total)
            yield item


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: int = 0) -> None:
    """The last `numeric` columns are set flush right. Lines wrap only on a terminal."""
    columns = [
        Column(header, overflow="fold")
        if index < len(headers) - numeric
        else Column(header, justify="right", no_wrap=True)
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
