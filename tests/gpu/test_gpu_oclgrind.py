"""The portable kernels in Oclgrind, which reports races and stray accesses but exits with 0."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("oclgrind")

ROOT = Path(__file__).parents[2]
TAILS_AND_PADDING = [
    "conv_tails", "conv_first_layer", "conv_no_channels", "conv_quantised", "conv_transpose",
    "backward_weights_f16", "brgemm", "depthwise", "depthwise_transpose_quantised",
    "depthwise_backward_weights", "max_pool", "max_pool_backward", "avg_pool_backward",
    "elementwise", "resize", "sobel", "convolve",
    "winograd_not_finite", "winograd_backward_data", "sum", "softmax", "group_norm",
]  # fmt: skip

# Runs the rig with one piece of each kernel's text replaced.
PLANTING = """
import sys
from benchmarks import gpu_rig
old, new = sys.argv.pop(1), sys.argv.pop(1)
source = gpu_rig.Rig.source
gpu_rig.Rig.source = lambda rig, kernel: source(rig, kernel).replace(old, new)
gpu_rig.main()
"""

MODELS = """
from benchmarks import gpu_models, gpu_rig, gpu_rig_models
for small in gpu_models.SMALL_MODELS.values():
    found, _ = gpu_rig_models.run_model(gpu_rig.Rig(), small.compiled("reference"), small.x)
    small.require_right(found)
"""


def oclgrind(*arguments):
    """Without the optimiser, which emits instructions that Oclgrind does not know."""
    options = ["--data-races", "--max-errors", "3", "--build-options", "-cl-opt-disable"]
    command = ["oclgrind", *options, sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_tails_and_padding_are_clean():
    run = oclgrind("-m", "benchmarks.gpu_rig", *TAILS_AND_PADDING)
    assert run.stderr == ""
    assert f"Oclgrind Simulator: {len(TAILS_AND_PADDING)} of {len(TAILS_AND_PADDING)}" in run.stdout


def test_whole_models_are_clean():
    run = oclgrind("-c", MODELS)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("barrier(CLK_LOCAL_MEM_FENCE)", "", "data race"),
        ("if (mask >> 0x##i & 1) v.s##i", "v.s##i", "Invalid read"),
    ],
)
def test_a_planted_fault_is_reported(old, new, report):
    assert report in oclgrind("-c", PLANTING, old, new, "brgemm").stderr
