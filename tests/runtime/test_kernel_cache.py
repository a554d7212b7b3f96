import dataclasses
import errno
import os
import pickle
import stat
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from small_layer import BIAS, W, X, assert_equal, convolved

import dnnlpy as dn
from dnnlpy._primitives import dispatch
from dnnlpy._runtime import cache, compiler, discovery, kernels, recipes
from dnnlpy.codegen._recipe import KernelRecipe

SOURCE = "kernel void one(global int *p) { *p = 1; }"
KEYS = [digit * 64 for digit in "012345678"]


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


def test_a_warm_start_writes_no_ir(device, folder, monkeypatch):
    def start():
        """Loads a layer's kernels as a new process would, and tells how many texts it emitted."""
        monkeypatch.setattr(kernels, "_kernels", OrderedDict())
        with mock.patch.object(recipes, "program", wraps=recipes.program) as emit:
            assert_equal(dn.Convolution(X, W, BIAS, padding=1, device=device)(X), convolved(X))
        return emit.call_count

    count, builds = start(), dn.cache_info().builds
    assert count == len(list(folder.glob(f"{cache.RECIPE_PREFIX}*"))) > 0
    with mock.patch.object(KernelRecipe, "kernel", None):
        assert start() == 0
    monkeypatch.setattr(recipes, "sources_digest", lambda: "another release")
    assert (start(), dn.cache_info().builds) == (count, builds)  # their texts are the same
    monkeypatch.setattr(recipes, "disabled_passes", lambda: {"hoist_exprs"})
    assert start() == count
    for path in folder.glob("[0-9a-f]*.bin"):  # the recipes' entries now lead nowhere
        path.unlink()
    assert (start(), dn.cache_info().builds) == (count, builds + count)


def test_kernels_are_restored_by_their_plain_names(device, folder, monkeypatch):
    def restored():
        monkeypatch.setattr(kernels, "_kernels", OrderedDict())
        return kernels.restored(found, names * 2)

    found = discovery.resolve(device)
    plan = dn.Convolution(X, W, BIAS, padding=1, device=device)._example_call.plan
    monkeypatch.setattr(kernels, "_kernels", OrderedDict())
    loaded = kernels.load_all(found, found.target, [run.recipe for run in plan.launches]).values()
    names = pickle.loads(pickle.dumps([kernel.stored for kernel in loaded]))
    assert [kernel.signature for kernel in restored()] == [each.signature for each in loaded] * 2
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_fingerprint", lambda _: ("another machine",))
        assert restored() is None
    for path in folder.glob("[0-9a-f]*.bin"):
        path.write_bytes(path.read_bytes()[:-1])
    assert restored() is None


@pytest.mark.parametrize("arch", [dn.Arch.cpu, dn.Arch.xe_hpg])
def test_a_variants_text_is_complete_and_the_same_in_every_process(arch):
    def check(value):
        if dataclasses.is_dataclass(value):
            assert all(f"{field.name}=" in repr(value) for field in dataclasses.fields(value))
            check(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
        elif isinstance(value, tuple | frozenset):
            assert isinstance(value, tuple) or len(value) < 2  # a set's order differs by process
            for part in value:
                check(part)
        else:
            assert isinstance(value, int | float | str | Enum | np.dtype | None), value

    x, w = np.ones((1, 64, 30, 30), "f"), np.ones((64, 64, 3, 3), "f")
    with mock.patch.object(dispatch, "plan", wraps=dispatch.plan) as plan:
        with dispatch.capture_source(arch, lambda *_: ""):
            for dtype in ("float32", "int8"):
                dn.conv(x.astype(dtype), w.astype(dtype), post_ops=[dn.post.relu()])
                dn.conv(x.astype(dtype), w[:, :1].astype(dtype), groups=64)
                dn.matmul(x.astype(dtype), x.astype(dtype))
                dn.max_pool(x.astype(dtype), 2)
            dn.conv_backward_weights(x, x, w.shape, padding=1)
    assert plan.call_count == 9
    for call in plan.call_args_list:
        made = dispatch.plan(*call.args)
        check((call.args[2], *(launch.recipe.variant for launch in made.prepare + made.launches)))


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


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_what_the_cache_makes_is_private(folder, monkeypatch):
    cache.write(KEYS[0], b"binary")
    for path in (folder.parent, folder, folder / f"{KEYS[0]}.bin"):
        assert mode_of(path) & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
        assert cache.read(KEYS[0]) is None
        cache.clear()
    assert cache.read(KEYS[0]) == b"binary"


@pytest.mark.parametrize("mode", [0o720, 0o702])
def test_nothing_is_read_that_another_user_could_have_written(folder, mode):
    key = KEYS[0]
    cache.write(key, b"planted")
    (folder / f"{key}.bin").chmod(mode)
    assert cache.read(key) is None
    cache.write(key, b"planted")
    folder.chmod(mode)
    assert cache.read(key) is None
    cache.write(key, b"binary")
    assert cache.read(key) == b"binary"
    for path in folder.rglob("*"):  # as `chmod -R` does
        path.chmod(mode)
    assert cache.read(key) is None
    assert (mode_of(folder), mode_of(folder / "dnnlpy-private")) == (mode, 0o700)


def test_another_users_file_in_our_folder_is_neither_read_nor_removed(folder, monkeypatch):
    def of_another_user(status):
        return os.stat_result((*status[:4], status.st_uid + 1, *status[5:]))

    cache.write(KEYS[0], b"planted")
    fstat, lstat = os.fstat, Path.lstat
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda handle: of_another_user(fstat(handle)))
        patch.setattr(Path, "lstat", lambda path: of_another_user(lstat(path)))
        assert cache.read(KEYS[0]) is None
        cache.write(KEYS[0], b"binary")
        cache.clear()
    assert cache.read(KEYS[0]) == b"planted"


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("mode", [0o700, 0o755, 0o775, 0o1777])
def test_the_users_own_files_and_modes_are_left_alone(folder, mode, is_linked, monkeypatch):
    def everything():
        paths = [path for path in folder.parent.rglob("*") if path.name != "dnnlpy-private"]
        return {p: (p.lstat().st_mode, p.is_file() and p.read_bytes()) for p in paths}

    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    cache.write(KEYS[0], b"binary")
    backup = (folder / f"{KEYS[0]}.bin").rename(folder / "backup.bin")
    for name in ("trained", KEYS[1], f"recipe-{KEYS[1]}", "partial-download"):
        (folder / f"{name}.bin").write_bytes(b"a week of work" * 1000)
    (folder / f"{KEYS[0]}.bin").symlink_to(backup.name)
    (folder / f"{KEYS[2]}.bin").mkdir()
    os.mkfifo(folder / f"{KEYS[3]}.bin")
    folder.chmod(mode)
    if is_linked:
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    before = everything()

    assert [cache.read(key) for key in KEYS] == [None] * len(KEYS)
    for key in (KEYS[0], *KEYS[2:]):
        cache.write(key, bytes(1000))
    assert cache.read(KEYS[-1]) == bytes(1000) and cache.usage()[1] == 3
    cache.clear()
    assert everything() == before


def test_a_link_in_place_of_the_inner_folder_is_not_followed(folder, tmp_path):
    cache.write(KEYS[0], b"binary")
    elsewhere = folder.rename(tmp_path / "elsewhere")
    folder.mkdir()
    (folder / "dnnlpy-private").symlink_to(elsewhere)
    for path in (folder, elsewhere):
        path.chmod(0o777)
    assert cache.read(KEYS[0]) is None
    cache.write(KEYS[1], b"binary")
    cache.clear()
    assert ([path.stem for path in elsewhere.iterdir()], mode_of(elsewhere)) == (KEYS[:1], 0o777)


def test_the_disk_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    a, b, c, d = KEYS[:4]
    for age, key in enumerate((a, b, c)):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.bin", (age, age))
    cache.read(a)
    cache.write(d, bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == [a, c, d]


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
