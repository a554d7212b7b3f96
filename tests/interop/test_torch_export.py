"""`dn.load` of `torch.export`'s programs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from interop.torch_models import normalised, randomised
from tolerances import F32_FUNCTION, F32_MODEL
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import dnnlpy as dn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = normalised(3, 8, 3)
        self.head = nn.Linear(8, 5)

    def forward(self, image, shift):
        y = F.interpolate(self.stem(image).relu_(), scale_factor=2.0, mode="bilinear")
        rows = y.flatten(2).mT[:, None]
        rows = F.scaled_dot_product_attention(rows, rows, rows)[:, 0].to(torch.float32)
        return self.head(rows.mean(1)) + shift, y / image.shape[2]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_file_with_dynamic_sizes(tmp_path, device):
    network, batch = randomised(Network()), Dim("batch", max=8)
    dynamic = {"image": {0: batch, 2: 2 * Dim("half", max=64)}, "shift": {0: batch}}
    program = export(network, (torch.randn(2, 3, 6, 5), torch.randn(2, 5)), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "network.pt2")
    model = dn.load(tmp_path / "network.pt2", device=device)
    assert list(model.inputs) == ["image", "shift"]
    assert model.inputs["image"].shape[1::2] == (3, 5)
    for n, height in ((1, 4), (3, 10)):
        image, shift = torch.randn(n, 3, height, 5), torch.randn(n, 5)
        assert_close(
            model(image, shift=shift), network(image, shift), rtol=F32_MODEL, atol=F32_MODEL
        )
    for n, height, m in ((2, 5, 2), (2, 4, 3), (9, 4, 9)):
        with pytest.raises(ValueError, match="the program"):
            model(torch.zeros(n, 3, height, 5), torch.zeros(m, 5))


def test_a_model_keeps_its_own_weights():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    model, expected = dn.load(export(layer, (x,)), device="reference"), layer(x).detach().numpy()
    layer.weight.data.zero_()
    np.testing.assert_allclose(model(x.numpy()), expected, atol=F32_FUNCTION)


def test_what_tracing_assumed_of_a_size_is_checked():
    branching = Function(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    program = export(branching, (torch.ones(6),), dynamic_shapes=[[Dim.AUTO]])
    model = dn.load(program, device="reference")
    assert_close(model(torch.ones(9)), torch.full([9], 2.0))
    with pytest.raises(ValueError, match="the program"):
        model(torch.ones(7))


def test_all_that_is_unsupported_is_listed():
    module = Function(lambda x: x.add_(1).sort().values.lgamma().lgamma())
    with pytest.raises(dn.UnsupportedError, match=r"(?s)1 x aten.sort.*2 x aten.lgamma.*a write"):
        dn.load(export(module, (torch.ones(3),)))
