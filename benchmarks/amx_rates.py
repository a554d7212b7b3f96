"""Measures AMX's peak on one core, and the rates that the cost model assumes."""

import argparse
import sys
from functools import partial
from typing import Any

import numpy as np

import dnnlpy as dn
from dnnlpy._primitives.peak import measure_matrix_peak
from dnnlpy._problems.types import BF16, F32, S8, U8
from dnnlpy._runtime import isa, threads
from dnnlpy._timing.workload import seconds_per_run
from dnnlpy.codegen._cpu.matrix import steps

_PEAK_PER_CYCLE = 1024  # operations on bfloat16, which gives the clock's rate while AMX runs


def has_amx(device: dn.Device) -> bool:
    return "amx" in isa.completed(device.target, device, ("dp4a", "bf16", "amx")).features


def _seconds(dtype: Any, channels: int, results: int, pixels: int, budget: float) -> float:
    """Of a 1x1 layer on random data, since zeros would let the clock run faster."""
    random = np.random.default_rng(0)
    x = dn.empty((1, channels, pixels), dtype, layout="channels_last", device="cpu")
    np.asarray(x)[...] = random.standard_normal(x.shape, F32)
    w = random.standard_normal((results, channels, 1), F32).astype(dtype)
    layer = dn.Convolution(x, w, post_ops=[dn.post.relu()], device="cpu")
    if dtype == F32 and not layer.path.endswith("bf16x6"):
        return np.nan
    return seconds_per_run(partial(layer, x, out=layer(x)), budget)


def rates(pixels: int, streamed: int, budget: float) -> list[str]:
    """The layers have so many `pixels`, and one has `streamed` results."""
    halves, byte = (measure_matrix_peak("cpu", *pair) for pair in ((BF16, BF16), (U8, S8)))
    hertz = halves * 1e9 / _PEAK_PER_CYCLE

    def cycles(dtype: Any, channels: int, results: int, count: int) -> float:
        return hertz * _seconds(dtype, channels, results, count, budget)

    tiles = pixels // 32 * 8
    short, long = (cycles(BF16, 32 * count, 256, pixels) / tiles for count in (2, 16))
    step = (long - short) / 14
    tile = short - 2 * step
    splitting = steps.SPLIT_CYCLES * pixels * 512 / 16
    in_parts = ((cycles(F32, 512, 256, pixels) - splitting) / tiles - tile) / (16 * 6)
    stream = cycles(BF16, 2048, streamed, 16) / (2 * 2048 * streamed)
    rows = {
        "a step of 32 rows, 32 columns and 32 terms": (step, steps.STEP_CYCLES),
        "that step on one pair of parts of float32": (in_parts, steps.PARTS_STEP_CYCLES),
        "the store and epilogue of a tile": (tile, steps.TILE_CYCLES),
        "a byte of weights that are not cached": (stream, steps.STREAM_CYCLES),
    }
    return [
        f"Peak of one core: {halves:.0f} GFLOP/s in bfloat16, {byte:.0f} GOP/s in bytes",
        *(f"Cycles for {name}: {a:.3g} (the cost model has {b})" for name, (a, b) in rows.items()),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=1024, help="of each layer")
    parser.add_argument("--streamed", type=int, default=4096, help="results of the widest layer")
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each layer for")
    args = parser.parse_args()
    if not has_amx(dn.empty(1, F32, device="cpu").device):
        parser.error("this CPU has no AMX; DNNLPY_CPU_ISA=amx emulates it")
    with threads.exactly(1):
        print("\n".join(rates(args.pixels, args.streamed, args.seconds)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
