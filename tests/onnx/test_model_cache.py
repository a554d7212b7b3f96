"""Plans and packed weights on disk. A second `load` stands for a later process."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from decoders import decoder
from onnx_models import noise, parsed, plans_made
from tolerances import F32_SUM

import dnnlpy as dn
from dnnlpy import onnxruntime
from dnnlpy._cli import main
from dnnlpy._model import plan_store
from dnnlpy._runtime import cache, mapped

W, X = noise(160, 160), noise(5, 160)
PRODUCT = "(float[N,160] x) => (float[N,160] y) { y = MatMul(x, w) }"
BRANCH = """(float[N,160] x, float limit) => (float[N,160] y) {
    h = MatMul(x, w)
    top = ReduceMax<keepdims = 0>(h)
    twice = Less(top, limit)
    y = If(twice) <
        then_branch = a () => (float[N,160] t) { t = MatMul(h, w) },
        else_branch = b () => (float[N,160] e) { e = MatMul(h, v) }
    >
}"""


@pytest.fixture(autouse=True)
def shelf(on_device, tmp_path, monkeypatch):
    """An empty folder for models, beside the kernels that other tests have built."""
    usual = cache.folder
    own = tmp_path / "cache" / "models"
    monkeypatch.setattr(cache, "folder", lambda s="kernels": own if s == "models" else usual(s))
    return own


@pytest.fixture
def path(tmp_path):
    onnx.save(parsed(PRODUCT, w=W), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def assert_product(found, *factors):
    expected = np.linalg.multi_dot([each.astype(np.float64) for each in factors])
    np.testing.assert_allclose(found, expected, atol=F32_SUM * abs(expected).max())


def planned(run):
    with plans_made() as plans:
        run()
    return len(plans)


def mappings_in(folder):
    with open("/proc/self/maps") as maps:
        return [line.split() for line in maps if str(folder) in line]


def test_a_later_load_plans_nothing_and_gives_the_same_bits(path):
    first = dn.load(path)
    calls = [X, X[:1], noise(9, 160), np.asfortranarray(X)]
    expected = list(map(first, calls))
    later = dn.load(path)
    with plans_made() as plans:
        for x, y in zip(calls, expected, strict=True):
            np.testing.assert_array_equal(later(x), y)
    assert not plans
    assert_product(expected[0], X, W)
    assert [row[:3] for row in later.profile(X)] == [row[:3] for row in first.profile(X)]
    assert later.graphs(X) == first.graphs(X)


def test_all_classes_share_one_read_only_mapping_of_the_weights(path, shelf):
    dn.load(path)(X)
    later = dn.load(path)
    later(X)
    assert planned(lambda: later(noise(300, 160))) == 1
    programs = [each.compiled.program for each in later._main.plans._classes]
    (a,), (b,) = (program.blueprint.constants for program in programs)
    assert a is b
    spans = [(*(int(n, 16) for n in each[0].split("-")), each[1]) for each in mappings_in(shelf)]
    assert [mode for low, high, mode in spans if low <= a._pointer < high] == ["r--s"]


@pytest.mark.parametrize("is_external", [False, True])
def test_a_file_with_the_same_size_and_time_never_runs_old_weights(tmp_path, is_external):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"

    def write(w):
        data.unlink(missing_ok=True)
        onnx.save(parsed(PRODUCT, w=w), path, save_as_external_data=is_external, location="weights")
        for each in tmp_path.iterdir():
            os.utime(each, (1, 1))

    write(W)
    dn.load(path)(X)
    old = dn.load(path)
    write(-W)
    assert_product(dn.load(path)(X), X, -W)
    assert_product(old(X[:1]), X[:1], W)  # a class that it has yet to plan


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "remove"])
def test_damage_to_any_entry_costs_a_rebuild(path, shelf, damage):
    dn.load(path)(X)
    entries = sorted(shelf.iterdir())
    assert len(entries) == 5
    for entry in entries:
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 0x40
        entry.unlink()
        if damage != "remove":
            entry.write_bytes({"flip": content, "cut": content[:-9], "empty": b""}[damage])
        model = dn.load(path)
        assert_product(model(X), X, W)
        assert_product(model(X[:1]), X[:1], W)
        for each in set(shelf.iterdir()).difference(entries):
            each.unlink()
        assert planned(lambda: dn.load(path)(X)) == 0


def test_a_damaged_copy_of_a_file_that_has_changed_is_an_error(path, shelf):
    dn.load(path)
    copy = max(shelf.iterdir(), key=lambda each: each.stat().st_size)
    copy.write_bytes(copy.read_bytes()[:-99] + bytes(99))
    model = dn.load(path)
    onnx.save(parsed(PRODUCT, w=-W), path)
    with pytest.raises(ValueError, match="load it again"):
        model(X)


def test_a_plan_is_tied_to_the_options_and_to_our_code(path, monkeypatch):
    monkeypatch.setattr("dnnlpy._runtime.threads._chosen", 2)
    dn.load(path)(X)
    assert planned(lambda: dn.load(path, algorithm="direct")(X)) == 1
    assert planned(lambda: dn.load(path, threads=1)(X)) == 1
    assert planned(lambda: dn.load(path)(X)) == 0
    with open(os.environ["DNNLPY_TUNING_TABLE"], "a") as table:
        table.write("# changed\n")
    assert planned(lambda: dn.load(path)(X)) == 1
    os.remove(table.name)
    monkeypatch.setattr("dnnlpy._model_cache.code_digest", lambda: "another release")
    assert planned(lambda: dn.load(path)(X)) == 1


def test_each_segment_finds_its_own_plans(tmp_path):
    onnx.save(parsed(BRANCH, w=W, v=-W), path := tmp_path / "model.onnx")
    for order, count in (([True, False], 3), ([False, True], 0)):
        model = dn.load(path)
        with plans_made() as plans:
            for twice in order:
                assert_product(model(X, 1e9 * twice), X, W, W if twice else -W)
        assert len(plans) == count


def test_the_cache_keeps_to_its_bound(path, shelf, monkeypatch):
    monkeypatch.setenv("DNNLPY_MODEL_CACHE_MIB", "1")
    models = []
    for scale in range(1, 9):
        onnx.save(parsed(PRODUCT, w=W * scale), path)
        dn.load(path)(X)
        models.append(dn.load(path))
        assert 0 < cache.usage(cache.MODELS)[2] <= 2**20
    assert_product(models[0](X), X, W)  # its entries are gone
    assert mapped.write("0" * 64, lambda file: file.write(bytes(2**19))) is None
    assert not [each for each in shelf.iterdir() if "partial" in each.name]


def test_a_bound_of_zero_or_a_full_disk_keeps_nothing(path, shelf, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DNNLPY_MODEL_CACHE_MIB", "0")
        assert_product(dn.load(path)(X), X, W)
        assert not shelf.exists()
        patch.setenv("DNNLPY_MODEL_CACHE_MIB", "much")
        with pytest.raises(ValueError, match="DNNLPY_MODEL_CACHE_MIB"):
            dn.load(path)
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([0] * 10))
    assert_product(dn.load(path)(X), X, W)
    assert not list(shelf.iterdir())


def test_a_model_from_the_cache_saves_and_is_described_as_before(path, tmp_path):
    sessions = [onnxruntime.InferenceSession(path) for _ in range(2)]
    assert sessions[0].get_outputs() == sessions[1].get_outputs()
    sessions[0].run(None, {"x": X})
    assert planned(lambda: sessions[1].run(None, {"x": X})) == 0
    dn.load(path).save(tmp_path / "saved")
    assert_product(dn.load(tmp_path / "saved")(X), X, W)
    assert planned(lambda: dn.load(tmp_path / "saved")(X)) == 0


def test_the_digest_covers_the_code_that_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(plan_store, "KERNELS", tmp_path)
    digests = set()
    for text in ("int a;", "int b;"):
        (tmp_path / "some.cl").write_text(text)
        digests.add(plan_store.code_digest.__wrapped__())
    assert len(digests) == 2


def test_processes_race_or_are_killed_and_the_next_starts_warm(path, tmp_path, python):
    variables = {"DNNLPY_CACHE_DIR": str(tmp_path / "own")}
    killed = f"""import os, dnnlpy; os.replace = lambda *_: os._exit(9); dnnlpy.load("{path}")"""
    assert (
        subprocess.run([sys.executable, "-c", killed], env=os.environ | variables).returncode == 9
    )
    command = [sys.executable, "-m", "dnnlpy", "cache", "--warm", path, "--shape=5x160"]
    racers = [subprocess.Popen(command, env=os.environ | variables) for _ in range(2)]
    assert [each.wait() for each in racers] == [0, 0]
    np.save(tmp_path / "x.npy", X)
    script = f"""
        import sys
        import numpy as np
        import dnnlpy as dn

        np.save("{tmp_path}/y.npy", dn.load("{path}")(np.load("{tmp_path}/x.npy")))
        assert dn.cache_info().builds == 0
        unwanted = ("onnx", "google", "dnnlpy.ir", "dnnlpy.codegen._cpu", "dnnlpy._graph.passes")
        assert not [name for name in sys.modules if name.startswith(unwanted)]
    """
    python(script, **variables)
    assert_product(np.load(tmp_path / "y.npy"), X, W)


def test_a_model_in_memory_never_reaches_the_disk(path, shelf):
    session = onnxruntime.InferenceSession(path.read_bytes())
    assert_product(session.run(None, {"x": X})[0], X, W)
    assert_product(pickle.loads(pickle.dumps(dn.load(onnx.load(path))))(X), X, W)
    assert not shelf.exists()


def test_the_command_warms_each_shape_or_says_why_it_cannot(path, monkeypatch, capsys):
    assert main(["cache", f"--warm={path}", "--shape=x=1x160", "--shape=7x160"]) == 0
    assert planned(lambda: [dn.load(path)(x) for x in (X, X[:1])]) == 0
    monkeypatch.setenv("DNNLPY_MODEL_CACHE_MIB", "0")
    for words, cause in [
        ([f"--warm={path}"], "were not kept"),
        ([f"--warm={path}", "--shape=160"], "no input of 1 axes"),
        (["--threads=2"], "need --warm"),
    ]:
        assert main(["cache", *words]) == 2
        assert cause in capsys.readouterr().err


def test_a_decoder_starts_warm(tmp_path):
    onnx.save(decoder(), path := tmp_path / "decoder.onnx")

    def tokens():
        return list(dn.generate(dn.load(path), [3, 1, 4, 1, 5], max_new_tokens=4))

    expected = tokens()
    with plans_made() as plans:
        assert tokens() == expected
    assert not plans


def test_a_saved_function_has_plans_for_each_kind_of_call(tmp_path):
    model = dn.compile(lambda x, twice=False: x @ W @ W if twice else x @ W)
    expected = model(X), model(X, True)
    model.save(path := tmp_path / "function")
    for count in (2, 0):
        loaded = dn.load(path)
        with plans_made() as plans:
            np.testing.assert_array_equal((loaded(X), loaded(X, True)), expected)
        assert len(plans) == count
