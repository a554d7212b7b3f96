"""Holds every contestant to an older instruction set, to stand in for a CPU that has no more."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# What `--held-too` runs again: single layers and products, odd shapes, and the float32 models.
HELD_SUITES = ("models", "compile", "layers", "depthwise", "pooling", "int8", "int8-full")
HELD_SUITES += ("matmul", "brgemm", "thin", "sweep")
_UNHELD = ("onnxruntime", "llama.cpp", "opencv")  # these choose their own instructions


@dataclass(frozen=True)
class Hold:
    title: str
    flag: str  # in /proc/cpuinfo
    variables: Mapping[str, str]

    @property
    def environment(self) -> dict[str, str]:
        found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
        wide = " ".join(name for name in found if "512" in name or name == "X86_V4")
        return {
            "CL_CONFIG_CPU_TARGET_ARCH": "core-avx2",
            "ATEN_CPU_CAPABILITY": "avx2",
            "OPENBLAS_CORETYPE": "Haswell",
            **({"NPY_DISABLE_CPU_FEATURES": wide} if wide else {}),
            **self.variables,
        }

    def admits(self, contestant: str) -> bool:
        """One that cannot be held counts only on a CPU without AVX-512."""
        return not (contestant.startswith(_UNHELD) and has_avx512())


def _variables(ours: str, onednn: str, mkl: str) -> dict[str, str]:
    """OpenVINO obeys oneDNN's."""
    return {"DNNLPY_CPU_ISA": ours, "ONEDNN_MAX_CPU_ISA": onednn, "MKL_ENABLE_INSTRUCTIONS": mkl}


HOLDS = {
    "avx2": Hold("AVX2", "avx2", _variables("avx2", "AVX2", "AVX2")),
    "avx_vnni": Hold("AVX-VNNI", "avx_vnni", _variables("avx_vnni", "AVX2_VNNI", "AVX2_E1")),
}


def cpu_has(flag: str) -> bool:
    return flag in Path("/proc/cpuinfo").read_text().split()


def has_avx512() -> bool:
    return cpu_has("avx512f")


def run_name(suite: str, hold: str | None) -> str:
    """That of a suite's results, and their path among the saved ones."""
    return f"{hold}/{suite}" if hold else suite


def parts_of(run: str) -> tuple[str, Hold | None]:
    """The suite and the hold in a `run_name`."""
    hold, _, suite = run.rpartition("/")
    return suite, HOLDS.get(hold)
