import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import dnnlpy as dn
import dnnlpy.torch as dt


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


# A function, its options and its tensors' shapes. The first four also run on the device.
CASES = [
    (dt.conv, {"stride": (2, 1), "padding": ((1, 2), 0)}, [(2, 2, 5, 4), (3, 2, 3, 2), (3,)]),
    (dt.conv_transpose, {"stride": 2, "output_padding": 1, "groups": 2}, [(1, 4, 3), (4, 3, 3), 6]),
    (dt.max_pool, {"kernel": 3, "stride": 2, "padding": 1, "ceil_mode": True}, [(1, 2, 6, 5)]),
    (
        dt.avg_pool,
        {"kernel": 3, "stride": 2, "padding": 1, "count_include_pad": False},
        [(1, 2, 6)],
    ),
    (dt.conv, {"padding": "same", "dilation": 2, "groups": 2}, [(1, 2, 3, 2, 3), (2, 1, 2, 2, 2)]),
    (dt.conv, {"padding": -1, "layout": "channels_last"}, [(1, 2, 6), (2, 2, 2)]),
    (dt.conv_transpose, {"stride": 2, "padding": "same"}, [(1, 2, 2, 3), (2, 1, 3, 3)]),
    (dt.max_pool, {"kernel": 2, "dilation": 2, "return_indices": True}, [(1, 1, 3, 4, 5)]),
    (dt.avg_pool, {"kernel": (2, 3), "padding": 3, "ceil_mode": True}, [(2, 1, 3, 4)]),
]


@pytest.mark.parametrize(("function", "options", "shapes"), CASES[:4])
def test_gradcheck_on_the_device(device, function, options, shapes):
    assert gradcheck(partial(function, **options, device=device), leaves(*shapes))


@pytest.mark.parametrize(("function", "options", "shapes"), CASES)
def test_first_and_second_derivatives(function, options, shapes):
    run = partial(function, **options, device="reference")
    assert gradcheck(run, leaves(*shapes), fast_mode=True)
    assert gradgradcheck(run, leaves(*shapes), fast_mode=True)


@pytest.mark.parametrize("name", dt.__all__)
def test_arguments_are_those_of_the_plain_functions(name):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert described(getattr(dt, name)) == described(getattr(dn, name))


@pytest.mark.parametrize(
    ("source", "result"),
    [(torch.bfloat16, None), (torch.float32, torch.float16), (torch.uint8, None)],
)
def test_mixed_types_give_each_gradient_its_tensors_type(source, result):
    x = torch.randint(5, (2, 2, 300)).to(source).requires_grad_(source.is_floating_point)
    w, bias = (torch.randint(4, s).float().requires_grad_() for s in [(3, 2, 3), (3,)])
    wanted = [t for t in (x, w, bias) if t.requires_grad]
    y = dt.conv(x, w, bias, dtype=result, device="reference")
    expected = torch.autograd.grad(F.conv1d(x.float(), w, bias).sum(), wanted)
    assert_close(torch.autograd.grad(y.sum(), wanted), expected, rtol=0, atol=0)


def test_constant_weights_may_be_any_array_and_results_may_be_edited_in_place():
    x, w = leaves((1, 2, 9), (3, 2, 3))
    y = dt.conv(x, w.detach().numpy()[..., ::-1], [1, 2, 3], device="reference").relu_()
    y = dt.max_pool(y, 2, device="reference").mul_(2)
    expected = F.max_pool1d(F.conv1d(x, w.flip(2), torch.arange(1.0, 4).double()).relu(), 2) * 2
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_a_saved_tensor_that_was_edited_is_refused():
    x, w = leaves((1, 2, 5), (3, 2, 3))
    y = dt.conv(x, w, device="reference")
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    "option",
    [
        {"post_ops": [dn.post.relu()]},
        {"quant": dn.Quant(src_scale=2)},
        {"out": torch.empty(1, 3, 3)},
        {"dtype": torch.int8},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_without_a_gradient_raise_only_where_one_is_needed(option):
    x, w = leaves((1, 2, 5), (3, 2, 3), dtype=torch.float32)
    with pytest.raises(ValueError, match=f"{next(iter(option))}.* cannot be differentiated"):
        dt.conv(x, w, **option, device="reference")
    expected = dn.conv(x, w, **option, device="reference").clone()
    with torch.no_grad():
        assert_close(dt.conv(x, w, **option, device="reference"), expected)


def test_no_gradient_is_dropped_in_silence():
    x, w = leaves((1, 2, 4), (3, 2, 3))
    with pytest.raises(ValueError, match="post_ops"):
        dt.avg_pool(x.detach(), 1, post_ops=[dn.post.add(x)])
    with pytest.raises(ValueError, match="out"):
        dt.max_pool(x.detach(), 1, out=x * 2)
    with pytest.raises(TypeError, match="x must be a tensor"):
        dt.conv(x.detach().numpy(), w)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="dual tensor"):
        dt.avg_pool(forward_ad.make_dual(x.detach(), x.detach()), 2, device="reference")


def test_they_work_inside_a_compiled_function():
    x, w = leaves((1, 2, 5), (3, 2, 3))
    run = torch.compile(lambda x: dt.conv(x.sin(), w, device="reference").sum(), backend="eager")
    expected = torch.autograd.grad(F.conv1d(x.sin(), w).sum(), (x, w))
    assert_close(torch.autograd.grad(run(x), (x, w)), expected)
