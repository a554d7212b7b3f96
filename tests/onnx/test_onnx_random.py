"""The random operators: their distributions, and what a seed does."""

import numpy as np
import pytest
import scipy.stats
from onnx_models import floats, noise, one_node, parsed, run_node
from tolerances import F32_ROUNDING

import dnnlpy as dn

UNLIKELY = 0.001


def test_a_seed_repeats_the_runs_of_a_model_on_every_device(device):
    proto = parsed("(float[n] x) => (float[n] y) { y = RandomNormalLike<seed = 3.0>(x) }")
    models = [dn.load(proto, device=where) for where in (device, "reference")]
    ours, reference = ([model(noise(n)).tolist() for n in (70, 70, 99)] for model in models)
    assert ours == reference
    assert not set(ours[0]) & set(ours[1])


def test_nodes_without_a_seed_draw_apart(where):
    text = """() => (float[50] a, float[50] b) {
        a = RandomUniform<shape = [50]>()
        b = RandomUniform<shape = [50]>()
    }"""
    drawn = [x.tobytes() for _ in range(2) for x in dn.load(parsed(text), device=where)()]
    assert len(set(drawn)) == 4


@pytest.mark.parametrize(
    ("node", "law"),
    [
        ("RandomNormal<seed = 1.0, shape = [90, 99], mean = 5.0, scale = 3.0>()", ("norm", 5, 3)),
        ("RandomNormalLike<seed = 1.0, dtype = 1, scale = 0.5>(x)", ("norm", 0, 0.5)),
        ("RandomUniform<seed = 1.0, shape = [90, 99], low = -2.0>()", ("uniform", -2, 3)),
        ("RandomUniformLike<seed = 1.0, dtype = 1, high = 7.0>(x)", ("uniform", 0, 7)),
    ],
)
def test_the_attributes_give_the_distribution(node, law):
    proto = parsed(f"(int8[90, 99] x) => (float[90, 99] y) {{ y = {node} }}")
    y = dn.load(proto, device="reference")(noise(90, 99, dtype=np.int8))
    assert (y.shape, y.dtype) == ((90, 99), np.float32)
    assert scipy.stats.kstest(y.ravel(), getattr(scipy.stats, law[0])(*law[1:]).cdf)[1] > UNLIKELY


def test_bernoulli():
    chances = floats(0, 0.1, 0.75, 1)
    y = run_node("Bernoulli", np.tile(chances, (5000, 1)), seed=1.0, dtype=6)
    assert y.dtype == np.int32
    for count, chance in zip(y.sum(0).tolist(), chances.tolist(), strict=True):
        assert scipy.stats.binomtest(count, len(y), chance).pvalue > UNLIKELY


def test_multinomial_never_draws_an_impossible_class(where):
    weights = np.array([[0, 1, 2, 0, 5, 3, 0], [4, 0, 0, 1, 1, 1, 9]])
    with np.errstate(divide="ignore"):
        logits = np.log(weights, dtype=np.float32) + 200
    y = run_node("Multinomial", logits, sample_size=6000, seed=1.0, device=where)
    assert (y.shape, y.dtype) == ((2, 6000), np.int32)
    for row, weight in zip(y, weights, strict=True):
        counts, expected = np.bincount(row, minlength=7), weight / weight.sum() * len(row)
        assert not counts[weight == 0].any()
        assert scipy.stats.chisquare(counts[weight > 0], expected[weight > 0]).pvalue > UNLIKELY


@pytest.mark.parametrize("seed", [1, None])
def test_dropout_in_training_scales_what_it_keeps(where, seed, monkeypatch):
    x, generator = noise(80, 70), np.random.default_rng(0)
    monkeypatch.setattr(np.random, "default_rng", lambda _: generator)  # for a node with no seed
    proto = one_node("Dropout", x, np.float32(0.3), np.True_, outputs=2, seed=seed)
    model = dn.load(proto, device=where)
    y, mask = model(x)
    assert (model(x)[1] != mask).any()
    assert scipy.stats.binomtest(int(mask.sum()), x.size, 0.7).pvalue > UNLIKELY
    np.testing.assert_allclose(y, x * mask / 0.7, F32_ROUNDING)
