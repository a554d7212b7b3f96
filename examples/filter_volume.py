"""Blur a 3D volume from one Zarr array into another, a few chunks at a time, on a Dask cluster."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import dask.array
import distributed
import numpy as np
import zarr

from dnnlpy import ndimage

da: Any = dask.array  # Dask is only partly annotated.
dd: Any = distributed

CHUNK_SIDE = 128
MODES = ("reflect", "mirror", "nearest", "wrap", "constant")  # how the volume goes on past a face


def open_volume(path: Path) -> Any:
    try:
        stored = zarr.open_array(path, mode="r")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path} as a Zarr array: {error}")
    if stored.ndim != 3 or not stored.size or stored.dtype.kind not in "biuf":
        sys.exit(f"{path} holds {stored.dtype} of shape {stored.shape}, not a 3D volume of numbers")
    # Whole stored chunks, and enough of them that a task is worth its overhead.
    return da.from_array(stored, [n * max(CHUNK_SIDE // n, 1) for n in stored.chunks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a 3D Zarr array")
    parser.add_argument("result", type=Path, help="a new Zarr array, of float32")
    parser.add_argument("--sigma", type=float, default=1.0, help="in voxels; default: 1")
    parser.add_argument("--mode", choices=MODES, default="reflect", help="default: reflect")
    parser.add_argument("--workers", type=int, default=2, help="default: 2")
    parser.add_argument("--memory", default="1GiB", help="each worker's limit; default: 1GiB")
    args = parser.parse_args()
    if not 0 < args.sigma <= CHUNK_SIDE or args.workers < 1:
        parser.error(f"--sigma must be above 0 and at most {CHUNK_SIDE}, and --workers at least 1")
    if args.result.exists():
        sys.exit(f"{args.result} exists already; remove it or choose another name")
    volume = open_volume(args.source)
    blurred = ndimage.gaussian_filter(volume, args.sigma, output=np.float32, mode=args.mode)

    cluster = dd.LocalCluster(
        n_workers=args.workers, threads_per_worker=1, memory_limit=args.memory, host="127.0.0.1",
        dashboard_address=None,
    )  # fmt: skip
    args.result.parent.mkdir(parents=True, exist_ok=True)
    # Missing chunks read as zeros, so an unfinished result must not get the result's name.
    with cluster, dd.Client(cluster), tempfile.TemporaryDirectory(dir=args.result.parent) as folder:
        draft = Path(folder, "draft")
        stored = zarr.create_array(draft, shape=blurred.shape, dtype="f4", chunks=blurred.chunksize)
        writing = da.store(blurred, stored, lock=False, compute=False).persist()
        dd.progress(writing)
        writing.compute()
        draft.rename(args.result)
    print(f"\nWrote {args.result}: {' x '.join(map(str, blurred.shape))} voxels")


if __name__ == "__main__":
    main()
