"""Show or clear the kernel cache."""

import argparse

from rich.filesize import decimal

from .._runtime import cache
from .common import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--clear", action="store_true", help="the same as the action clear")


def run(args: argparse.Namespace) -> int:
    if args.clear or args.action == "clear":
        cache.clear()
    folder, entries, size = cache.usage()
    print(f"{printable(str(folder))}: {entries} entries, {decimal(size)}")
    return 0
