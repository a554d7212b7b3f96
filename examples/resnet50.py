"""Classify a photo with a pretrained ResNet-50 that runs as one dnnlpy model."""

import argparse
import json
import sys
import timeit
import warnings
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from statistics import median
from typing import Any

import huggingface_hub as hub
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress
from safetensors.numpy import load_file
from tqdm import TqdmExperimentalWarning  # type: ignore[import-untyped]
from tqdm.rich import tqdm as rich_tqdm  # type: ignore[import-untyped]

import dnnlpy as dn

Floats = NDArray[np.float32]

MODEL = "microsoft/resnet-50"
BATCH_NORM_EPSILON = 1e-5
SAMPLE_PHOTO = "sklearn/datasets/images/china.jpg"


def download_bar(name: str, position: int = 0, **settings: Any) -> Any:
    """The hub's client asks for a second bar, at position 1, on some transfers. One is enough."""
    columns = f"Downloading {name}", BarColumn(), DownloadColumn()
    options = {"console": Console(stderr=True)}
    return rich_tqdm(progress=columns, options=options, disable=position > 0, **settings)


def fetch(name: str) -> Path:
    """One of the model's files. Once it is cached, the network is left alone."""
    if isinstance(cached := hub.try_to_load_from_cache(MODEL, name), str):
        return Path(cached)
    bar: Any = partial(download_bar, name)
    try:
        # This fails at once where the download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, name))
        with warnings.catch_warnings(action="ignore", category=TqdmExperimentalWarning):
            return Path(hub.hf_hub_download(MODEL, name, tqdm_class=bar))
    except Exception as error:  # The types depend on the HTTP library that the hub's client uses.
        sys.exit(
            f"Cannot download {MODEL} from the Hugging Face hub: {error}\n"
            "For an example that needs no network, run examples/filter_bank.py."
        )


def open_photo(path: Path) -> Image.Image:
    """The photo as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with Image.open(path) as stored:
        # A huge JPEG is decoded at a fraction of its size, which saves gigabytes.
        stored.draft(None, (2048, 2048))
        photo = ImageOps.exif_transpose(stored)
    if photo.mode.startswith("I;16"):  # Pillow would clip 16 bits to 8, and not scale them.
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def centre(photo: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (photo.width - width) // 2, (photo.height - height) // 2
    return photo.crop((left, top, left + width, top + height))


def preprocess(photo: Image.Image, config: dict[str, Any]) -> Floats:
    """Scale, crop the centre and normalise, into a channels-last array of shape 1, 3, H, W."""
    size = config["size"]
    # The ends of a long strip are cropped away in any case, and would be huge once scaled up.
    photo = centre(photo, *(min(side, 16 * min(photo.size)) for side in photo.size))
    width, height = (
        side * int(size / config["crop_pct"]) // min(photo.size) for side in photo.size
    )
    crop = centre(photo.resize((width, height), config["resample"]), size, size)
    pixels = (np.asarray(crop) / 255 - config["image_mean"]) / config["image_std"]
    return np.array([pixels], np.float32).transpose(0, 3, 1, 2)


def resnet(weights: dict[str, Floats], depths: list[int], pixels: Any) -> Any:
    """The network, written plainly. `dn.compile` folds its batch norms and fuses the rest."""

    def conv(name: str, x: Any, stride: int = 1) -> Any:
        w = weights[f"{name}.convolution.weight"]
        gain, shift, mean, variance = (
            weights[f"{name}.normalization.{field}"][:, None, None]
            for field in ("weight", "bias", "running_mean", "running_var")
        )
        y = dn.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        return y * scale + (shift - mean * scale)

    def relu(x: Any) -> Any:
        return dn.elementwise(x, [dn.post.relu()])

    x = dn.max_pool(relu(conv("resnet.embedder.embedder", pixels, 2)), 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage and not block else 1
            y = relu(conv(f"{name}.layer.0", x))
            y = relu(conv(f"{name}.layer.1", y, stride))
            shortcut = x if block else conv(f"{name}.shortcut", x, stride)
            x = relu(conv(f"{name}.layer.2", y) + shortcut)
    features = dn.reduce(x, "mean", axis=(2, 3))
    return features @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: Beijing's Summer Palace")
    parser.add_argument("--logits", type=Path, metavar="FILE.npy", help="save the logits too")
    args = parser.parse_args()
    path = args.image or Path(str(distribution("scikit-learn").locate_file(SAMPLE_PHOTO)))
    try:
        photo = open_photo(path)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read {path} as a photo: {getattr(error, 'strerror', None) or error}")

    config = json.loads(fetch("config.json").read_bytes())
    pixels = preprocess(photo, json.loads(fetch("preprocessor_config.json").read_bytes()))
    del photo
    model = dn.compile(partial(resnet, load_file(fetch("model.safetensors")), config["depths"]))
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("Building kernels", total=None)
        model.on_build = lambda done, total: bar.update(task, completed=done, total=total)
        logits = model(pixels)[0]
        bar.update(task, completed=1, total=1)
    seconds = median(timeit.repeat(partial(model, pixels), number=1, repeat=9))

    x = dn.asarray(pixels)
    print("Device:", x.device.name if isinstance(x, dn.Array) else "none (the NumPy reference)")
    print(f"Photo: {path.name}")
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"  {odds[index] / odds.sum():6.1%}  {config['id2label'][str(index)]}")
    print(f"Time per image: {seconds * 1e3:.1f} ms")
    print(f"Kernels built: {dn.cache_info().builds}")
    if args.logits:
        np.save(args.logits, logits)


if __name__ == "__main__":
    try:
        main()
    except dn.DeviceError as error:
        sys.exit(str(error))
