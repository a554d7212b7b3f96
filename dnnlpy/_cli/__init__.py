"""The `dnnlpy` command.

Each command is a module whose docstring is its help, with `add_arguments(parser)` and
`run(args) -> int`. One that calls `add_problem_arguments` gets benchdnn's words in `args.words`.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import dnnlpy as dn

from . import bench, cache, check, devices, emit, generate, tune
from .common import printable

_COMMANDS = (devices, check, bench, tune, emit, generate, cache)
_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, words = parser.parse_known_args(argv)
    if words and "words" not in args:
        parser.error(f"unrecognized arguments: {printable(' '.join(words))}")
    args.words = words
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, dn.DeviceError, OSError) as error:
        print(f"dnnlpy {args.command}: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dnnlpy",
        description="Check, time and inspect dnnlpy's kernels.",
        epilog="Exit status: 0, 1 for a failed problem, 2 for bad input or if nothing ran.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dnnlpy {dn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
