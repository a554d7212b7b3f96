"""Finds out which peers get their speed on bytes by saturating.

Without VNNI they add two products in 16 bits, which is exact only for weights of 7 bits. So before
a race on weights of 8 bits, each runs a small layer whose sums NumPy knows.
"""

import numpy as np

from benchmarks.agreement import Sample, sample
from benchmarks.models import Model
from benchmarks.workloads import DST_SCALE, FULL_WEIGHT, Layer, Network, Workload, random_floats

SUSPECTS = ("openvino-int8", "onednn-int8", "onnxruntime-int8")
_LAYER = Layer("conv", (1, 64, 8, 8), 64, (1, 1), (1, 1), (0, 0), relu=True, max_weight=FULL_WEIGHT)
PROBE = Network("saturation", (_LAYER,))


def can_occur(work: Workload) -> bool:
    if isinstance(work, Network):
        return any(layer.max_weight == FULL_WEIGHT for layer in work.layers)
    return isinstance(work, Model) and work.quantised


def shows_in(result: Sample) -> bool:
    """Whether a result for `PROBE` is further from the exact one than its rounding explains."""
    weights, src = _LAYER.weights()[:, :, 0, 0], random_floats(_LAYER.src_shape)
    sums = np.einsum("oi,nihw->nohw", weights, src) + _LAYER.bias()[:, None, None]
    return bool(np.abs(result - sample(sums.clip(0, 255 * DST_SCALE))).max() > DST_SCALE)
