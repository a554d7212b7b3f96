"""`Model.stateful`, `generate` and the command of that name."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tokenizers
from decoders import CONTEXT, FORMS, VOCABULARY, decoder, inputs_for, text, whole_text
from onnx_models import noise, parsed
from tolerances import BF16_MODEL, F32_MODEL, F32_SUM

import dnnlpy as dn
from dnnlpy._cli import main
from dnnlpy._model.caches import CachingSegment
from dnnlpy._model.generate import _drawn


@functools.cache
def loaded(device, form="grouped"):
    return dn.load(decoder(form), device=device)


def streamed(stream, ids, cuts):
    """The logits, with the text cut into calls at these places."""
    spans = zip([0, *cuts], [*cuts, ids.shape[1]], strict=True)
    return np.concatenate([stream(**inputs_for(ids[:, a:b], a)) for a, b in spans], 1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, F32_MODEL, F32_MODEL, strict=True)


def plans_of(model):
    segments = (each for each in model._derived.values() if isinstance(each, CachingSegment))
    return [each.compiled for segment in segments for each in segment.plans._classes]


@pytest.mark.parametrize("form", FORMS)
def test_a_text_in_pieces_gives_what_it_gives_whole(form):
    ids = text(12)
    found = streamed(loaded("reference", form).stateful(), ids, [1, 2, 6, 7, 8])
    assert_close(found, whole_text(decoder(form), ids)[0])


@pytest.mark.parametrize(
    "form",
    [
        "grouped",
        "written_out",
        pytest.param("multi_head", marks=pytest.mark.slow),
        pytest.param("standard", marks=pytest.mark.slow),
    ],
)
def test_tokens_take_one_plan_that_never_copies_a_cache(form, device):
    model, ids = dn.load(decoder(form), device=device), text(300)
    found = streamed(model.stateful(), ids, range(6, 300))
    assert_close(found, whole_text(decoder(form), ids)[0])
    assert_no_cache_is_copied(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*bfloat16")
@pytest.mark.parametrize("form", ["grouped", "written_out"])
def test_bfloat16_converts_no_cache_for_a_token(form, device):
    model, ids = dn.load(decoder(form), device=device, precision="bfloat16"), text(12)
    found, expected = (
        streamed(model.stateful(), ids, range(6, 12)),
        whole_text(decoder(form), ids)[0],
    )
    assert np.linalg.norm(found - expected) < BF16_MODEL * np.linalg.norm(expected)
    assert_no_cache_is_copied(model)


def assert_no_cache_is_copied(model):
    _, for_tokens = plans_of(model)
    for node in for_tokens.planned:
        written = node.binding.tensors.get("rows") or node.binding.tensors["dst"]
        assert not (len(written.shape) > 3 and dn._sizes.is_free(written.shape[-2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "depth", "options"),
    [
        ("grouped", 48, {"local_window_size": 70, "softcap": 2.0}),
        ("grouped", 16, {"rotary_interleaved": 1}),
        ("standard", 10, {"softcap": 2.0}),
    ],
)
def test_other_decoders_in_batches(form, depth, options, device):
    model, ids = decoder(form, depth, **options), text(150, batch=2)
    found = streamed(
        dn.load(model, device=device).stateful(), ids, [1, 2, 90, 93, *range(120, 150)]
    )
    assert_close(found, whole_text(model, ids, depth)[0])


def test_a_cache_that_may_slide_gives_the_windows_logits():
    ids, model = text(12), decoder(local_window_size=4, sliding_window_cache=1)
    found = streamed(dn.load(model, device="reference").stateful(), ids, [2, 3, 9, 10, 11])
    assert_close(found, whole_text(decoder(local_window_size=4), ids)[0])


def test_a_padded_batch_gives_what_each_text_gives_alone():
    ids, stream = text(7, batch=2), loaded("reference").stateful()
    mask = np.int64([[1] * 6, [1] * 3 + [0] * 3])
    stream(**inputs_for(ids[:, :6]) | {"attention_mask": mask})
    mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    found = stream(**inputs_for(ids[:, 6:], 6) | {"attention_mask": mask})
    for logits, alone in zip(found, (ids[:1], ids[1:, [0, 1, 2, 6]]), strict=True):
        assert_close(logits[-1], whole_text(decoder(), alone)[0][0, -1])


def test_a_call_that_raises_leaves_the_state_whole(device):
    ids, stream = text(9), loaded(device).stateful()
    expected = streamed(stream, ids, [6, 7, 8])
    stream.reset()
    streamed(stream, ids[:, :8], [6, 7])
    good = inputs_for(ids[:, 8:], 8)
    outside = {"input_ids": np.int64([[VOCABULARY]])}
    for bad in (
        outside,
        outside | {"attention_mask": np.int64([[1] * 3 + [0] * 6])},  # it would replace token 2
        {"attention_mask": np.zeros((1, 9), np.int64)},
        {"attention_mask": np.ones((1, 10), np.int64)},
        inputs_for(text(CONTEXT), 8),
        {"past_key_values.0.key": np.zeros((1, 2, 8, 16), np.float32)},
    ):
        with pytest.raises(ValueError):
            stream(**good | bad)
    np.testing.assert_array_equal(stream(**good), expected[:, 8:])


def test_a_first_call_may_give_the_start(device):
    ids, model = text(8), loaded(device)
    pasts = dict(zip([*model.inputs][3:], whole_text(decoder(), ids[:, :6])[1:], strict=True))
    stream = model.stateful()
    found = [stream(**inputs_for(ids[:, 6:7], 6), **pasts)]
    for past in pasts.values():
        past[...] = np.nan
    found.append(stream(**inputs_for(ids[:, 7:], 7)))
    assert_close(np.concatenate(found, 1), whole_text(decoder(), ids)[0][:, 6:])


def test_streams_on_several_threads_are_independent(device):
    def run(seed):
        return streamed(loaded(device).stateful(), text(100, seed), range(5 + seed, 100))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, range(3)))
    for seed, found in enumerate(together):
        np.testing.assert_array_equal(found, run(seed))


@pytest.mark.parametrize("batch", ["?", "n"])
@pytest.mark.parametrize("has_branch", [False, True])
def test_a_state_of_fixed_size_takes_its_batch_from_an_input(batch, has_branch, device):
    branch = """big = ReduceMax<keepdims=0>(x) test = Greater(big, low)
        y = If(test) <then_branch = a () => (float[] p) { p = Identity(new) },
                      else_branch = b () => (float[] q) { q = Neg(new) }>"""
    model = parsed(
        f"""(float[{batch}, 4] x, float[2, {batch}, 4] old) => (float[] y, float[] new)
        {{ new = Add(old, x) {branch if has_branch else "y = Identity(new)"} }}""",
        low=np.float32(-9),
    )
    stream, chunks = dn.load(model, device=device).stateful({"new": "old"}), noise(5, 3, 4)
    assert ([*stream.inputs], [*stream.outputs]) == (["x"], ["y"])
    for _ in range(2):
        for chunk, total in zip(chunks, chunks.cumsum(0), strict=True):
            found = stream(chunk)
            np.testing.assert_allclose(found, [total] * 2, F32_SUM, F32_SUM)
            found[...] = np.nan
        stream.reset()


def test_states_that_grow_in_different_ways(device):
    model = parsed(
        """(float[?, 4] x, float[?, 4] a, float[?, 4] b, float[?, 4] c)
        => (float[] y, float[] a2, float[] b2, float[] c2) {
            a2 = Concat<axis=0>(a, x) b2 = Concat<axis=0>(x, b) both = Concat<axis=0>(c, x)
            c2 = Slice(both, start, end) y = Concat<axis=0>(a2, b2, c2) }""",
        start=np.int64([-9]),
        end=np.int64([2**62]),
    )
    stream = dn.load(model, device=device).stateful({"a2": "a", "b2": "b", "c2": "c"})
    chunks = list(noise(30, 3, 4))
    for count in range(1, len(chunks)):
        seen = chunks[:count]
        expected = np.concatenate([*seen, *seen[::-1], *seen[-3:]])
        np.testing.assert_array_equal(stream(seen[-1]), expected)


def test_a_traced_function_has_state_too(device):
    def history(x, past, total, sign=1):
        whole = dn.concat([past, x], axis=0)
        return whole * sign + total, whole, total + x

    model, chunks = dn.compile(history, device=device), noise(80, 1, 4)
    stream = model.stateful({"output1": "past", "output2": "total"})
    with pytest.raises(ValueError, match="name its start"):
        stream(chunks[0])
    zeros = {"past": np.zeros((0, 4), np.float32), "total": np.zeros((1, 4), np.float32)}
    for starts in (zeros, {}):
        for count, chunk in enumerate(chunks):
            sign = -1 if count > 70 else 1
            found = stream(chunk, sign=sign, **({} if count else starts))
            assert_close(found, sign * chunks[: count + 1, 0] + chunks[:count].sum(0))
        if device != "reference":
            assert [group.axis for group in stream._state.groups] == [0]
        stream.reset()
    with pytest.raises(ValueError, match="no output 'output3'"):
        model.stateful({"output3": "past"})(chunks[0], past=zeros["past"], total=zeros["total"])


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"nothing": "input_ids"}, "no output 'nothing'"),
        ({"logits": "nothing"}, "no input 'nothing'"),
        ({"logits": "input_ids"}, "float32, and the input"),
    ],
)
def test_a_bad_pairing_is_refused(carry, message):
    with pytest.raises(ValueError, match=message):
        loaded("reference").stateful(carry)


def assert_greedy(form, prompt, tokens):
    logits = whole_text(decoder(form), np.int64([prompt + tokens[:-1]]))[0]
    assert tokens == logits[0, len(prompt) - 1 :].argmax(1).tolist()
    assert {type(each) for each in tokens} == {int}


@pytest.mark.parametrize("form", FORMS)
def test_generate_takes_the_likeliest_tokens(form):
    tokens = list(dn.generate(loaded("reference", form), [3, 1, 4], max_new_tokens=6))
    assert len(tokens) == 6
    assert_greedy(form, [3, 1, 4], tokens)


def test_generate_computes_only_the_last_logits_and_stops(device):
    model, prompt = loaded(device), text(6)[0].tolist()
    tokens = list(dn.generate(model, prompt, max_new_tokens=20))
    assert_greedy("grouped", prompt, tokens)
    (trimmed,) = (each for each in model._derived.values() if isinstance(each, dn.Model))
    products = [node for node in plans_of(trimmed)[0].graph.nodes() if "weights" in node.inputs]
    assert [node.result().shape[1] for node in products] == [6] * 5 + [1] * 4
    stopped = list(dn.generate(model, prompt, max_new_tokens=20, stop=[tokens[9]]))
    assert stopped == tokens[: tokens.index(tokens[9]) + 1]


@pytest.mark.parametrize("form", ["grouped", "written_out"])
def test_generate_raises_past_the_longest_context(form):
    tokens = dn.generate(loaded("reference", form), text(CONTEXT - 1)[0], max_new_tokens=5)
    next(tokens), next(tokens)
    with pytest.raises(ValueError, match=f"{CONTEXT + 1} tokens are more than .*longest context"):
        next(tokens)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, VOCABULARY], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([[1], [2]], {}, "one sequence"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
    ],
)
def test_generate_refuses_at_once(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        dn.generate(loaded("reference"), prompt, **{"max_new_tokens": 1} | options)


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (1, 1, [1, 5, 0, 4]),
        (0.5, 1, [1, 25, 0, 16]),
        (1, 0.8, [0, 5, 0, 4]),
        (1, 0.1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_by_their_probabilities(temperature, top_p, shares):
    logits, random = np.float32([*np.log([1, 5, 1e-30, 4]), *[-99] * 300]), np.random.default_rng(0)
    counts = np.bincount([_drawn(logits, temperature, top_p, random) for _ in range(2000)], None, 4)
    np.testing.assert_allclose(counts / 2000, np.divide(shares, sum(shares)), atol=0.03)


def test_a_seed_decides_the_tokens():
    run = functools.partial(dn.generate, loaded("reference"), [1], max_new_tokens=5, temperature=3)
    assert list(run(seed=0)) == list(run(seed=0)) != list(run(seed=1))


def test_the_command_writes_text_and_rates(tmp_path, capsys):
    def command(*words):
        status = main(["generate", str(tmp_path), *words, "--device=reference"])
        return status, *capsys.readouterr()

    assert "model.onnx" in command("w1")[2]
    onnx.save(decoder(), tmp_path / "model.onnx")
    assert "tokenizer.json" in command("w1")[2]
    words = {f"w{i}": i for i in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("w3 {{ messages[0].content }}")
    tokens = dn.generate(loaded("reference"), [3, 1, 4], max_new_tokens=4)
    expected = [f"w{token}" for token in tokens]
    for words in (["w3 w1 w4"], ["w1 w4", "--chat"]):
        status, out, err = command(*words, "--max-new-tokens=4")
        assert (status, out.split()) == (0, expected)
        assert "Read 3 tokens at" in err and "wrote 4 at" in err
    for prompt, message in (("", "empty"), (" ", "empty"), ("w1 " * 401, "longest context")):
        status, out, err = command(prompt)
        assert (status, out) == (2, "") and message in err
