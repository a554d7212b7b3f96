import errno
import os
import stat
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_layer import BIAS, W, X, assert_equal, convolved

import dnnlpy as dn
from dnnlpy._runtime import cache, compiler, discovery, kernels

SOURCE = "kernel void one(global int *p) { *p = 1; }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def fetch(device, folder, monkeypatch):
    """Asks for a source's kernel, and tells where it came from."""

    def run():
        before = dn.cache_info()
        compiler.kernel_for(discovery.resolve(device), SOURCE, "one")
        (moved,) = (n for n in before._fields if getattr(dn.cache_info(), n) > getattr(before, n))
        return moved

    return run


def test_a_build_error_carries_the_compilers_log(device):
    with pytest.raises(dn.BuildError, match="undeclared identifier 'nothing'"):
        compiler.kernel_for(discovery.resolve(device), SOURCE.replace("1", "nothing"), "one")


def test_a_kernel_is_built_once(fetch, monkeypatch, capsys):
    monkeypatch.setenv("DNNLPY_VERBOSE", "1")
    assert [fetch(), fetch()] == ["builds", "disk_hits"]
    assert capsys.readouterr().err.count("dnnlpy: built one") == 1


def test_the_driver_never_sees_a_damaged_entry(folder):
    cache.write("other", b"binary")
    cache.write("key", b"binary")
    path = folder / "key.bin"
    whole = path.read_bytes()
    assert cache.read("key") == b"binary"
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    truncated = [whole[:i] for i in range(len(whole))]
    for damaged in (*flipped, *truncated, whole + b"\0", (folder / "other.bin").read_bytes()):
        path.write_bytes(damaged)
        assert cache.read("key") is None


def test_a_damaged_or_stale_entry_is_built_again(fetch, folder):
    fetch()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [fetch(), fetch()] == ["builds", "disk_hits"]
    cache.write(entry.stem, b"whole, but no driver's binary")
    assert [fetch(), fetch()] == ["builds", "disk_hits"]


def test_the_key_holds_the_driver_and_the_cpus_features(fetch, device, monkeypatch):
    found = discovery.resolve(device)
    facts = compiler._fingerprint(found)
    assert found.queue.sycl_device.driver_version in facts and " sse2 " in str(facts)
    fetch()
    monkeypatch.setattr(compiler, "_fingerprint", lambda _: (*facts, "another machine"))
    assert fetch() == "builds"


def test_a_full_or_unusable_disk_costs_only_a_build(fetch, folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache.os, "replace", full)
    assert fetch() == "builds"
    assert list(folder.iterdir()) == []
    (folder / "file").touch()
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(folder / "file"))
    assert fetch() == "builds"


def test_the_folder_is_private(folder, monkeypatch):
    cache.write("key", b"binary")
    for path in (folder.parent, folder, folder / "key.bin"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
        assert cache.read("key") is None
    assert cache.read("key") == b"binary"
    folder.chmod(0o777)  # anybody could have planted what it holds
    assert cache.read("key") is None
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_disk_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.bin", (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d"]


def test_a_primitive_survives_the_eviction_of_its_kernels(device, monkeypatch):
    monkeypatch.setattr(kernels, "_kernels", OrderedDict())
    monkeypatch.setattr(kernels, "MAX_KERNELS", 1)
    op = dn.Convolution(X, W, BIAS, padding=1, device=device)
    dn.Pooling(X, "max", 2, device=device)
    assert ["pool" in kernel.signature.name for kernel in kernels._kernels.values()] == [True]
    assert_equal(op(X), convolved(X))


def test_readers_see_an_entry_whole_while_others_write_it(folder):
    def write_and_read(value):
        cache.write("key", bytes([value]) * 100_000)
        return set(cache.read("key"))

    with ThreadPoolExecutor(8) as pool:
        assert all(len(values) == 1 for values in pool.map(write_and_read, range(64)))
    assert [path.name for path in folder.iterdir()] == ["key.bin"]
