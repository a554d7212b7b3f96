import numpy as np
import pytest

from dnnlpy._benchdnn.batch import Suite
from dnnlpy.verify import PoolConfig, density
from dnnlpy.verify._call import build_call
from dnnlpy.verify._fill import Filler

CONFIGS = "f32 s32 f16 bf16 s8 u8 s8u8 u8s8 s8f32 f32s8 u8f32 f32u8 s8f16 f16s8 u8f16 f16u8"


@pytest.mark.parametrize(
    ("types", "n_acc", "expected"),
    [
        (("f32", "f32", "f32"), 2048, 1),
        (("f32", "f32", "f32"), 2049, 1 / 2),
        (("bf16", "bf16", "bf16"), 576, 1 / 72),
        (("f16", "f16", "f16"), 576, 1 / 3),
        (("u8", "s8", "s8"), 9, 1 / 3),
        (("s8", "s8", "s32"), 10**6, 1),
        (("f32", "f32", "s8"), 9, 1 / 9),
    ],
)
def test_density(types, n_acc, expected):
    assert density(*types, n_acc) == expected


@pytest.mark.parametrize("arguments", [("s32", "s8", "s8", 1), ("s8", "s8", "s8", 0)])
def test_density_refuses(arguments):
    with pytest.raises(ValueError, match="it must be"):
        density(*arguments)


@pytest.mark.parametrize("name", CONFIGS.split())
def test_pool_configurations_round_trip(name):
    assert str(PoolConfig.parse(name.upper())) == name


def test_pool_fills_and_tolerances():
    found = [(c.fill, c.tolerance) for c in map(PoolConfig.parse, ("bf16", "s8f32", "f32u8"))]
    assert found == [((-32, 32), 5e-2), ((-128, 127), 5e-7), ((-2048, 2048), 0)]
    with pytest.raises(ValueError, match="f32f32"):
        PoolConfig.parse("f32f32")


def test_only_the_source_is_sparse_and_only_when_checking():
    (case,) = Suite(["--conv", "--dt=bf16", "--stag=abx", "--wtag=axb", "ic32oc8ih40kh2"])
    src, weights = build_call(case, Filler(case)).arguments
    assert np.count_nonzero(src) / src.size == pytest.approx(1 / 16, rel=0.1)
    assert np.count_nonzero(weights) / weights.size > 0.9
    assert (src.min(), src.max(), weights.min(), weights.max()) == (-4, 4, -8, 8)
    assert src.flags.c_contiguous
    assert weights.strides[1] == weights.itemsize
    dense = build_call(case, Filler(case, dense=True)).arguments[0]
    assert np.count_nonzero(dense) / dense.size > 0.8


def test_arrays_lie_in_the_order_of_their_tags():
    words = "--conv --stag=bacd --wtag=hwio --dtag=abdc --attr-post-ops=add:f32:15:dcba"
    (case,) = Suite([*words.split(), "ic3oc4ih6kh2"])
    call = build_call(case, Filler(case))
    arrays = (*call.arguments, *call.results, *call.epilogue.post_ops[0].operands)
    orders = [np.argsort(array.strides)[::-1].tolist() for array in arrays]
    assert orders == [[1, 0, 2, 3], [2, 3, 1, 0], [0, 1, 3, 2], [3, 2, 1, 0]]


@pytest.mark.parametrize("halvings", [0, 2, 5])
@pytest.mark.parametrize("types", ["f32", "f16", "bf16", "f32:f32:s8"])
def test_weights_never_look_like_a_counting_kernel(types, halvings):
    (case,) = Suite(["--conv", f"--dt={types}", "ic32oc32ih4kh3"])
    weights = build_call(case, Filler(case, halvings=halvings)).arguments[1]
    assert weights.max() > 1
