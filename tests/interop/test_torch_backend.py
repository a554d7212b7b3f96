"""Most tests lower to the reference: the graph's rewriting is the same, and nothing is built."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from interop.torch_models import Bottleneck, UNet, normalised, randomised, resnet50
from torch import nn
from torch.testing import assert_close

import dnnlpy as dn
from dnnlpy._primitives import arrays


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def packings(monkeypatch):
    """A weak reference to each convolution that is packed."""
    made, create = [], dn.Convolution.__init__

    def record(self, *arguments, **options):
        made.append(weakref.ref(self))
        create(self, *arguments, **options)

    monkeypatch.setattr(dn.Convolution, "__init__", record)
    return made


def compiled(model, device="reference", **settings):
    reports = []
    options = {"device": device, "report": reports.append}
    return torch.compile(model, backend="dnnlpy", options=options, **settings), reports


def assert_matches(ours, eager, tolerance=1e-4):
    if isinstance(eager, torch.Tensor):
        ours, eager = [ours], [eager]
    for got, expected in zip(ours, eager, strict=True):
        assert_close(got, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def checked(model, *inputs, **settings):
    """The report on a model whose compiled form agrees with it."""
    run, reports = compiled(model, fullgraph=True, **settings)
    assert_matches(run(*inputs), model(*inputs))
    (report,) = reports
    return report


def test_resnet50_is_lowered_whole(device):
    x = torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last)
    report = checked(randomised(resnet50()), x, device=device)
    assert len(report.lowered) == 56
    assert set(report.kept) <= {"view", "as_strided"}
    assert "16 x convolution + batch_norm + add + relu" in str(report)


def test_unet(device):
    report = checked(randomised(UNet()), torch.randn(1, 3, 24, 32), device=device)
    assert report.lowered.count("convolution + batch_norm + relu") == 10
    assert report.kept == ("cat", "interpolate", "cat")


@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolation_stays_one_operator(dynamic):
    conv = nn.Conv2d(2, 2, 1)

    def model(x):
        y = conv(x)
        return (
            conv(F.interpolate(conv(x)[:, :, 1:], x.shape[2:], mode="bicubic", align_corners=True)),
            F.interpolate(y, scale_factor=(1.5, 2)).view(-1),
            F.interpolate(y.flatten(2), 7, mode="linear"),
        )

    assert checked(model, torch.randn(3, 2, 5, 6), dynamic=dynamic).kept.count("interpolate") == 3


def test_activations_and_arithmetic_are_fused():
    w, scale, slopes = torch.randn(4, 4, 1), torch.randn(4, 1), torch.randn(4)
    tails = [
        F.relu6, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, torch.sigmoid, torch.tanh,
        torch.abs, lambda y: F.leaky_relu(y, 0.3, True), lambda y: F.elu(y, 0.5),
        lambda y: F.gelu(y, approximate="tanh"), lambda y: y.clamp(max=0.5),
        lambda y: F.prelu(y, slopes), lambda y: (scale * y - scale) / scale,
        lambda y: (y * 0.2 + 1) - 3, lambda y: F.dropout(y, training=False).relu(),
    ]  # fmt: skip
    report = checked(lambda x: [tail(F.conv1d(x, w)) for tail in tails], torch.randn(2, 4, 9))
    assert set(report.kept) <= {"view"}


def test_what_cannot_be_fused_stays_right():
    w, wide = torch.randn(4, 4, 1), torch.randn(3, 1, 1, 1)
    tails = [
        lambda x, y: x - y, lambda x, y: y + y, lambda x, y: torch.add(y, x, alpha=2),
        lambda x, y: y + wide, lambda x, y: y + x.double(), lambda x, y: F.selu(y),
        lambda x, y: y * y.sigmoid(), lambda x, y: y.clamp(1, -1), lambda x, y: y / 3,
        lambda x, y: F.batch_norm(y, None, None, training=True),
        lambda x, y: F.avg_pool2d(y[None], 2, divisor_override=3),
        lambda x, y: F.max_pool2d(y, 2), lambda x, y: y[None].mean((1, 2)),
    ]  # fmt: skip
    report = checked(lambda x: [tail(x, F.conv1d(x, w)) for tail in tails], torch.randn(2, 4, 9))
    assert set(report.lowered) == {"convolution"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_kind_of_layer(rank):
    def layer(name, *arguments, **options):
        return getattr(nn, f"{name}{rank}d")(*arguments, **options)

    model = nn.Sequential(
        layer("Conv", 2, 4, 2, padding="same"),
        layer("BatchNorm", 4, affine=False),
        layer("Conv", 4, 4, 3, padding=1, padding_mode="reflect", groups=4),
        layer("Conv", 4, 4, 2, padding=1, padding_mode="circular", dilation=2, bias=False),
        layer("ZeroPad", (1, 2, 0, 3, 2, 1)[: 2 * rank]),
        layer("Conv", 4, 4, 3, 2, 1),
        layer("ConvTranspose", 4, 6, 3, 2, 1, 1, groups=2),
        layer("BatchNorm", 6),
        layer("MaxPool", 3, 2, 1, ceil_mode=True),
        layer("AvgPool", 2, 1, 1, count_include_pad=False),
        layer("AdaptiveAvgPool", 4),
        layer("AdaptiveMaxPool", 2),
        nn.Flatten(),
        nn.Linear(6 * 2**rank, 6),
        nn.BatchNorm1d(6),
        nn.Unflatten(1, (2, 3)),
        nn.Linear(3, 5, bias=False),
        nn.GELU(),
    )
    report = checked(randomised(model), torch.randn(2, 2, *(7, 6, 5)[:rank]))
    assert not [name for name in report.kept if any(k in name for k in ("conv", "pool", "norm"))]
    assert report.lowered[-2:] == ("linear + batch_norm", "linear + gelu")


def test_adaptive_windows_and_dynamic_sizes(device):
    conv = nn.Conv2d(3, 8, 3, padding=1)

    def model(x):
        y = conv(x).relu()
        return F.adaptive_avg_pool2d(y, (4, 2)), y.mean((2, 3))

    run, reports = compiled(model, device, dynamic=True)
    for shape in [(2, 3, 8, 6), (5, 3, 10, 12), (2, 3, 3, 4), (2, 3, 8, 6)]:
        x = torch.randn(shape)
        assert_matches(run(x), model(x))
    assert [report.lowered for report in reports] == [
        ("convolution + relu", "adaptive_avg_pool2d", "mean")
    ]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_views_mutations_and_strides_are_eagers(layout):
    conv = nn.Conv2d(4, 4, 3, padding=1)

    def model(x):
        y = conv(x)
        x.mul_(2)
        early, part = conv(y), y[:, :2]
        y.relu_()
        part += 1
        z = torch.cat([conv(y), early], 1).sin()
        flat = z.view(2, -1) if z.is_contiguous() else z.permute(0, 2, 3, 1).view(2, -1)
        return y, part, flat, conv(x) + x.mT, F.conv2d(x, early[:, :, :2, :2].relu())

    x = torch.randn(2, 4, 5, 5).to(memory_format=layout)
    ours, theirs = x.clone(), x.clone()
    results, expected = compiled(model, fullgraph=True)[0](ours), model(theirs)
    assert_matches([*results, ours], [*expected, theirs])
    assert [y.stride() for y in results] == [y.stride() for y in expected]
    assert results[0].data_ptr() == results[1].data_ptr()


def test_weights_are_packed_once_buffers_reused_and_results_left_alone(packings, monkeypatch):
    buffers, empty = [], arrays.empty
    monkeypatch.setattr(arrays, "empty", lambda *a, **k: buffers.append(k) or empty(*a, **k))
    model = randomised(nn.Sequential(*[Bottleneck(8, 2) for _ in range(4)]))
    run, _ = compiled(model)
    inputs = torch.randn(3, 1, 8, 5, 5)
    assert_matches([run(x) for x in inputs], [model(x) for x in inputs])
    assert len(packings) == 12
    assert [buffer["layout"] for buffer in buffers] == ["channels_last"] * 3


def test_every_way_to_change_weights_is_noticed(packings):
    model = randomised(normalised(48, 48, 3))
    (conv, norm), x = model, torch.randn(2, 48, 3, 3)

    def step(**options):
        with torch.enable_grad():
            model(x).square().sum().backward()
        torch.optim.Adam(model.parameters(), lr=0.1, **options).step()

    edits = [
        lambda: conv.weight[7, 5, 1, 1].add_(9),
        lambda: conv.weight.data.mul_(2),
        lambda: norm.bias.data[17].add_(9),
        lambda: norm.running_var.numpy().fill(3),
        lambda: setattr(conv.weight, "data", torch.randn_like(conv.weight)),
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn_like(conv.weight))),
        lambda: model.load_state_dict(randomised(normalised(48, 48, 3)).state_dict()),
        lambda: model.load_state_dict(randomised(normalised(48, 48, 3)).state_dict(), assign=True),
        lambda: (model.train()(x), model.eval()),
        lambda: model.share_memory()[0].weight.data.neg_(),
        lambda: setattr(norm, "eps", 0.5),
        step,
        lambda: step(fused=True),
    ]
    run, _ = compiled(model)
    for edit in edits:
        before = run(x)
        edit()
        assert not torch.allclose(before, model(x), atol=1e-2)
        assert_matches(run(x), model(x))
    assert len(packings) == len(edits) + 1


def test_instances_share_a_graph_but_not_weights_and_free_them(packings):
    models, x = [randomised(Bottleneck(8, 2)) for _ in range(2)], torch.randn(1, 8, 4, 4)
    run, reports = compiled(lambda model, x: model(x))
    assert_matches([run(model, x) for model in models * 2], [model(x) for model in models * 2])
    assert (len(reports), len(packings)) == (1, 6)
    models.pop()
    gc.collect()
    assert [packed() is not None for packed in packings] == [True] * 3 + [False] * 3


def test_weights_that_are_computed_or_passed_in(packings):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))

    def model(x, w):
        return F.conv1d(conv(x), w).relu()

    run, reports = compiled(model)
    for x, w in zip(torch.randn(2, 1, 2, 9), torch.randn(2, 4, 3, 2), strict=True):
        conv.parametrizations.weight.original0.mul_(2)
        assert_matches(run(x, w), model(x, w))
    assert reports[0].lowered == ("convolution", "convolution + relu")
    assert not packings


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = randomised(normalised(2, 3, 3)), torch.randn(1, 2, 4, 4)
        run, reports = compiled(model)
        for _ in range(2):
            assert_matches(run(x), model(x))
            model[0].weight.mul_(2)
    assert reports[0].lowered == ("convolution + batch_norm",)


def test_autocast(packings):
    model, x = randomised(Bottleneck(8, 2)), torch.randn(1, 8, 5, 5).bfloat16()
    run, reports = compiled(model)
    with torch.autocast("cpu"):
        assert_matches(run(x), model(x), 2e-2)
    assert (reports[0].kept, len(packings)) == ((), 3)


def test_calls_from_several_threads(device):
    model = randomised(nn.Sequential(*[Bottleneck(64, 16) for _ in range(3)]))
    inputs = [x.to(memory_format=torch.channels_last) for x in torch.randn(40, 1, 64, 8, 8)]
    run = torch.no_grad()(compiled(model, device)[0])
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(run, inputs)), [model(x) for x in inputs])


@pytest.mark.parametrize(
    ("training", "layout"), [(True, torch.contiguous_format), (False, torch.channels_last)]
)
def test_gradients_and_statistics(training, layout):
    model = nn.Sequential(
        Bottleneck(3, 2), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 3, 2, groups=2), nn.ReLU(),
        nn.Upsample(8), nn.AvgPool2d(2, padding=1), nn.AdaptiveAvgPool2d(3), nn.Flatten(),
        nn.Linear(36, 3),
    )  # fmt: skip
    model = randomised(model).train(training).to(memory_format=layout)
    twin = copy.deepcopy(model)
    run, reports = compiled(model, fullgraph=True)
    for x in torch.randn(2, 4, 3, 6, 6):
        found = []
        for call, module in ((run, model), (twin, twin)):
            leaf = x.clone(memory_format=layout).requires_grad_()
            with torch.enable_grad():
                call(leaf).square().sum().backward()
            found.append([leaf.grad, *(p.grad for p in module.parameters()), *module.buffers()])
            torch.optim.SGD(module.parameters(), 0.01).step()
        assert_close(*found, rtol=1e-3, atol=1e-4)
    assert [report.kind for report in reports] == ["forward", "backward"]
    ours = {"convolution_backward", "max_pool2d_with_indices_backward", "avg_pool2d_backward"}
    assert ours <= set(reports[1].lowered)
    assert not [name for report in reports for name in report.kept if "conv" in name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devise": "cpu"}, "'devise'"),
        ({"device": "no such thing"}, "no SYCL device"),
        ({"algorithm": "fast"}, "algorithm must be"),
        ({"report": True}, "report must be"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="dnnlpy", options=options)(torch.ones(1))
