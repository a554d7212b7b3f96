"""ONNX's own node tests, from the installed package."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from tolerances import BF16_ROUNDING

import dnnlpy as dn


@functools.cache
def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(), key=lambda case: case.name)


def run_case(case, device):
    """Raises unless the results are the expected ones, in type and shape too."""
    model = dn.load(case.model, device=device)
    for inputs, outputs in case.data_sets:
        results = model(*map(_array, inputs))
        results = results if isinstance(results, tuple) else (results,)
        for result, expected in zip(results, map(_array, outputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(result, expected)
                continue
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = (
                max(case.rtol, 4 * BF16_ROUNDING)
                if expected.dtype.name == "bfloat16"
                else case.rtol
            )
            np.testing.assert_allclose(
                result.astype(np.float64), expected.astype(np.float64), rtol, case.atol
            )


def _array(data):
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else np.asarray(data)
