"""Integers that are computed as float64 keep their values, or the call is refused."""

import numpy as np
import pytest

import dnnlpy as dn

EXACT = [0, -(2**53), 2**53, 2**53 + 2, 2**62, -(2**63), 2**63 - 1024]


@pytest.mark.parametrize("wrap", [np.int64, list, lambda x: np.array(x, ">i8")])
def test_max_pooling_is_exact_where_float64_holds_every_value(wrap):
    assert dn.max_pool(wrap([[EXACT]]), 1, device="reference").tolist() == [[EXACT]]


@pytest.mark.parametrize("value", [2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63) + 1])
@pytest.mark.parametrize("wrap", [np.int64, list, lambda x: dn.asarray(np.int64(x))])
def test_other_values_are_refused(value, wrap, on_device):
    with pytest.raises(ValueError, match=f"x holds {value}, which float64 cannot hold"):
        dn.max_pool(wrap([[[1, value]]]), 2)


@pytest.mark.parametrize("value", [2**53 + 1, 2**64 - 1])
def test_uint64_is_not_rounded_either(value):
    with pytest.raises(ValueError, match=f"holds {value}"):
        dn.asarray(np.uint64([value]), device="reference")


def test_an_object_refuses_them_too():
    pool = dn.Pooling(np.int64([[[1, 2]]]), "max", 2, device="reference")
    with pytest.raises(ValueError, match="float64 cannot hold"):
        pool(np.int64([[[1, 2**53 + 1]]]))


def test_sums_still_round_them():
    x = np.int64([[[2**60 + 1]]])
    assert (
        dn.avg_pool(x, 1, device="reference") == dn.conv(x, [[[1]]], device="reference") == 2.0**60
    )
