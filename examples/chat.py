"""Answers a question with SmolLM2-135M in 4 bits. The first run downloads it and converts it."""

import argparse
import subprocess
import sys
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).resolve().parents[1] / "build" / "models" / "smollm2"


def exported(precision: str = "int4") -> Path:
    """The folder that onnxruntime-genai's builder writes, for int4 or fp32."""
    folder, draft = FOLDER / precision, FOLDER / f"{precision}.draft"
    if not folder.exists():
        print(f"Downloading {NAME}, and writing it to {folder}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", NAME]
        command += ["-o", str(draft), "-p", precision, "-e", "cpu", "-c", "downloads"]
        command += ["--extra_options", "hf_token=false"]
        built = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, check=False)
        if built.returncode:
            sys.exit(f"The model could not be written:\n{built.stderr[-2000:]}")
        draft.rename(folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    question = parser.parse_args().question
    command = [
        sys.executable,
        "-m",
        "dnnlpy",
        "generate",
        "--chat",
        "--",
        str(exported()),
        question,
    ]
    sys.exit(subprocess.call(command))
