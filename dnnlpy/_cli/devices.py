"""List each device, its architecture and its code path."""

import argparse

import dnnlpy as dn

from .._runtime.discovery import INSTALL_HINT
from .common import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    rows = [(d.filter, d.name, d.arch.name, d.path) for d in dn.devices()]
    if rows:
        print_table(("device", "name", "architecture", "code path"), rows)
    else:
        print(f"No SYCL device was found, so only the NumPy reference runs. {INSTALL_HINT}")
    return 0
