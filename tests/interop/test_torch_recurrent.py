"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, compiled and exported."""

from functools import partial

import pytest
import torch
from tolerances import F32_SUM
from torch import nn
from torch.export import Dim, _patches, export
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import dnnlpy as dn

LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
    "gru": partial(nn.GRU, num_layers=2, bidirectional=True),
    "rnn_tanh": partial(nn.RNN, bias=False, batch_first=True),
    "rnn_relu": partial(nn.RNN, num_layers=3, nonlinearity="relu"),
}
assert_near = partial(assert_close, rtol=F32_SUM, atol=F32_SUM)


@pytest.fixture(autouse=True)
def _traces_recurrent_layers():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def compiled(module, device, **arguments):
    reports = []
    options = {"device": device, "report": reports.append}
    return torch.compile(module, backend="dnnlpy", options=options, **arguments), reports


@pytest.mark.parametrize("name", LAYERS)
def test_compiled(name):
    layer, x = LAYERS[name](5, 7).eval(), torch.randn(2, 3, 5)
    fast, reports = compiled(layer, "reference", fullgraph=True)
    with torch.no_grad():
        _, state = layer(x)
        assert_near(fast(x, state), layer(x, state), check_stride=True)
    assert all(name in each.lowered and not each.kept for each in reports)


def test_no_batch_axis_and_changed_weights(device):
    layer, x = nn.GRU(5, 7, bias=False), torch.randn(3, 5)
    fast, reports = compiled(layer, device)
    with torch.inference_mode():
        assert_near(fast(x), layer(x))
        layer.weight_hh_l0.neg_()
        assert_near(fast(x), layer(x))
    assert "gru" in reports[0].lowered


def test_an_lstm_is_traced_once_for_all_lengths():
    layer = nn.LSTM(5, 7, batch_first=True)
    fast, reports = compiled(layer, "reference", dynamic=True)
    with torch.no_grad():
        for x in (torch.randn(3, 9, 5), torch.randn(4, 11, 5), torch.randn(2, 30, 5)):
            assert_near(fast(x), layer(x))
    assert len(reports) == 1


def test_gradients_are_still_right():
    layer, x = nn.GRU(3, 4), torch.randn(2, 2, 3)
    fast, _ = compiled(layer, "reference")
    found, wanted = (torch.autograd.grad(f(x)[0].sum(), layer.parameters()) for f in (fast, layer))
    assert_near(found, wanted)


@pytest.mark.slow
def test_packed_batches_are_still_right():
    layer, x = nn.GRU(3, 4), pack_padded_sequence(torch.randn(3, 2, 3), [3, 1])
    fast, _ = compiled(layer, "reference")
    with torch.no_grad():
        assert_near(fast(x)[1], layer(x)[1])


@pytest.mark.parametrize("name", ["rnn_tanh", pytest.param("lstm", marks=pytest.mark.slow)])
def test_exported(name, device):
    layer, x = LAYERS[name](5, 7).eval(), torch.randn(2, 3, 5)
    batch = {0 if layer.batch_first else 1: Dim("batch")}
    model = dn.load(export(layer, (x,), dynamic_shapes=[batch]), device=device)
    x = torch.cat([x, -x], *batch)
    assert_near(list(model(x)), tree_leaves(layer(x)))
    assert str(model.profile(x)).count("recurrence") == layer.num_layers


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_exported_with_a_free_length(name):
    layer = getattr(nn, name.upper())(5, 7)
    with getattr(_patches, f"register_{name}_while_loop_decomposition")():
        program = export(layer, (torch.randn(4, 3, 5),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    model, x = dn.load(program, device="reference"), torch.randn(20, 3, 5)
    assert_near(list(model(x)), tree_leaves(layer(x)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_exported_projection_is_unrolled():
    layer, x = nn.LSTM(5, 7, proj_size=3), torch.randn(3, 2, 5)
    model = dn.load(export(layer, (x,)), device="reference")
    assert_near(list(model(x)), tree_leaves(layer(x)))
