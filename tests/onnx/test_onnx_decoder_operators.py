"""GroupQueryAttention and RotaryEmbedding, against ONNX Runtime's CPU kernels."""

import numpy as np
import pytest
from onnx_models import assert_as_oracle, noise
from test_onnx_microsoft import node
from tolerances import F32_SUM

import dnnlpy as dn

ANGLES = np.arange(700)[:, None] * 50.0 ** -np.linspace(0, 1, 8)
TABLES = np.float32(np.cos(ANGLES)), np.float32(np.sin(ANGLES))
ALL_RULES = {"local_window_size": 150, "softcap": 1.5, "has_sinks": True, "has_bias": True}


def grouped(
    lengths, tokens, past, *, heads=(6, 2), depth=16, room=0, is_packed=True, has_sinks=False,
    has_bias=False, total=None, has_positions=False, **attributes,
):  # fmt: skip
    """The model and its input. The past is zero where it is padding, as ONNX Runtime leaves it."""
    batch, (count, shared), total = len(lengths), heads, total or past + tokens
    x = noise(batch, tokens, (count + 2 * shared * is_packed) * depth)
    new = [None] * 2 if is_packed else noise(2, batch, tokens, shared * depth)
    pasts = noise(2, batch, shared, past + room, depth)
    for b, length in enumerate(lengths):
        pasts[:, b, :, max(length - tokens, 0) :] = 0
    rest = [
        *(TABLES if attributes.get("do_rotary") else [None] * 2),
        np.arange(5, 5 + 2 * batch * tokens, 2).reshape(batch, -1) if has_positions else None,
        noise(1, count, tokens, total) if has_bias else None,
        noise(count) if has_sinks else None,
    ]
    inputs = *new, *pasts, np.int32(lengths) - 1, np.int32(total), *rest
    options = {"outputs": 3, "num_heads": count, "kv_num_heads": shared} | attributes
    return node("GroupQueryAttention", x, *inputs, **options), x


STEPS = {
    "prompt": ([9], 9, 0),
    "padded prompts": ([9, 4], 9, 0),
    "token": ([8], 1, 7),
    "padded tokens": ([8, 3], 1, 7),
    "more tokens": ([12], 5, 7),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {"is_packed": False, "scale": 0.4},
        {"do_rotary": 1},
        {"do_rotary": 1, "has_positions": True},
        {"causal": 0},
        {"do_rotary": 1, "rotary_interleaved": 1, "depth": 32},
        {"smooth_softmax": 1, "room": 20},
        {"softcap": 0.7, "has_bias": True, "has_sinks": True, "heads": (3, 3)},
    ],
    ids=str,
)
def test_options_of_grouped_attention(step, options):
    assert_as_oracle(*grouped(*STEPS[step], **options))


@pytest.mark.parametrize("step", [each for each in STEPS if each != "padded prompts"])
def test_a_window_counts_the_query_itself(step):
    assert_as_oracle(*grouped(*STEPS[step], local_window_size=3))


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (([600], 560, 40), ALL_RULES | {"heads": (2, 1)}),
        (([650, 20], 1, 649), ALL_RULES | {"heads": (7, 1), "depth": 24}),
        (([40, 13], 40, 0), {"heads": (2, 1)}),
    ],
    ids=["long prompt", "token", "padded prompts"],
)
def test_kernels_of_grouped_attention(step, options, device):
    assert_as_oracle(*grouped(*step, **options), device=device)


def test_rows_past_a_sequences_length_are_not_read():
    model, x = grouped([5], 1, 4, room=9)
    expected = dn.load(model, device="reference")(x)[0]
    for tensor in model.graph.initializer[:2]:
        past = np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims).copy()
        past[:, :, 4:] = np.nan
        tensor.raw_data = past.tobytes()
    np.testing.assert_allclose(dn.load(model, device="reference")(x)[0], expected, F32_SUM)


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (([9], 1, 7), {}, "out of range"),
        (([2], 5, 7), {}, "out of range"),
        (([8], 1, 7), {"total": 9}, "total length is 9"),
        (([701], 1, 700), {"do_rotary": 1}, "longest context, of 700"),
        (([8], 1, 7), {"heads": (5, 2)}, "cannot share"),
        (([20], 1, 7), {"total": 20, "sliding_window_cache": 1}, "whole of the last call's"),
    ],
)
def test_bad_grouped_attention_is_refused(step, options, message):
    model, x = grouped(*step, **options)
    with pytest.raises(ValueError, match=message):
        dn.load(model, device="reference")(x)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([3]), np.int64([[5, 0, 9], [1, 2, 699]])])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 32), {}),
        ((2, 4, 3, 16), {}),
        ((2, 3, 48), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, options, positions, interleaved):
    x = noise(*shape)
    model = node("RotaryEmbedding", x, positions, *TABLES, interleaved=interleaved, **options)
    assert_as_oracle(model, x)
