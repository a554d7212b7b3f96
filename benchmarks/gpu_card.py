"""The earlier name of `benchmarks.hardware`."""

import sys

from benchmarks.hardware import main

if __name__ == "__main__":
    sys.exit(main())
