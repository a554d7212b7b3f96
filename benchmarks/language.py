"""SmolLM2-135M in 4 bits: reading a prompt, and writing tokens. Importing this loads no PyTorch."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from examples.chat import FOLDER, NAME, exported

GGUF = FOLDER / "q4_0.gguf"
_LLAMA_CPP = FOLDER.parent / "llama.cpp"
_VOCABULARY = 49152
_WEIGHT_BYTES = 84_180_000  # of the products and the norms, which each token reads once
_CACHE_BYTES = 30 * 2 * 3 * 64 * 4  # for each token before it


@dataclass(frozen=True)
class Generation:
    """It times the `written` tokens after the first, or with none the prompt up to that first."""

    name: str
    prompt: int
    written: int = 0
    count = 1
    flops = 0

    def ids(self) -> NDArray[np.int64]:
        return np.random.default_rng(0).integers(3, _VOCABULARY, self.prompt)

    @property
    def bytes_read(self) -> int:
        """By the timed tokens, from the ONNX file's weights and a cache of float32."""
        return self.written * (_WEIGHT_BYTES + (self.prompt + self.written // 2) * _CACHE_BYTES)

    def path(self) -> Path:
        """The ONNX file's folder. This also writes llama.cpp's file, if that can be installed."""
        folder = exported()
        if not GGUF.exists() and (quantize := llama_program("llama-quantize")):
            wide, draft = FOLDER / "f32.gguf", FOLDER / "draft.gguf"
            writer = Path(__file__).parent / "models" / "write_gguf.py"
            subprocess.run([sys.executable, writer, NAME, wide], check=True)
            subprocess.run(
                [quantize, "--pure", wide, draft, "Q4_0"], check=True, capture_output=True
            )
            draft.rename(GGUF)
            wide.unlink()
        return folder


def llama_program(name: str) -> str | None:
    """From conda-forge's CPU build if micromamba is at hand, or else from the PATH."""
    if not _LLAMA_CPP.exists() and (micromamba := shutil.which("micromamba")):
        create = [micromamba, "create", "--yes", "--quiet", "--prefix", str(_LLAMA_CPP)]
        create += ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    return shutil.which(name, path=_LLAMA_CPP / "bin") or shutil.which(name)


PROMPT = Generation("reading a prompt of 256 tokens", 256)
TOKENS = Generation("writing the next 64 tokens", 256, 64)
LATE_TOKENS = Generation("writing 64 tokens after 2,000", 2000, 64)
