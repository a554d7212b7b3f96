"""Models of `torch.export` and of `compile`, saved and pickled."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from saved.samples import CALLS, function, noise
from tolerances import F32_MODEL
from torch.export import Dim, export

import dnnlpy as dn


@dn.compile(device="reference")
def doubled(x):
    return 2 * x


def reloaded(model, tmp_path, device="reference"):
    model.save(tmp_path / "model")
    return dn.load(tmp_path / "model", device=device)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 3, stride=2, padding=1)

    def forward(self, image, shift):
        y = F.interpolate(self.conv(image), scale_factor=2.0) + shift[:, :, None, None]
        return F.adaptive_avg_pool2d(y, 3)[:2], F.interpolate(y, size=4, mode="bicubic")


def test_a_program_keeps_its_dynamic_sizes_and_their_limits(tmp_path):
    torch.manual_seed(0)
    network, batch = Network().eval(), Dim.DYNAMIC(max=8)
    dynamic = [{0: batch, 2: 2 * Dim("half", min=2, max=16)}, {0: batch}]
    example = torch.randn(3, 2, 10, 6), torch.randn(3, 3)
    model = dn.load(export(network, example, dynamic_shapes=dynamic), device="reference")
    again = reloaded(model, tmp_path)
    assert (again.inputs, again.outputs) == (model.inputs, model.outputs)
    served = 0
    for n, other, height in [
        (3, 3, 10), (8, 8, 32), (5, 5, 4), (2, 2, 6), (1, 1, 8), (9, 9, 10), (3, 4, 10), (3, 3, 11),
        (3, 3, 34),
    ]:  # fmt: skip
        inputs = noise(n, 2, height, 6), noise(other, 3)
        try:
            expected = model(*inputs)
        except ValueError:
            with pytest.raises(ValueError, match="no graph for image"):
                again(*inputs)
        else:
            np.testing.assert_equal(again(*inputs), expected)
            served += 1
    assert 3 <= served <= 5


def test_a_function_takes_other_sizes_than_it_was_called_with(tmp_path):
    model = dn.compile(function, device="reference")
    model(*CALLS["function"][1])
    model(*CALLS["function"][1], gain=2.5)
    again = reloaded(model, tmp_path)
    for (x,) in CALLS["function"]:
        np.testing.assert_equal(again(x), model(x))
        np.testing.assert_equal(again(x=x, gain=2.5), model(x, gain=2.5))
    for arguments in ({"x": x, "gain": 3.0}, {"x": x.astype(np.float64)}, {"x": x[0]}):
        with pytest.raises(ValueError, match="called with such arguments before it is saved"):
            again(**arguments)


def test_a_branch_on_a_size_is_kept(tmp_path, device):
    model = dn.compile(lambda x, y: x + y if x.shape[0] > 20 else x * y[:1], device=device)
    model(noise(3, 4), noise(3, 4))
    again = reloaded(model, tmp_path, device)
    for n in (3, 7, 21, 50, 1):
        x, y = noise(n, 4), noise(n, 4)[::-1]
        np.testing.assert_array_equal(again(x, y), x + y if n > 20 else x * y[:1])


def test_the_weights_that_ran_are_saved(tmp_path):
    w, x = noise(4, 3), noise(2, 4)
    layer = dn.Matmul(dn.Spec((1, 3), "float32"), noise(3, 3), device="reference")
    model = dn.compile(lambda x: layer(x @ w), device="reference")
    expected = model(x)
    w += 1
    np.testing.assert_array_equal(reloaded(model, tmp_path)(x), expected)
    layer.set_weights(np.eye(3, dtype=np.float32))
    np.testing.assert_allclose(reloaded(model, tmp_path)(x), x @ w, F32_MODEL)


def test_a_stream_of_a_saved_function(tmp_path):
    def step(x, past):
        whole = dn.concat([past, x], axis=1)
        return dn.reduce(whole, "sum", 1), whole

    model = dn.compile(step, device="reference")
    model.stateful({"output1": "past"})(noise(2, 1), past=noise(2, 0))
    stream = reloaded(model, tmp_path).stateful({"output1": "past"})
    x = noise(2, 5)
    sums = [stream(x[:, :1], past=x[:, :0]), *(stream(x[:, i : i + 1]) for i in range(1, 5))]
    np.testing.assert_allclose(np.stack(sums, 1), x.cumsum(1), F32_MODEL, F32_MODEL)


def test_a_function_that_was_never_called(tmp_path):
    with pytest.raises(ValueError, match="call it with example inputs"):
        dn.compile(function).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    x = noise(2, 4, 6)
    for model in (dn.compile(function, device="reference"), doubled):
        copies = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
        for each in copies:
            np.testing.assert_equal(each(x), model(x))
