"""Most tests lower to the reference: the translation is the same, and nothing is built."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from interop.torch_models import Bottleneck, UNet, normalised, randomised, resnet50
from tolerances import BF16_MODEL, F32_MODEL
from torch import nn
from torch.testing import assert_close

import dnnlpy as dn
from dnnlpy._interop import torch_backend
from dnnlpy._interop.torch_backend import openmp, piece


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def plans(monkeypatch):
    """A weak reference to each graph that is compiled, and the number of its inputs."""
    made, create = [], piece.CompiledGraph

    def record(graph, *arguments):
        compiled = create(graph, *arguments)
        made.append((weakref.ref(compiled), len(graph.inputs)))
        return compiled

    monkeypatch.setattr(piece, "CompiledGraph", record)
    return made


def compiled(model, device="reference", **settings):
    reports = []
    options = {"device": device, "report": reports.append}
    return torch.compile(model, backend="dnnlpy", options=options, **settings), reports


def assert_matches(ours, eager, tolerance=F32_MODEL):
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
    assert (report.programs, report.kept) == (1, ())
    assert "16 x convolution + batch_norm + add + relu" in str(report)


def test_unet(device):
    report = checked(randomised(UNet()), torch.randn(1, 3, 24, 32), device=device)
    assert report.lowered.count("convolution + batch_norm + relu") == 10
    assert (report.programs, report.kept) == (1, ())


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

    assert (
        checked(model, torch.randn(3, 2, 5, 6), dynamic=dynamic).lowered.count("interpolate") == 3
    )


def test_activations_and_arithmetic_are_lowered():
    w, scale, slopes = torch.randn(4, 4, 1), torch.randn(4, 1), torch.randn(4)
    tails = [
        F.relu6, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, torch.sigmoid, torch.tanh,
        torch.abs, lambda y: F.leaky_relu(y, 0.3, True), lambda y: F.elu(y, 0.5),
        lambda y: F.gelu(y, approximate="tanh"), lambda y: y.clamp(max=0.5),
        lambda y: F.prelu(y, slopes), lambda y: (scale * y - scale) / scale,
        lambda y: (y * 0.2 + 1) - 3, lambda y: F.dropout(y, training=False).relu(),
    ]  # fmt: skip
    report = checked(lambda x: [tail(F.conv1d(x, w)) for tail in tails], torch.randn(2, 4, 9))
    assert not report.kept


def test_what_cannot_be_lowered_stays_right_and_cuts_few_pieces():
    w = torch.randn(4, 4, 1)
    tails = [
        lambda y: y.cumprod(1), lambda y: F.avg_pool2d(y, 2, divisor_override=3),
        lambda y: y.sort().values, lambda y: y.diagonal(0, 1, 2), lambda y: torch.fft.fft(y).real,
        lambda y: y.long() // y.abs().add(1).long(), lambda y: y + torch.rand_like(y),
    ]  # fmt: skip

    def model(x):
        return [tail(F.conv1d(x, w)) * 2 for tail in tails]

    x = torch.randn(2, 4, 9)
    run, reports = compiled(model, fullgraph=True)
    assert_matches(seeded(run, x), seeded(model, x))
    assert reports[0].programs == 2
    assert {"cumprod", "avg_pool2d", "sort", "floor_divide", "rand_like"} <= set(reports[0].kept)


def seeded(function, *inputs):
    torch.manual_seed(1)
    return function(*inputs)


def test_pytorchs_small_operators_run_on_one_thread(monkeypatch):
    settings, threads = [], torch.get_num_threads()
    monkeypatch.setattr(openmp, "_set_threads", settings.append)
    monkeypatch.setitem(torch_backend.assemble.__globals__, "MAX_SERIAL_ELEMENTS", 10)
    checked(lambda x: (x + 1).erfc()[:5].erfc() * 2, torch.randn(6))
    assert settings == [1, threads]


def test_sizes_that_depend_on_elements_stay_in_pytorch():
    def model(x):
        return (x * 2)[x > 0].sin().sum() + x.mean()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert "sin" in checked(model, torch.randn(9)).kept


def test_errors_are_raised_as_in_eager_mode(device):
    run, _ = compiled(nn.Embedding(5, 3), device)
    for index in (5, -1):
        with pytest.raises(IndexError):
            run(torch.tensor([0, index]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: 1 + x // x)[0](torch.tensor([1, 0]))
    run, _ = compiled(torch.relu)
    run(freed := torch.ones(4))
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage does not hold"):
        run(freed)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_transformers(norm_first):
    layer = nn.TransformerEncoderLayer(
        8, 2, 12, 0.0, batch_first=True, norm_first=norm_first
    ).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    def model(x):
        masked = layer(x, src_key_padding_mask=padding)
        return masked, layer(x), *layer.self_attn(x, x, x, padding)

    assert not checked(model, torch.randn(2, 5, 8)).kept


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
    assert (report.programs, report.kept) == (1, ())
    assert report.lowered[-2:] == ("linear + batch_norm", "linear + gelu")


def test_a_new_size_costs_no_plan_no_trace_and_no_build(device, plans):
    conv, table = nn.Conv2d(3, 8, 3, padding=1), torch.randn(64, 8)

    def model(x):
        y = F.interpolate(conv(x).relu(), scale_factor=2.0)
        rows = y.mean(3).mT + table[torch.arange(y.shape[2])] / x.shape[3]
        heads = rows.unflatten(2, (2, 4)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return F.adaptive_avg_pool2d(y, (3, 5)), attended

    run, reports = compiled(model, device, dynamic=True)
    shapes = [(2, 3, 11, 14), (5, 3, 13, 17), (4, 3, 14, 13), (2, 3, 11, 14)]
    for shape in shapes:
        assert_matches(run(x := torch.randn(shape)), model(x))
    assert [(report.programs, report.kept) for report in reports] == [(1, ())]
    assert len(plans) == 1
    builds, _, disk_hits = dn.cache_info()
    assert_matches(run(x := torch.randn(6, 3, 13, 14)), model(x))
    assert dn.cache_info()[::2] == (builds, disk_hits)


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


@pytest.mark.parametrize(
    ("function", "is_bypassed"),
    [
        (lambda x: (x + 1, x.exp()), True),
        (lambda x: (x + 1, x[1:]), False),  # a view of an input
        (lambda x: (x.add_(1).exp(),), False),
        (lambda x: (torch.special.i0(x + 1),), False),  # an operator that PyTorch runs
    ],
)
def test_pytorchs_wrappers_are_skipped_only_where_they_do_nothing(function, is_bypassed):
    made, create = [], torch_backend.Bypass
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_backend, "Bypass", lambda *a: made.append(create(*a)) or made[0])
        ours, eager = torch.ones(4, 4), torch.ones(4, 4)
        assert_matches([*compiled(function)[0](ours), ours], [*function(eager), eager])
    assert (made[0].function is not None) == is_bypassed


def test_a_repeated_call_still_checks_indices_and_weights(device):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8))
    run, ids = compiled(model, device)[0], torch.arange(4)
    for _ in range(5):
        run(ids)
    assert_matches(run(ids + 3), model(ids + 3))
    with pytest.raises(IndexError):
        run(ids + 8)
    model[1].weight.data[0, 0] += 1
    assert_matches(run(ids), model(ids))


def test_weights_are_packed_once_and_results_left_alone(device, plans):
    model = randomised(Bottleneck(8, 2))
    run, _ = compiled(model, device)
    inputs = torch.randn(3, 1, 8, 4, 4)
    assert_matches([run(x) for x in inputs], [model(x) for x in inputs])
    assert [inputs for _, inputs in plans] == [1]


def test_weights_that_keep_changing_are_not_packed_until_they_rest(device, plans):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    run, _ = compiled(model, device)
    for call in range(30):
        if call < 20:
            model.weight.data = torch.randn(4, 4)
        assert_matches(run(x), model(x))
    assert [inputs for _, inputs in plans] == [1, 1, 1, 3, 1]


def test_a_kernel_of_ones_counts_exactly_even_as_an_argument(device):
    mask, ones = (torch.rand(1, 64, 16, 16) > 0.99).float(), torch.ones(64, 64, 3, 3)
    assert torch.equal(compiled(F.conv2d, device)[0](mask, ones), F.conv2d(mask, ones))


def test_no_more_threads_are_used_than_pytorch_has(device, monkeypatch):
    workers, create = [], piece.CompiledGraph
    monkeypatch.setattr(
        piece, "CompiledGraph", lambda *a: workers.append(a[3].target.compute_units) or create(*a)
    )
    run, _ = compiled(torch.relu, device)
    with dn._runtime.threads.exactly(2):
        for allowed in (3, 1):
            monkeypatch.setattr(torch, "get_num_threads", lambda allowed=allowed: allowed)
            run(torch.ones(4))
    assert workers == [2, 1]


def test_every_way_to_change_weights_is_noticed(device, plans, monkeypatch):
    monkeypatch.setattr("dnnlpy._interop.torch_backend.weights._CALLS_THAT_PAY", 0)  # always pack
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
    run, _ = compiled(model, device)
    for edit in edits:
        before = run(x)
        edit()
        assert not torch.allclose(before, model(x), atol=1e-2)
        assert_matches(run(x), model(x))
    assert [inputs for _, inputs in plans] == [1] * (len(edits) + 1)


def test_a_changed_weight_is_noticed_without_pytorchs_guards_on_modules(device):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), torch.randn(1, 3, 9, 9)
    skip = torch.compiler.skip_guard_on_all_nn_modules_unsafe
    options = {"device": device, "guard_filter_fn": skip}
    fast = torch.compile(model, backend="dnnlpy", options=options)
    assert_close(fast(x), model(x))
    model[0].weight.mul_(2)
    assert_close(fast(x), model(x))


def test_instances_share_a_graph_but_not_weights_and_free_them(device, plans):
    models, x = [randomised(Bottleneck(8, 2)) for _ in range(2)], torch.randn(1, 8, 4, 4)
    run, reports = compiled(lambda model, x: model(x), device)
    assert_matches([run(model, x) for model in models * 2], [model(x) for model in models * 2])
    assert (len(reports), len(plans)) == (1, 2)
    models.pop()
    gc.collect()
    assert [plan() is not None for plan, _ in plans] == [True, False]


def test_weights_that_are_computed_or_passed_in(device):
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))

    def model(x, w):
        return F.conv1d(conv(x), w).relu()

    run, reports = compiled(model, device)
    for x, w in zip(torch.randn(2, 1, 2, 9), torch.randn(2, 4, 3, 2), strict=True):
        conv.parametrizations.weight.original0.mul_(2)
        assert_matches(run(x, w), model(x, w))
    assert reports[0].lowered[1:] == ("convolution", "convolution + relu")


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = randomised(normalised(2, 3, 3)), torch.randn(1, 2, 4, 4)
        run, reports = compiled(model, device)
        for _ in range(2):
            assert_matches(run(x), model(x))
            model[0].weight.mul_(2)
    assert reports[0].lowered == ("convolution + batch_norm",)


def test_autocast(device):
    model, x = randomised(Bottleneck(8, 2)), torch.randn(1, 8, 5, 5).bfloat16()
    run, reports = compiled(model, device)
    with torch.autocast("cpu"):
        assert_matches(run(x), model(x), BF16_MODEL)
    assert (reports[0].programs, reports[0].kept) == (1, ())


def test_calls_from_several_threads(device):
    model = randomised(nn.Sequential(*[Bottleneck(64, 16) for _ in range(3)]))
    inputs = [x.to(memory_format=torch.channels_last) for x in torch.randn(40, 1, 64, 8, 8)]
    run = torch.no_grad()(compiled(model, device)[0])
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(run, inputs)), [model(x) for x in inputs])


def test_aot_compile_is_refused_with_a_way_out():
    run, _ = compiled(lambda x: x + 1, fullgraph=True)
    with pytest.raises(NotImplementedError, match=r"serialise.*dnnlpy\.load"):
        run.aot_compile(((torch.ones(2),), {}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devise": "cpu"}, "'devise'"),
        ({"device": "no such thing"}, "no SYCL device"),
        ({"algorithm": "quick"}, "algorithm must be"),
        ({"report": True}, "report must be"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="dnnlpy", options=options)(torch.ones(1))
