"""Keys and filters: their text, their matching, and the key of every convolution."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tuning_requests import request_of

import dnnlpy as dn
from dnnlpy.tuning import ConvKey
from dnnlpy.tuning._choose import key_of

DESC = "ic64ih56oc64oh56kh3ph1"
KEY = f"xe_hpg dpas fwd s8:s8:s32 mb32(blocked) {DESC}"
FILTER = f"xe_hpg dpas fwd x8:x8:* mb32+(blocked) {DESC}"


def key(hardware="cpu:avx2", rest="mad fwd", types="f16:f16:f32", batch="mb8", desc=DESC):
    return ConvKey.parse(f"{hardware} {rest} {types} {batch} {desc}")


@pytest.mark.parametrize("text", [KEY, FILTER, "cpu mad bwd_w f32:*:f32 mb0+ g2ic4iw9oc4kw3"])
def test_text_round_trips(text):
    parsed = ConvKey.parse(text)
    assert str(parsed) == text
    assert parsed.desc == text.split()[-1]
    assert len({parsed, ConvKey.parse(f" {text}\r\n"), pickle.loads(pickle.dumps(parsed))}) == 1


def test_two_spellings_of_a_descriptor_are_one_key():
    assert len({key(), key(desc="ic64oc64_ih56kh3sh1ph1_iw56kw3pw1")}) == 1
    assert key() != key(desc=f"{DESC}_ndeconv")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("fwd s8:s8:s32", "fwd x8:x8:*"),
        ("fwd u8:f32:u8", "fwd x8:f32:*"),
        ("bwd_d f32:bf16:f16", "bwd_d *:x16:x16"),
        ("bwd_w f64:f64:f64", "bwd_w f64:*:f64"),
    ],
)
def test_a_filter_widens_the_types_and_the_batch(before, after):
    widened = ConvKey.parse(f"xe_hpg dpas {before} mb32(blocked) {DESC}").to_filter()
    assert str(widened) == f"xe_hpg dpas {after} mb32+(blocked) {DESC}"
    assert widened.to_filter() == widened


@pytest.mark.parametrize(
    ("other", "distance"),
    [
        (key(), 0),
        (key(batch="mb20"), 12),
        (key(types="bf16:f16:s8"), 0),
        (key(batch="mb7"), math.inf),
        (key(batch="mb8(blocked)"), math.inf),
        (key(types="f32:f16:f32"), math.inf),
        (key(hardware="cpu:avx512"), math.inf),
        (key(rest="dpas fwd"), math.inf),
        (key(rest="mad bwd_d"), math.inf),
        (key(desc="ic64ih56oc64oh56kh1ph0"), math.inf),
    ],
    ids=str,
)
def test_matching_and_distance(other, distance):
    assert key().to_filter().distance(other) == distance
    assert key().to_filter().matches(other) == (distance < math.inf)


def test_a_key_matches_only_itself():
    others = key(), key(batch="mb9"), key(batch="mb8+"), key(types="bf16:f16:f32")
    assert [key().matches(other) for other in others] == [True, False, False, False]


def test_a_filter_for_any_cpu_is_the_furthest():
    large = key(batch="mb5000000")
    assert (
        key(batch="mb1+").distance(large) < key("cpu", batch="mb5000000").distance(large) < math.inf
    )


def test_csv():
    assert dict(zip(ConvKey.csv_keys(), ConvKey.parse(KEY).csv().split(","), strict=True)) == {
        "hardware": "xe_hpg", "instruction": "dpas", "direction": "fwd", "types": "s8:s8:s32",
        "batch": "mb32(blocked)", "desc": DESC,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("xe_hpg ", "", "six fields"),
        ("xe_hpg", "xehpg", "hardware 'xehpg'"),
        ("dpas", "fma", "instruction 'fma'"),
        ("fwd", "up", "direction 'up'"),
        ("s8:s8", "s8", "source:weights:result"),
        ("s32", "s4", "type 's4'"),
        ("mb32", "mb-1", "batch 'mb-1"),
        ("mb32", "mb٣", "batch"),
        ("ic64", "mb2ic64", "no batch"),
        ("kh3", "", "kh is missing"),
    ],
)
def test_a_bad_key_is_refused_with_its_cause(old, new, cause):
    with pytest.raises(ValueError, match=cause):
        ConvKey.parse(KEY.replace(old, new))


def key_for(*arguments, **keywords):
    return key_of(*request_of(*arguments, **keywords)[:3])


def test_the_key_of_a_layer_in_each_direction():
    x, w = np.zeros((32, 64, 56, 56), np.int8), np.zeros((64, 64, 3, 3), np.int8)
    assert str(key_for("xe_hpg", dn.conv, x, w, padding=1)) == KEY
    x, w = np.zeros((2, 4, 9), np.float16), np.zeros((6, 2, 3), np.float32)
    y, options = np.zeros((2, 6, 4), np.float32), {"stride": 2, "groups": 2}
    keys = [
        key_for("cpu", dn.conv, x, w, dtype="float32", **options),
        key_for("cpu", dn.conv_backward_data, y, w, x.shape, dtype="float16", **options),
        key_for("cpu", dn.conv_transpose, y, w, **options),
        key_for("cpu", dn.conv_transpose_backward_data, x, w, y.shape, **options),
    ]
    assert list(map(str, keys)) == [
        "cpu:avx2 mad fwd f16:f32:f32 mb2(blocked) g2ic4iw9oc6ow4kw3sw2pw0",
        "cpu:avx2 mad bwd_d f16:f32:f32 mb2(blocked) g2ic4iw9oc6ow4kw3sw2pw0",
        "cpu:avx2 mad fwd f32:f32:f32 mb2(blocked) g2ic6iw4oc4ow9kw3sw2pw0_ndeconv",
        "cpu:avx2 mad bwd_d f16:f32:f16 mb2(blocked) g2ic6iw4oc4ow9kw3sw2pw0_ndeconv",
    ]


@settings(max_examples=300)
@given(st.data(), st.integers(1, 3), st.sampled_from([dn.Convolution, dn.ConvolutionTranspose]))
def test_every_convolution_has_a_key_that_round_trips(data, rank, kind):
    def ints(low, high, count=rank):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    batch, taken, given = ints(0, 2, 3)
    pairs = tuple(zip(ints(-2, 6), ints(-2, 6), strict=True))
    channels = (given, taken) if kind is dn.Convolution else (taken, given)
    try:
        found = kind(
            dn.Spec((batch, taken, *ints(0, 6)), "float32"),
            np.zeros((*channels, *ints(1, 3)), data.draw(st.sampled_from(["float32", "int64"]))),
            stride=ints(1, 3),
            dilation=ints(1, 2),
            padding=data.draw(st.sampled_from([pairs, pairs, "same"])),
            device="reference",
        ).key
    except ValueError as error:
        assume("spans" not in str(error) and "removes all" not in str(error))
        raise
    assert ConvKey.parse(str(found)) == found
    assert found.to_filter().distance(found) == 0
