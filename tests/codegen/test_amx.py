"""AMX: its kernels in emulation, the instructions that they compile to, and its first-use check."""

import re
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from placement import assert_same, normal, placed, whole_numbers

import dnnlpy as dn
from benchmarks import amx_rates
from dnnlpy._runtime import amx, machine, threads
from dnnlpy.verify import _amx_trial

TYPES = pytest.mark.parametrize("types", [(bfloat16, bfloat16), ("uint8", "int8")], ids=str)


@pytest.fixture
def _tiles(monkeypatch):
    monkeypatch.setenv("DNNLPY_CPU_ISA", "amx")


def check(kind, x, w, **options):
    op = kind(x, w, device="cpu", **options)
    assert op.path.startswith("cpu:amx") and re.search(r"dn_amx_dot_\w+\(tile_state", op.source)
    assert_same(op(x), kind(x, w, device="reference", **options)(x))


@pytest.mark.slow
@TYPES
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
@pytest.mark.parametrize("channels", [3, 8])
def test_first_layers(_tiles, types, layout, channels):
    x = placed(whole_numbers((2, channels, 19, 21), types[0]), layout)
    w = whole_numbers((24, channels, 7, 7), types[1], seed=1)
    check(dn.Convolution, x, w, stride=2, padding=3, algorithm="direct")


def test_a_transposed_layer_in_groups_and_planes(_tiles):
    x = placed(whole_numbers((1, 80, 21), "uint8", most=255))
    w = whole_numbers((80, 24, 4), "int8", most=127)
    check(dn.ConvolutionTranspose, x, w, stride=3, groups=2, quant=dn.Quant(src_zero_point=7))


@pytest.mark.slow
def test_a_product_of_two_transposed_matrices(_tiles):
    a, b = (placed(whole_numbers((2, *shape), bfloat16)).mT for shape in ((75, 37), (50, 75)))
    assert_same(dn.matmul(a, b, device="cpu"), dn.matmul(a, b, device="reference"))


@pytest.mark.slow
def test_a_sum_of_many_rounds_does_not_stall(_tiles):
    a = np.full((70, 2, 2048), 2**-12, bfloat16)
    a[:32] = 2**8  # after these, a round adds half a unit in the last place
    b = np.ones((70, 2048, 16), bfloat16)
    total = dn.brgemm(a, b, dtype="float32", device="cpu")
    assert np.all(np.abs(total - (2**24 + 38 / 2)) <= 2)


@pytest.mark.parametrize("scale", [3.0, 0.1, 1e-30, 1e30])
def test_a_scale_divides_exactly(_tiles, scale):
    """The bias puts the results on both sides of every tie, and past float32's range."""
    ties = ((np.arange(-128, 128) + 0.5) * scale).astype("f")
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    bias = np.concatenate([ties, *near, np.float32([3e38, -3e38, np.inf, 1e-44])])
    a, b = np.zeros((2, 64), "uint8"), np.zeros((64, len(bias)), "int8")
    op = dn.Matmul(a, b, bias, quant=dn.Quant(dst_scale=scale), dtype="int8", device="cpu")
    with np.errstate(over="ignore"):
        expected = np.rint(bias / np.float32(scale)).clip(-128, 127).astype("int8")
    assert "inverse_scale" in op.source
    assert_same(op(a)[1], expected)


def test_bits_depend_on_no_layout_threads_or_neighbour(_tiles):
    x = normal((2, 40, 37), bfloat16)
    x[1, 0, 20] = np.nan
    w = normal((64, 40, 3), bfloat16, seed=1)
    first = dn.conv(placed(x, "channels_last"), w, algorithm="direct", device="cpu")
    assert np.isnan(first.astype("f")).sum() == 3 * 64
    with threads.exactly(32):
        assert_same(dn.conv(x, w, algorithm="direct", device="cpu"), first)


@pytest.mark.slow
def test_many_cores_take_halves_of_panels(_tiles):
    x = placed(normal((1, 512, 5, 5), bfloat16), "channels_last")
    op = dn.Convolution(
        x, normal((72, 512, 3, 3), bfloat16), padding=1, algorithm="direct", device="cpu"
    )
    whole = op(x)
    with threads.exactly(32):
        assert_same(op(x), whole)
        assert op.jobs == 5


def test_sizes_stay_free(_tiles):
    w, b = whole_numbers((48, 64, 3, 3), bfloat16), whole_numbers((48, 40), bfloat16, most=1)

    def layers(x):
        return dn.conv(x, w, padding=1, algorithm="direct").transpose(0, 2, 3, 1) @ b

    model = dn.compile(layers, device="cpu")
    classes = []
    for batch, height, width in [(2, 9, 10), (3, 11, 12), (2, 10, 13), (3, 12, 9), (2, 13, 11)]:
        x = placed(whole_numbers((batch, 64, height, width), bfloat16, most=1), "channels_last")
        assert_same(model(x), dn.compile(layers, device="reference")(x))
        classes.append(len(model._main.plans))
    assert classes[1] == classes[-1]


def _error(y, exact):
    return np.sqrt(np.mean((y - exact) ** 2) / np.mean(exact**2))


def _pointwise(x, w, algorithm):
    op = dn.Convolution(x, w, algorithm=algorithm, device="cpu")
    exact = dn.conv(x.astype("d"), w.astype("d"), device="reference")
    return op.path.rpartition(":")[2], op(x), exact


@pytest.mark.parametrize(
    "powers", [(0, 0), (-135, 100), (100, -135), (-70, -70), (120, -4), (60, 58)]
)
def test_six_products_are_as_accurate_as_float32(_tiles, powers):
    x = placed(np.ldexp(normal((1, 256, 12, 12)), powers[0]), "channels_last")
    w = np.ldexp(normal((256, 256, 1, 1), seed=1), powers[1])
    (plain_path, plain, exact), (path, y, _) = (_pointwise(x, w, a) for a in ("direct", "auto"))
    assert (plain_path, path) == ("direct", "direct_bf16x6")
    assert _error(y, exact) <= _error(plain, exact)


@pytest.mark.parametrize(("algorithm", "products", "bits"), [("auto", 6, 21), ("fast", 3, 16)])
def test_parts_keep_infinities_and_nans_to_their_own_sums(_tiles, algorithm, products, bits):
    x = placed(normal((1, 256, 12, 12)), "channels_last")
    w = normal((256, 256, 1, 1), seed=1) / 8
    path, clean, exact = _pointwise(x, w, algorithm)
    assert path == f"direct_bf16x{products}" and _error(clean, exact) < 2.0**-bits
    x[0, 5, 0, :4] = np.inf, -np.inf, np.nan, np.finfo("f").max
    w[7, 9] = -np.inf
    _, y, exact = _pointwise(x, w, algorithm)
    assert_same(y[..., 0, :4], exact[..., 0, :4].astype("f"))
    assert_same(y[:, 7], exact[:, 7].astype("f"))
    assert_same(y[:, 8:, 1:], clean[:, 8:, 1:])


@pytest.mark.parametrize(
    ("rows", "algorithm", "path"),
    [(144, "auto", "brgemm_bf16x6"), (144, "direct", "brgemm"), (12, "auto", "brgemm")],
)
def test_a_model_splits_float32_only_where_it_may_and_gains(_tiles, rows, algorithm, path):
    w = normal((256, 256))
    model = dn.compile(lambda a: a @ w, algorithm=algorithm, device="cpu")
    assert [row.path.rpartition(":")[2] for row in model.profile(normal((rows, 256)))] == [path]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", bfloat16])
def test_a_chain_gives_the_bits_of_its_layers(_tiles, dtype):
    shapes = (144, 64, 1, 1), (144, 1, 3, 3), (112, 144, 1, 1)
    weights = [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def block(y):
        for w in weights:
            y = dn.conv(y, w, padding=w.shape[-1] // 2, groups=y.shape[1] // w.shape[1])
        return y

    x = placed(normal((1, 64, 56, 56), dtype), "channels_last")
    model = dn.compile(block, device="cpu")
    with threads.exactly(1):
        assert "chain3" in model.profile(x)[0].path
        assert_same(model(x), block(x))


@pytest.mark.parametrize("feature", amx.CHECKS)
def test_the_trial_passes_in_emulation(_tiles, feature):
    assert not list(_amx_trial.faults("cpu", feature))


@pytest.mark.slow
def test_the_rates_are_printed(_tiles):
    lines = amx_rates.rates(pixels=160, streamed=32, budget=0.01)
    assert len(lines) == 5 and "nan" not in "".join(lines)


@pytest.mark.parametrize(
    ("types", "instruction"), [("--dt=bf16", "tdpbf16ps"), ("--dt=u8:s8:u8", "tdpbusd")]
)
def test_built_for_sapphire_rapids_it_has_its_habits(disassembly, tmp_path, types, instruction):
    emit = ["emit", "--arch=cpu", "--isa=amx", "--conv", types, "ic64ih14oc64oh14kh3ph1"]
    source = subprocess.check_output([sys.executable, "-m", "dnnlpy", *emit])
    (tmp_path / "kernels.cl").write_bytes(source)
    script = f"""
        import pathlib, dnnlpy as dn
        from dnnlpy._runtime import compiler
        folder = pathlib.Path(r"{tmp_path}")
        device = dn.empty(1, "f", device="cpu").device
        binary = compiler._compile(device, (folder / "kernels.cl").read_text(), "-DDN_X86")
    """
    listing = disassembly(script, CL_CONFIG_CPU_TARGET_ARCH="sapphirerapids")
    sums = re.findall(rf"{instruction} +%tmm\d,%tmm\d,%tmm(\d)", listing)
    assert set(sums) == set("0123")
    assert all(
        name in listing for name in ("ldtilecfg", "tileloaddt1", "prefetcht1", "tilerelease")
    )


@pytest.fixture
def claims_amx(monkeypatch, tmp_path):
    """A CPU that says it has AMX. Gives a function that sets what the child process does."""
    monkeypatch.setenv("DNNLPY_CACHE_DIR", str(tmp_path))
    flags = machine.cpu_features() + " amx_tile amx_bf16 amx_int8"
    monkeypatch.setattr(machine, "cpu_features", lambda: flags)
    monkeypatch.setattr(amx, "_ask_for_permission", str)
    amx.is_usable.cache_clear()
    yield lambda code: monkeypatch.setattr(amx, "_CHILD", ("-c", code))
    amx.is_usable.cache_clear()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os.kill(os.getpid(), 4)", "crashed with signal 4"),
        ("raise SystemExit('conv differs')", "failed: conv differs"),
        ("pass", "failed: no reason"),
    ],
)
def test_a_failed_check_warns_and_is_kept(claims_amx, code, reason):
    device = dn.empty(1, "f", device="cpu").device
    for child in (code, "print('passed')"):
        claims_amx(child)
        amx.is_usable.cache_clear()
        with pytest.warns(RuntimeWarning, match=f"takes AVX-512 .* because its check {reason}"):
            assert not amx.is_usable(device)


def test_a_check_that_passes_turns_amx_on(claims_amx):
    claims_amx("print('passed')")
    device = dn.empty(1, "f", device="cpu").device
    assert amx.is_usable(device)
