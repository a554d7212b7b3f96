"""ONNX's own node tests. Each passes, unless it is of a family that is refused at load."""

import random
import re

import onnx
import pytest
from node_cases import node_cases, run_case

import dnnlpy as dn

REFUSED_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview.training")
REFUSED_TYPES = re.compile(r"STRING|COMPLEX\d+|U?INT[24]|FLOAT[46]E.*")
# Their expected values are draws from NumPy's global generator, which no node's seed decides. Only
# the results' types and shapes are compared. `test_onnx_random.py` tests the distributions.
DRAWN = re.compile(r"test_bernoulli\w*")
# These expect another implementation's rounding errors, and ours are nearer to the exact result.
MISSED = {
    # A softmax that rounds to float16 after each step. Two of 192 results are 0.12% away.
    "test_attention_4d_causal_fp16_expanded",
    # 1.9e-7 from NumPy's float32 transform, where the result is exactly 0.
    "test_dft_inverse",
    "test_dft_inverse_opset19",
}
# These write log softmax in pieces, and expect more than the pieces can give in their type. A pass
# recognises them, and the reference runs no pass.
NEED_A_PASS = re.compile(r"test_logsoftmax_small_log_probability_\S+_expanded\w*")


def _is_refused(case):
    graph = case.model.graph
    codes = (port.type.tensor_type.elem_type for port in (*graph.input, *graph.output))
    has_type = any(REFUSED_TYPES.fullmatch(onnx.TensorProto.DataType.Name(code)) for code in codes)
    return has_type or any(
        node.domain in REFUSED_DOMAINS or node.op_type == "ImageDecoder" for node in graph.node
    )


def _required():
    return [case for case in node_cases() if not _is_refused(case)]


def _faults(cases, device):
    faults = {}
    for case in cases:
        try:
            run_case(case, device, compares_values=not DRAWN.fullmatch(case.name))
        except (AssertionError, ValueError) as error:
            faults[case.name] = error
    return faults


def test_the_refused_families_are_refused_at_load():
    cases = list(filter(_is_refused, node_cases()))
    assert 0 < len(cases) < len(node_cases()) / 10
    for case in cases:
        with pytest.raises(dn.UnsupportedError):
            dn.load(case.model, device="reference")


def test_all_others_pass_on_the_reference():
    cases = [case for case in _required() if not NEED_A_PASS.fullmatch(case.name)]
    assert len(cases) > 1500
    faults = _faults(cases, "reference")
    assert {name: faults[name] for name in faults.keys() - MISSED} == {}


def test_a_sample_passes_on_the_device(device):
    plain = [case for case in _required() if "expanded" not in case.name]
    sample = random.Random(0).sample([case for case in plain if case.name not in MISSED], 40)
    assert _faults(sample, device) == {}


@pytest.mark.slow
def test_all_others_pass_on_the_device(device):
    faults = _faults(_required(), device)
    assert {name: faults[name] for name in faults.keys() - MISSED} == {}
