import json
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch_resnet
from PIL import ExifTags, Image
from tolerances import F32_LARGE

from examples import resnet50

PHOTO = distribution("scikit-learn").locate_file(resnet50.SAMPLE_PHOTO)

# Runs the example as a script, then reports on its process. getrusage would count pytest's memory.
OBSERVER = """
import re, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("Peak kB:", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print("Torch loaded:", "torch" in sys.modules)
"""


def start(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", OBSERVER, resnet50.__file__, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )


def field(run, name):
    assert run.returncode == 0, run.stderr
    return re.search(f"^{name}: (.*)$", run.stdout, re.MULTILINE)[1]


@pytest.fixture
def dead_hub():
    """The address of a port that is ours and refuses connections."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture(scope="module")
def cold(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet50")
    environment = {"DNNLPY_DEVICE": device, "DNNLPY_CACHE_DIR": str(folder / "kernels")}
    run = start("--logits", folder / "logits.npy", **environment)
    assert run.returncode == 0, run.stderr
    return SimpleNamespace(run=run, logits=np.load(folder / "logits.npy"), environment=environment)


def labels(run):
    return re.findall(r"^ +[\d.]+%  (.*)$", run.stdout, re.MULTILINE)


def test_the_photo_is_a_palace(cold):
    assert labels(cold.run)[0] == "palace"
    assert len(labels(cold.run)) == 5
    assert float(field(cold.run, "Time per image").removesuffix(" ms")) > 0


def test_logits_match_pytorch(cold):
    expected = torch_resnet.logits(torch_resnet.pixels(PHOTO))
    np.testing.assert_allclose(cold.logits, expected, rtol=0, atol=F32_LARGE)


def test_a_cold_start_is_frugal(cold):
    assert 0 < int(field(cold.run, "Kernels built")) <= 40
    assert int(field(cold.run, "Peak kB")) * 1024 < 1e9
    assert field(cold.run, "Torch loaded") == "False"


def test_a_second_start_needs_no_build_and_no_network(cold, dead_hub, tmp_path):
    photo = tmp_path / "[red]my palace.png"
    Image.open(PHOTO).save(photo)
    run = start(photo, HF_ENDPOINT=dead_hub, **cold.environment)
    assert field(run, "Kernels built") == "0"
    assert field(run, "Photo") == photo.name
    assert labels(run) == labels(cold.run)
    assert int(field(run, "Peak kB")) * 1024 < 1e9


@pytest.mark.parametrize("offline_mode", ["0", "1"])
def test_an_unreachable_hub_points_to_the_offline_example(offline_mode, dead_hub, tmp_path):
    run = start(HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=dead_hub, HF_HUB_OFFLINE=offline_mode)
    assert run.returncode == 1
    assert "Cannot download microsoft/resnet-50" in run.stderr
    assert "examples/filter_bank.py" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (lambda path: path.write_text("not a photo"), "cannot identify"),
        (lambda path: path.write_bytes(PHOTO.read_bytes()[:20_000]), "truncated"),
    ],
)
def test_a_bad_photo_is_named_with_the_cause(create, cause, tmp_path, monkeypatch):
    path = tmp_path / "photo.jpg"
    create(path)
    monkeypatch.setattr(sys, "argv", ["resnet50.py", str(path)])
    with pytest.raises(SystemExit, match=f"Cannot read {re.escape(str(path))} .*{cause}"):
        resnet50.main()


def read(path):
    config = json.loads(resnet50.fetch("preprocessor_config.json").read_bytes())
    return resnet50.preprocess(resnet50.open_photo(path), config)


def test_preprocessing_is_exact_in_both_orientations(tmp_path):
    Image.open(PHOTO).transpose(Image.Transpose.ROTATE_90).save(tall := tmp_path / "tall.png")
    for path in PHOTO, tall:
        np.testing.assert_array_equal(read(path), torch_resnet.pixels(path))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(PHOTO).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path / "turned.png"), read(PHOTO))


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "opaque.png"), ("CMYK", "print.tiff")])
def test_colour_modes_read_the_same(mode, name, tmp_path):
    Image.open(PHOTO).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), read(PHOTO))


def test_grey_reads_the_same_in_8_and_16_bits(tmp_path):
    grey = Image.open(PHOTO).convert("L")
    grey.save(tmp_path / "8.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(tmp_path / "16.png")
    expected = torch_resnet.pixels(tmp_path / "8.png")
    np.testing.assert_array_equal(read(tmp_path / "8.png"), expected)
    np.testing.assert_array_equal(read(tmp_path / "16.png"), expected)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert resnet50.open_photo(tmp_path / "clear.png").getcolors() == [(81, (255, 255, 255))]


def test_a_thin_strip_gives_its_middle(tmp_path):
    strip = Image.new("RGB", (60_000, 1))
    strip.paste("red", (29_990, 0, 30_010, 1))
    strip.save(tmp_path / "strip.png")
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    np.testing.assert_array_equal(read(tmp_path / "strip.png"), read(tmp_path / "red.png"))
