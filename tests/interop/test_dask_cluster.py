import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter
from tolerances import F32_SUM

import dnnlpy as dn
from examples import filter_volume

WORKERS, LIMIT = 2, 640 * 2**20


def test_a_volume_larger_than_all_workers_memory_equals_the_whole_arrays(device, tmp_path):
    shape, chunks = (1, 1, 5200, 256, 256), (1, 1, (119, 141) * 20, (125, 131), (101, 155))
    volume = da.random.default_rng(0).random(shape, np.float32, chunks=chunks)
    assert volume.nbytes > WORKERS * LIMIT
    w = np.random.default_rng(1).standard_normal((1, 1, 3, 3, 3), np.float32)
    options = {"stride": (2, 3, 3), "padding": 1, "algorithm": "direct", "device": device}
    whole = np.empty(shape, np.float32)
    volume.store(whole, lock=False, scheduler="threads")
    expected = dn.conv(whole, w, **options)
    del whole

    cluster = LocalCluster(
        n_workers=WORKERS, threads_per_worker=1, memory_limit=LIMIT, host="127.0.0.1",
        dashboard_address=None, local_directory=tmp_path,
    )  # fmt: skip
    with cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        lazy = dn.conv(volume, w, **options)
        blocks = client.gather(client.compute(list(lazy.to_delayed().flat)))
        assert set(client.nthreads()) == workers  # none was restarted for its memory
        counts = client.run(dn.cache_info).values()
    assert all(count.builds + count.disk_hits for count in counts)
    assert lazy.shape == expected.shape
    for block, place in zip(blocks, da.core.slices_from_chunks(lazy.chunks), strict=True):
        assert np.array_equal(block, expected[place])


def test_the_example_filters_zarr_to_zarr(device, tmp_path, monkeypatch):
    monkeypatch.setenv("DNNLPY_DEVICE", device)
    volume = np.random.default_rng(0).integers(0, 1000, (150, 20, 140), np.uint16)
    zarr.create_array(tmp_path / "in.zarr", data=volume, chunks=(50, 20, 64))
    paths = [tmp_path / "in.zarr", tmp_path / "out.zarr"]
    subprocess.run([sys.executable, filter_volume.__file__, *paths, "--workers=1"], check=True)
    expected = gaussian_filter(volume.astype(float), 1)
    assert_allclose(zarr.open_array(paths[1])[...], expected, rtol=F32_SUM)
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize(
    ("source", "result", "message"),
    [("none", "new", "Cannot read"), ("flat", "new", "not a 3D"), ("flat", "flat", "exists")],
)
def test_the_example_refuses_bad_paths(source, result, message, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "flat", data=np.ones((2, 2)))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / source), str(tmp_path / result)])
    with pytest.raises(SystemExit, match=message):
        filter_volume.main()
    assert [path.name for path in tmp_path.iterdir()] == ["flat"]
