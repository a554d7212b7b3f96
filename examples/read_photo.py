"""Print the text in a photo. RapidOCR reads it, unchanged, with dnnlpy in ONNX Runtime's place."""

import argparse
import sys
import time
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageOps
from rich.console import Console

import dnnlpy as dn
import dnnlpy.onnxruntime

SAMPLE_PHOTO = "skimage/data/page.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: a page of a book")
    path = parser.parse_args().image
    path = path or Path(str(distribution("scikit-image").locate_file(SAMPLE_PHOTO)))
    try:
        with Image.open(path) as stored:
            upright = ImageOps.exif_transpose(stored).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read {path} as a photo: {getattr(error, 'strerror', None) or error}")
    photo = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")

    dnnlpy.onnxruntime.install()  # before the library imports `onnxruntime`
    from rapidocr_onnxruntime import RapidOCR

    console = Console(stderr=True, highlight=False)
    with console.status("Reading. The first run builds kernels, which takes about a minute."):
        engine = RapidOCR()
        engine(photo)
    start = time.perf_counter()
    lines, _ = engine(photo)
    seconds = time.perf_counter() - start
    for _, text, _ in lines or ():
        print(text)
    console.print(f"Found {len(lines or ())} lines of text. A second reading took {seconds:.2f} s.")


if __name__ == "__main__":
    try:
        main()
    except dn.DeviceError as error:
        sys.exit(str(error))
