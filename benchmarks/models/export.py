"""Writes a model's files into build/models: python -m benchmarks.models.export [--free] NAME...

With --free, it writes the file whose height and width are free.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnxruntime import quantization

from benchmarks.models import FOLDER, MODELS, Model
from benchmarks.models.architectures import build


class _OneSample(quantization.CalibrationDataReader):
    def __init__(self, x: NDArray[Any]) -> None:
        self._samples = iter([{"x": x}])

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        return next(self._samples, None)


def _export(model: Model, target: Path) -> None:
    """This exporter writes GELU, group norm and attention out in pieces."""
    module, x = build(model.name)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        np.save(model.path("x.npy"), x.numpy())
        np.save(model.path("y.npy"), module(x).numpy())
        torch.onnx.export(module, (x,), target, input_names=["x"], dynamo=False, opset_version=18)


def _export_with_free_sizes(model: Model, target: Path) -> None:
    module, x = build(model.name)
    free = {"x": {2: "height", 3: "width"}}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (x,),
            target,
            input_names=["x"],
            dynamic_axes=free,
            dynamo=False,
            opset_version=18,
        )


def _quantise(model: Model, target: Path) -> None:
    quantization.quantize_static(
        model.path(),
        target,
        _OneSample(model.input()),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def _write_if_missing(path: Path, write: Callable[[Path], None]) -> None:
    """An interrupted export leaves no half-written file under the real name."""
    if not path.exists():
        print(f"Writing {path}", flush=True)
        draft = path.with_suffix(".draft.onnx")
        write(draft)
        draft.replace(path)


def main(names: list[str]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if names[:1] == ["--free"]:
        for model in map(MODELS.__getitem__, names[1:]):
            _write_if_missing(model.path("free.onnx"), partial(_export_with_free_sizes, model))
        return
    for model in map(MODELS.__getitem__, names or MODELS):
        _write_if_missing(model.path(), partial(_export, model))
        if model.quantised:
            _write_if_missing(model.path("int8.onnx"), partial(_quantise, model))


if __name__ == "__main__":
    main(sys.argv[1:])
