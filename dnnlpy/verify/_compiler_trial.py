"""The child process that tries an extension's instructions on a compiler that dnnlpy does not know.

`_runtime/isa.py` starts it. If the compiler has changed their signatures, it aborts.
"""

import sys

from .._runtime import discovery, isa


def main(feature: str, device_filter: str) -> None:
    device = discovery.resolve(device_filter)
    assert device is not None
    isa.build_every_function(device, feature)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
