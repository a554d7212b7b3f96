"""Streams of requests that each have a size of their own. Importing this loads no PyTorch."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import MODELS, ROOT

Request = dict[str, NDArray[Any]]

_TEXTS = 300
_IMAGES = 60
_KEPT = 256  # elements of each result, to compare between the contestants
_FLOAT32_FILE = "onnx/model.onnx"


def kept_part(result: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(result.flat[np.linspace(0, result.size - 1, _KEPT).astype(int)])


@dataclass(frozen=True)
class TextStream:
    """MiniLM on texts of 4 to 128 tokens. Half of them have under 23, as sentences do."""

    name: str
    largest_batch: int = 1
    file: str = _FLOAT32_FILE
    count = 1
    flops = 0

    def path(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", self.file))

    def requests(self) -> list[Request]:
        """The first is for warming up. A batch is padded to its longest text."""
        rng = np.random.default_rng(0)
        lengths = np.geomspace(4, 128, _TEXTS).round().astype(int)[rng.permutation(_TEXTS)]
        ends = np.cumsum(rng.integers(1, self.largest_batch + 1, _TEXTS))
        requests = []
        for batch in (np.array([16]), *np.split(lengths, ends[ends < _TEXTS])):
            mask = (np.arange(batch.max()) < batch[:, None]).astype(np.int64)
            ids = rng.integers(1000, 20000, mask.shape) * mask
            requests.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask})
        return requests

    @property
    def is_quantised(self) -> bool:
        return self.file != _FLOAT32_FILE

    def expected(self) -> NDArray[Any]:
        """The kept part of each timed request's result, from the float32 file in ONNX Runtime."""
        import onnxruntime

        session = onnxruntime.InferenceSession(replace(self, file=_FLOAT32_FILE).path())
        return np.stack([kept_part(session.run(None, each)[0]) for each in self.requests()[1:]])


@dataclass(frozen=True)
class ImageStream:
    """One of the models, with a height and a width from 160 to 640 that are multiples of `step`."""

    name: str
    step: int
    count = 1
    flops = 0

    def path(self) -> Path:
        path = MODELS[self.name].path("free.onnx")
        if not path.exists():
            command = [sys.executable, "-m", "benchmarks.models.export", "--free", self.name]
            subprocess.run(command, cwd=ROOT, check=True)
        return path

    def requests(self) -> list[Request]:
        """The first is for warming up. No two have the same size."""
        rng = np.random.default_rng(0)
        sides = np.arange(160, 641, self.step)
        picks = rng.choice(sides.size**2, _IMAGES + 1, replace=False)
        shapes = ((1, 3, sides[i // sides.size], sides[i % sides.size]) for i in picks)
        return [{"x": rng.standard_normal(shape, np.float32)} for shape in shapes]


Stream = TextStream | ImageStream

SENTENCES = TextStream("MiniLM, one text at a time")
BATCHES = TextStream("MiniLM, padded batches of 1 to 16", largest_batch=16)
QUANTISED_SENTENCES = TextStream("MiniLM, dynamic int8", file="onnx/model_quantized.onnx")
IMAGES = (ImageStream("yolov8n", step=32), ImageStream("resnet50", step=1))
COMPILED_SENTENCES = TextStream("MiniLM, torch.compile(dynamic=True)")
