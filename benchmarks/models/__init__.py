"""The whole models of the benchmark. Importing this package loads no PyTorch."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "models"


@dataclass(frozen=True)
class Model:
    """A model of `architectures.py`, and the files that are exported from it."""

    name: str
    quantised: bool = False  # it also has an int8 file
    count = 1
    flops = 0  # not counted

    def path(self, suffix: str = "onnx") -> Path:
        return FOLDER / f"{self.name}.{suffix}"

    def input(self) -> NDArray[Any]:
        return np.load(self.path("x.npy"))

    def expected(self) -> NDArray[Any]:
        """PyTorch's float32 result for the input."""
        return np.load(self.path("y.npy"))

    def export_if_missing(self) -> None:
        """Exports in another process, so that this one stays small and has no thread pool."""
        if not self.path().exists() or (self.quantised and not self.path("int8.onnx").exists()):
            command = [sys.executable, "-m", "benchmarks.models.export", self.name]
            subprocess.run(command, cwd=ROOT, check=True)


@dataclass(frozen=True)
class TrainingStep:
    """One forward and backward pass of a model of `architectures.py`."""

    name: str
    count = 1
    flops = 0


MODELS = {
    model.name: model
    for model in (
        Model("resnet50", quantised=True),
        Model("mobilenetv2", quantised=True),
        Model("efficientnet_b0"),
        Model("convnext_t"),
        Model("yolov8n", quantised=True),
        Model("vit_b"),
        Model("minilm"),
        Model("dynunet3d"),
        Model("sd_vae"),
    )
}
TRAINING_STEPS = (TrainingStep("resnet18"), TrainingStep("unet2d"))
