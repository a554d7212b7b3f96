import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnlpy._problems.descriptor import Descriptor, DescriptorAxis


@pytest.mark.parametrize(
    ("kind", "text", "canonical"),
    [
        ("conv", "g1mb2_ic64oc64_ih56iw56_oh56ow56_kh3kw3", "ic64ih56oc64oh56kh3ph1"),
        ("conv", "mb8ic3ih224oc64kh7sh2ph3", "mb8ic3ih224oc64oh112kh7sh2ph3"),
        ("conv", "g4ic4oc8id9kd3dd1", "g4ic4id9oc8od5kd3pd0dd1"),
        ("conv", "ic1oc1ih5kh3iw7kw1sw2", "ic1ih5iw7oc1oh3ow4kh3kw1sh1sw2ph0pw0"),
        ("conv", 'ic1oc1iw5kw1pd0sh1_n"net:a_n*2"', 'ic1iw5oc1ow5kw1pw0n"net:a_n*2"'),
        ("deconv", "ic1oc1iw4kw3sw2pw1", "ic1iw4oc1ow7kw3sw2pw1"),
        ("deconv", "ic1oc1iw4ow7kw3sw2", "ic1iw4oc1ow7kw3sw2pw1"),
        ("pool", "ic8ih9kh3dh2dw2", "ic8ih9oh3kh3ph0dh2"),
    ],
)
def test_canonical_form(kind, text, canonical):
    assert str(Descriptor.parse(text, kind)) == canonical


@pytest.mark.parametrize(
    ("text", "padding"),
    [("iw8ow4kw3sw2", (0, 1)), ("iw8ow4kw1sw2", (0, -1)), ("iw8ow5kw1", (-1, -2))],
)
def test_deduced_padding_rounds_towards_zero(text, padding):
    assert Descriptor.parse("ic1oc1" + text).padding == (padding,)


def test_batch_and_name_can_be_left_out():
    descriptor = Descriptor.parse("mb32ic64ih56oc64oh56kh3ph1nlayer")
    assert descriptor.format(batch=False) == "ic64ih56oc64oh56kh3ph1"


sizes = st.integers(1, 3)
axes = st.builds(DescriptorAxis, sizes, sizes, sizes, sizes, st.integers(-2, 2), sizes)


@settings(derandomize=True, deadline=None)
@given(st.lists(axes, min_size=1, max_size=3), st.booleans(), st.integers(0, 3), sizes)
def test_round_trip(axes, alike, batch, groups):
    axes = axes[:1] * len(axes) if alike else axes
    descriptor = Descriptor(6, 12, tuple(axes), batch, groups)
    assert Descriptor.parse(str(descriptor)) == descriptor


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ic1ih5kh3", "oc is missing"),
        ("ic1oc1ih5", "kh is missing"),
        ("ic1oc1", "spatial size"),
        ("ic1oc1ih5kh3sh0", "sh is missing or 0"),
        ("ic1oc1ih5kh3q1", "'q1' does not start"),
        ("ic1oc1ihkh3", "ih needs a whole number"),
        ("ic-1oc1ih5kh3", "ic needs a whole number"),
        ("ic1oc1kh1ih" + "9" * 5000, "at most 18 digits"),
        ("g2ic3oc4ih5kh3", "ic3 is not a multiple of g2"),
        ("ic1oc1ih2kh5", "empty output"),
        ("ic1oc1id5kd3ih5kh3", "both, or neither"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Descriptor.parse(text)
