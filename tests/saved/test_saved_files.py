"""The file of `Model.save`: version 1 for ever, damage, and files that lie."""

import copy
import io
import json
import os
import random
import struct

import numpy as np
import pytest
import xxhash
from saved.samples import CALLS, FOLDER, noise, onnx_model
from tolerances import F32_MODEL

import dnnlpy as dn
from dnnlpy import _saved
from dnnlpy._saved import container
from dnnlpy._saved.operations import OPERATIONS

ONNX = (FOLDER / "onnx.dnn").read_bytes()


def description_of(content):
    return json.loads(content[64:][: struct.unpack_from("<Q", content, 16)[0]])


def rewritten(content, description):
    """With right checksums, as docs/saving.md specifies them."""
    old = struct.unpack_from("<Q", content, 16)[0]
    text, data = json.dumps(description).encode(), content[64 + old + -old % 64 : -16]
    padded = text + bytes(-len(text) % 64)
    header = content[:16] + struct.pack("<QQ", len(text), 64 + len(padded) + len(data) + 16)
    whole = header + xxhash.xxh3_128_digest(header + text) + bytes(16) + padded + data
    return whole + xxhash.xxh3_128_digest(whole)


@pytest.fixture
def opened(tmp_path):
    def load(content, **options):
        (tmp_path / "model").write_bytes(content)
        return dn.load(tmp_path / "model", **{"device": "reference"} | options)

    return load


def test_version_1_runs_with_neither_onnx_nor_torch(python):
    python(f"""
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "torch", "google", "sympy"]))
        import pathlib
        import numpy as np
        import dnnlpy as dn

        LEVEL = {F32_MODEL}
        paths = sorted(pathlib.Path({str(FOLDER)!r}).glob("*.dnn"))
        assert len(paths) >= 3
        for path in paths:
            model, arrays = dn.load(path, device="reference"), np.load(path.with_suffix(".npz"))
            for call in {{name.split(".")[0] for name in arrays}}:
                inputs, outputs = (
                    [arrays[name] for name in arrays if name.startswith(f"{{call}}.{{kind}}")]
                    for kind in ("input", "output")
                )
                for found, expected in zip(model(*inputs), outputs, strict=True):
                    np.testing.assert_allclose(found, expected, LEVEL, LEVEL, strict=True)
    """)


def test_the_files_of_version_1_hold_every_operation():
    descriptions = [description_of(path.read_bytes()) for path in FOLDER.glob("*.dnn")]
    graphs = [graph for each in descriptions for graph in each.get("graphs", ())]
    assert {node[0] for graph in graphs for node in graph["nodes"]} == {*OPERATIONS, "table"}


@pytest.mark.parametrize("kind", CALLS)
def test_saving_what_was_loaded_gives_the_same_file(kind, opened, tmp_path):
    content = (FOLDER / f"{kind}.dnn").read_bytes()
    opened(content).save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == content


def test_a_buffer_is_not_copied_and_not_written():
    model = dn.compile(lambda x: x + noise(300), device="reference")
    model(noise(300))
    file = io.BytesIO()
    _saved.write(model._ports, file)
    buffer = np.frombuffer(bytearray(file.getvalue()), np.uint8)
    (tensor,) = container.view(buffer, verify=True).tensors
    assert np.shares_memory(tensor.data, buffer)
    assert not tensor.data.flags.writeable
    assert (tensor.data.ctypes.data - buffer.ctypes.data) % 64 == 0


def test_a_truncated_or_altered_file_is_refused(opened):
    ends = [*range(1, 80), *range(len(ONNX) - 20, len(ONNX))]
    places = [0, *ends, *random.Random(0).sample(range(len(ONNX)), 100)]
    cut = (ONNX[:end] for end in places[1:])
    altered = (ONNX[:i] + bytes([ONNX[i] ^ 4]) + ONNX[i + 1 :] for i in places)
    for content in (*cut, *altered, ONNX + b"\0"):
        with pytest.raises(ValueError, match=r"truncated|damaged"):
            opened(content)
        with pytest.raises(ValueError, match=r"truncated|damaged"):
            _saved.read(content)


def test_what_a_newer_release_wrote_is_refused(opened):
    with pytest.raises(ValueError, match=r"version 2.*newer dnnlpy"):
        opened(ONNX[:8] + struct.pack("<Q", 2) + ONNX[16:])
    description = description_of(ONNX)
    description["operators"][0]["name"] = "os.system"
    with pytest.raises(dn.UnsupportedError, match="newer dnnlpy"):
        opened(rewritten(ONNX, description))


def _places(field):
    for key, value in field.items() if isinstance(field, dict) else enumerate(field):
        yield field, key
        if isinstance(value, dict | list):
            yield from _places(value)


@pytest.mark.parametrize("kind", CALLS)
def test_a_description_that_lies_gets_an_error_or_runs(kind, opened):
    content, rng = (FOLDER / f"{kind}.dnn").read_bytes(), random.Random(0)
    original, refused = description_of(content), 0
    for _ in range(60):
        description = copy.deepcopy(original)
        field, key = rng.choice(list(_places(description)))
        field[key] = rng.choice([None, -1, 0, 3, 2**62, 0.5, "x", [], {}, True])
        try:
            opened(rewritten(content, description))(*CALLS[kind][0])
        except (ValueError, TypeError, MemoryError):
            refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("operation", "change", "message"),
    [
        ("slice", {"starts": [0, 9, 0]}, "bounds of a slice"),
        ("reduce", {"kind": "max(); /*"}, "newer dnnlpy"),
        ("conv", {"post_ops": [{"op": "add", "operands": ["a;"], "alpha": 0, "beta": 0}]}, "reads"),
    ],
)
def test_what_kernels_trust_is_checked(operation, change, message, opened):
    content = (FOLDER / "function.dnn").read_bytes()
    description = description_of(content)
    next(n for n in description["graphs"][0]["nodes"] if n[0] == operation)[1].update(change)
    with pytest.raises(ValueError, match=message):
        opened(rewritten(content, description))(*CALLS["function"][0])


def test_indices_of_a_resize_are_checked(opened):
    content = (FOLDER / "function.dnn").read_bytes()
    description = description_of(content)
    inputs = next(n for n in description["graphs"][0]["nodes"] if n[0] == "resample")[2]
    offset = description["tensors"][-1 - inputs["indices2"]][2]
    start = 64 + -(-struct.unpack_from("<Q", content, 16)[0] // 64) * 64 + offset
    content = content[:start] + struct.pack("<i", 6) + content[start + 4 :]
    with pytest.raises(ValueError, match="invalid indices"):
        opened(rewritten(content, description))(*CALLS["function"][0])


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    model, path = dn.load(onnx_model(), device="reference"), tmp_path / "model"
    path.write_bytes(b"old")
    path.chmod(0o640)

    def fail(_):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", fail)
        model.save(path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model"], b"old")
    (tmp_path / "link").symlink_to(path)
    model.save(tmp_path / "link")
    assert (path.stat().st_mode & 0o777, path.read_bytes()[:8]) == (0o640, _saved.MAGIC)
    model.save(tmp_path / "new")
    (tmp_path / "usual").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
    with pytest.raises(FileNotFoundError, match="absent/model'"):
        model.save(tmp_path / "absent" / "model")


@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        ({"precision": "bfloat16"}, {}, ("bfloat16", "fast")),
        ({"precision": "bfloat16"}, {"precision": "float32"}, ("float32", "auto")),
        ({"algorithm": "direct"}, {"precision": "bfloat16"}, ("bfloat16", "direct")),
        ({"algorithm": "direct", "threads": 1}, {"algorithm": "auto"}, ("float32", "auto")),
    ],
)
def test_keywords_override_what_the_file_records(saved, given, expected, tmp_path):
    path = tmp_path / "model.pt2"  # its name says nothing
    dn.load(onnx_model(), device="reference", **saved).save(path)
    assert dn.load(path, device="reference", **given)._settings == (*expected, None)
