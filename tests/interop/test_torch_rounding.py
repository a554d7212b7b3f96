"""Where PyTorch's operators round, wrap around and overflow. Eager mode gives the right values."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_torch_operators import Recorder, lowered
from tolerances import F32_FUNCTION, F32_SUM

import dnnlpy as dn
from dnnlpy._runtime import discovery

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["cpu", "gen9"])
def family(request, monkeypatch):
    """Kernels are written for the CPU, and for a GPU that has no float64."""
    monkeypatch.setenv("DNNLPY_ARCH", request.param)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_as_eager(function, *inputs, device="reference", rtol=0):
    """Every operator of the table that the function calls must be lowered, and agree."""
    with Recorder() as recorder:
        function(*inputs)
    assert recorder.calls
    for call in recorder.calls:
        pair = lowered(call, discovery.resolve(device))
        assert pair, f"{call[0]} is not lowered"
        torch.testing.assert_close(
            *pair, rtol=rtol, atol=0, equal_nan=True, msg=f"{call[0]}: {{}}".format
        )


def compiled(function, device, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="dnnlpy", options={"device": device}, **options)


BINARY = [
    torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.remainder, torch.fmod, torch.eq,
    torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.floor_divide,
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: torch.div(x, y, rounding_mode="floor"),
]  # fmt: skip


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("number", [math.sqrt(0.5), -math.pi / 200, 2051, 70001])
def test_a_single_operand_of_a_half_is_rounded_where_eager_mode_rounds_it(dtype, number):
    x = torch.cat([normal(127) * 20, torch.tensor([number])]).to(dtype)
    singles = [number, torch.tensor(number), torch.tensor(number, dtype=torch.float64)]
    singles += [torch.tensor([number])] * isinstance(number, int)
    for single in singles:
        for function in BINARY:
            assert_as_eager(function, x, single)
        for function in (torch.add, torch.sub, torch.mul, torch.div):
            assert_as_eager(function, single, x)


WITH_A_PARAMETER = {
    "alpha": lambda x, y, p: (torch.add(x, y, alpha=p), torch.sub(x, y, alpha=p)),
    "addcmul": lambda x, y, p: (x.addcmul(y, y, value=p), x.addcdiv(y, x, value=p)),
    "lerp": lambda x, y, p: (x.lerp(y, p), x.lerp(y, torch.tensor(p))),
    "pow": lambda x, y, p: ((x.abs() * 64) ** p, p ** (x * 4)),
    "clamp": lambda x, y, p: (x.clamp(-p, p), x.clamp_min(p), x.clamp_max(torch.tensor(p))),
    "slopes": lambda x, y, p: (F.leaky_relu(x, p), F.elu(x, p), F.celu(x, p), F.softplus(x, p)),
    "thresholds": lambda x, y, p: (F.threshold(x, p, 4), F.threshold(x, -p, 4), x.clip(-p, p)),
    "gradients": lambda x, y, p: (
        aten.threshold_backward(y, x, p),
        aten.hardtanh_backward(y, x, -p, p),
        aten.leaky_relu_backward(y, x, p, False),
        aten.native_dropout_backward(y, x > 0, p),
    ),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WITH_A_PARAMETER)
def test_a_parameter_of_a_half_is_rounded_where_eager_mode_rounds_it(dtype, name):
    x, y = torch.cat([normal(126), torch.tensor([0.7, -0.7])]).to(dtype), normal(128, seed=1)
    assert_as_eager(WITH_A_PARAMETER[name], x, y.to(dtype), 0.7)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("number", [300, -3, 70001, 2**40 + 5])
def test_an_integer_operand_wraps_around(dtype, number):
    x = torch.arange(-128, 128).to(dtype)
    for function in (*BINARY, torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor):
        assert_as_eager(function, x, number)


def test_a_negative_parameter_of_unsigned_bytes_wraps_around():
    x = torch.tensor([1, 200], dtype=torch.uint8)
    assert_as_eager(lambda: (x.clamp(max=-100), x.masked_fill(x > 1, -1), x.add(x, alpha=-2)))


@pytest.mark.parametrize(
    "function", [lambda x: x // 256, lambda x: x % 512, lambda x: x.clamp(0, 300), lambda x: x**300]
)
def test_a_number_that_eager_mode_refuses_is_refused(function):
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError|without overflow"):
        compiled(function, "reference")(torch.ones(3, dtype=torch.uint8))


def test_a_dynamic_size_wraps_around(device):
    def function(x):
        n = x.shape[0]
        return x + n, x * n, n - x, x < n, x // n, x & n, x.masked_fill(x > 3, 5 - n % 100)

    fast = compiled(function, device, dynamic=True)
    for length in (5, 310):
        x = torch.arange(length).to(torch.uint8)
        torch.testing.assert_close(fast(x), function(x))


def test_a_float_that_changes_between_calls_is_rounded_as_a_number_is(device):
    """From its second value on, Dynamo passes it as a tensor of rank 0."""

    def function(x, number):
        return x * number, number * x, x / number, x + number, x - number

    x, fast = (normal(64) / 8).half(), compiled(function, device)
    for number in (2.0, 0.7, 1e5):
        torch.testing.assert_close(fast(x, number), function(x, number), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.bool])
def test_integer_reductions_wrap_around(dtype):
    def reductions(x):
        for name in ("sum", "prod", "cumsum")[: 2 if dtype == torch.bool else 3]:
            getattr(x, name)(1, dtype=dtype)
        return x.sum(dtype=dtype), x.prod(dtype=dtype)

    x = torch.randint(2**31, (3, 9), generator=torch.Generator().manual_seed(0)) | 1
    assert_as_eager(reductions, x)
    assert_as_eager(reductions, x.to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_only_a_mean_keeps_its_elements_unrounded(dtype):
    def reductions(x):
        return x.mean(dtype=dtype), x.mean(1, dtype=dtype), x.sum(1, dtype=dtype)

    assert_as_eager(reductions, torch.tensor([[100000, 0, 0, 0], [4097, -4096, 0, 0]]))
    assert_as_eager(reductions, torch.tensor([[1e5, 0, 0, 0], [1.0001, -1, 0, 0]]))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_deviation_whose_square_float32_cannot_hold(device, scale):
    def deviations(x, long):
        return x.std(0), torch.std_mean(x, 1, correction=0), long.std(), x[:, :1].norm(dim=1)

    inputs = ((normal(*shape) + 3) * scale for shape in ((25, 6), (200_000,)))
    assert_as_eager(deviations, *inputs, device=device, rtol=F32_FUNCTION)


@pytest.mark.usefixtures("family")
def test_a_deviation_along_axes_that_are_not_adjacent(device):
    x = normal(5, 3, 7, 2, 9) + 100
    assert_as_eager(lambda: x.std((0, 2, 4)), device=device, rtol=F32_SUM)


def test_the_deviation_of_a_fused_expression(device):
    def function(x):
        return (x * 3 + 1e30).std(1) * 2

    x = normal(9, 37) * 1e30
    torch.testing.assert_close(compiled(function, device)(x), function(x))


@pytest.mark.parametrize(
    ("dtype", "base", "exponents"),
    [
        (torch.float32, 2, range(-149, 128)),
        (torch.float32, 10, range(-37, 39)),
        (torch.float64, 2, range(-1074, 1024)),
        (torch.float64, 10, range(-307, 309)),
    ],
)
def test_a_logarithm_is_whole_at_each_power_of_its_base(device, dtype, base, exponents):
    powers = [math.ldexp(1, n) if base == 2 else float(f"1e{n}") for n in exponents]
    others = [0, -1, math.inf, math.nan, *normal(500).mul(3).exp().tolist()]
    x, log = torch.tensor(powers + others, dtype=dtype), getattr(torch, f"log{base}")
    for place in (device, "reference"):
        y = compiled(log, place)(x)
        assert y[: len(powers)].tolist() == list(exponents)
        tolerance = 3 * torch.finfo(dtype).eps
        torch.testing.assert_close(y, log(x), rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.usefixtures("family")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_pooling_points_at_the_last_nan_and_the_first_of_equal_numbers(device, layout):
    def pooled(x):
        y, _ = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return y.backward(torch.ones_like(y)), F.max_pool3d(x[None], 2, return_indices=True)

    x = normal(2, 9, 7, 40).round().masked_fill(normal(2, 9, 7, 40, seed=1) > 1, math.nan)
    for place in (device, "reference"):
        with torch.enable_grad():
            assert_as_eager(pooled, x.clone(memory_format=layout).requires_grad_(), device=place)


@pytest.mark.usefixtures("family")
def test_the_function_max_pool_points_at_the_first_nan(device):
    x = torch.tensor([[[1, math.nan, 2, math.nan]]]).numpy()
    for place in (device, "reference"):
        assert dn.max_pool(x, 4, return_indices=True, device=place)[1].item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize(("alpha", "beta"), [(0, 1), (0, 2), (0, 0), (2, 0)])
def test_a_factor_of_0_hides_nans_where_it_does_in_eager_mode(dtype, size, alpha, beta):
    def products(c, a):
        c.addmm(a, a, alpha=alpha, beta=beta)
        c[0].addmm(a, a, alpha=alpha, beta=beta)
        c[0].addmv(a, a[0], alpha=alpha, beta=beta)
        c.baddbmm(a.repeat(2, 1, 1), a.repeat(2, 1, 1), alpha=alpha, beta=beta)

    c, a = (torch.full((size, size), 1 if f else math.nan, dtype=dtype) for f in (beta, alpha))
    assert_as_eager(products, c, a)
