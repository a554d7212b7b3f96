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


def run_case(case, device, compares_values=True):
    """Raises unless the results are the expected ones, in type and shape too."""
    model = dn.load(case.model, device=device)
    for inputs, outputs in case.data_sets:
        results = model(*map(_array, inputs))
        results = results if isinstance(results, tuple) else (results,)
        expected = _array(list(outputs))
        if compares_values:
            _assert_expected(list(results), expected, case)
        else:
            assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in expected]


def _assert_expected(result, expected, case):
    if expected is None:
        assert result is None
    elif isinstance(expected, list):
        assert isinstance(result, list)
        for pair in zip(result, expected, strict=True):
            _assert_expected(*pair, case)
    else:
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(result, expected)
            return
        # ONNX's own runner allows bfloat16 two units in the last place.
        is_coarse = expected.dtype.name == "bfloat16"
        rtol = max(case.rtol, 4 * BF16_ROUNDING) if is_coarse else case.rtol
        np.testing.assert_allclose(result.astype("d"), expected.astype("d"), rtol, case.atol)


def _array(data):
    """A sequence is a list, and an empty optional is None."""
    if data is None or isinstance(data, list):
        return data and list(map(_array, data))
    is_proto = isinstance(data, onnx.TensorProto)
    return onnx.numpy_helper.to_array(data) if is_proto else np.asarray(data)
