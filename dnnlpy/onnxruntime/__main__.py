"""`python -m dnnlpy.onnxruntime PROGRAM.py ...` runs a program after `install()`."""

import argparse
import os
import runpy
import sys

from . import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m dnnlpy.onnxruntime",
        description="Runs a Python program, with dnnlpy in the place of ONNX Runtime.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    args = parser.parse_args()
    install()
    sys.argv = [args.program, *args.arguments]
    if args.is_module:
        runpy.run_module(args.program, run_name="__main__", alter_sys=True)
    elif os.path.exists(args.program):
        sys.path[0] = os.path.dirname(os.path.realpath(args.program))
        runpy.run_path(args.program, run_name="__main__")
    else:
        parser.error(f"{args.program!r} does not exist")


if __name__ == "__main__":
    main()
