"""ONNX's own node tests: each passes or is refused, and only for a reason that the docs give."""

import random
import re

import pytest
from node_cases import node_cases, run_case

import dnnlpy as dn
from dnnlpy._interop.onnx.operators import OPERATORS

LIMITS = re.compile(
    r"the type (float[468]|u?int[24]\b|uint32|uint64|string|complex)|(sequence|optional) type"
    r"|quantised data of type u?int16|training_mode|Scatter\w+ (with|whose)"
)
# Its expected values come from a softmax that rounds to float16 after each step, and are two
# units in the last place from ours. ONNX Runtime misses them by as much.
ROUNDED_INSIDE: tuple[str, ...] = ("test_attention_4d_causal_fp16_expanded",)
# These expect 1.9e-7, a rounding error of NumPy's float32 transform, where the result is exactly 0.
ROUNDED_INSIDE += ("test_dft_inverse", "test_dft_inverse_opset19")
# These write log softmax in pieces, and expect more than the pieces can give in their type. A pass
# recognises them, and the reference runs no pass.
NEED_A_PASS = re.compile(r"test_logsoftmax_small_log_probability_\S+_expanded\w*")


def _has_only_known_operators(graph):
    branches = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    are_known = all((node.domain, node.op_type) in OPERATORS for node in graph.node)
    return are_known and all(map(_has_only_known_operators, branches))


def _faults(cases, device):
    faults = {}
    for case in cases:
        try:
            run_case(case, device)
        except dn.UnsupportedError as error:
            if _has_only_known_operators(case.model.graph) and not LIMITS.search(str(error)):
                faults[case.name] = error
        except (AssertionError, ValueError) as error:
            faults[case.name] = error
    return {name: error for name, error in faults.items() if name not in ROUNDED_INSIDE}


def test_all_on_the_reference():
    assert len(node_cases()) > 1500
    faults = _faults(node_cases(), "reference")
    assert {name: faults[name] for name in faults if not NEED_A_PASS.fullmatch(name)} == {}


def test_a_sample_on_the_device(device):
    plain = [case for case in node_cases() if "expanded" not in case.name]
    known = [case for case in plain if _has_only_known_operators(case.model.graph)]
    assert _faults(random.Random(0).sample(known, 40), device) == {}


@pytest.mark.slow
def test_all_on_the_device(device):
    assert _faults(node_cases(), device) == {}
