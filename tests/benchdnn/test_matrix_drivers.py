"""The --matmul and --ip drivers: their descriptors and options, and what `check` makes of them."""

import pytest

from dnnlpy._benchdnn.batch import Suite
from dnnlpy._benchdnn.errors import InputError
from dnnlpy._timing.workload import prepare
from dnnlpy.verify._call import FilledCall, build_call
from dnnlpy.verify._check import check
from dnnlpy.verify._fill import Filler


def only(command):
    (case,) = Suite(command.split())
    return case


@pytest.mark.parametrize(
    ("command", "shapes", "flops"),
    [
        ("--matmul 10x30:30x20", ((10, 30), (30, 20), (10, 20)), 12_000),
        ('--matmul 2x1x3x4:1x5x4x6:2x5x3x6n"a:1"', ((2, 1, 3, 4), (1, 5, 4, 6), (2, 5, 3, 6)),
         1440),
        ("--ip ic8oc3", ((2, 8, 1), (3, 8, 1), (2, 3, 1)), 96),
        ("--ip --mb=5 mb9_ic8_ih2_oc3_nfc", ((5, 8, 2, 2), (3, 8, 2, 2), (5, 3, 1, 1)), 960),
        ("--ip ic1id2ih3iw4oc1", ((2, 1, 2, 3, 4), (1, 1, 2, 3, 4), (2, 1, 1, 1, 1)), 96),
        ("--ip ic1iw4oc1", ((2, 1, 4), (1, 1, 4), (2, 1, 1)), 16),
    ],
)  # fmt: skip
def test_descriptors_are_read_and_written_back(command, shapes, flops):
    case = only(command)
    assert (case.shapes, case.flops) == (shapes, flops)
    assert Suite(case.words)[0] == case


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--matmul 3x4:5x6", "K is 4 in the source and 5"),
        ("--matmul 2x3x4:3x4x6", "must broadcast"),
        ("--matmul 3x4:4x6:3x7", "must be 3x6"),
        ("--matmul 4:4", "it must read MxK:KxN"),
        ("--matmul --strides=4x1 3x4:4x6", "SRC:WEI:DST"),
        ("--ip ic4", "oc is missing"),
        ("--ip ic4oc4kh3", "it takes the entries"),
    ],
)
def test_malformed_input_names_its_cause(command, message):
    with pytest.raises(InputError, match=message):
        Suite(command.split())


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--encoding=csr+0.99:: 3x4:4x6", "option --encoding"),
        ("--grouped=0:2:1+2 3x4:2x4x6", "option --grouped"),
        ("--attr-scales=wei:2 2x3x4:2x4x6", "another axis than the last"),
        ("--attr-scales=wei:per_ocic:f16:2x1 3x4:4x6", "scales wei:per_ocic"),
        ("--strides=::1x1 3x4:4x6", "elements overlap"),
        ("--strides=4x4x1:: 3x4:4x6", "another rank"),
    ],
)
def test_what_is_out_of_scope_is_skipped_with_its_reason(words, reason):
    outcome = check(only(f"--matmul {words}"), "reference")
    assert outcome.status == "skipped" and reason in outcome.details[0]


def test_options_reach_the_arrays():
    case = only(
        "--matmul --dt=u8:s8:f32 --wtag=acb --strides=99x9x1::50x1x7 --bia-dt=f32 --bia_mask=5 "
        "--attr-scales=wei:4 --runtime_dims_masks=3:3 2x3x4:1x4x6"
    )
    call = build_call(case, Filler(case))
    a, b = call.arguments
    assert (a.strides, b.strides[1:], call.results[0].strides) == ((99, 9, 1), (1, 4), (200, 4, 28))
    assert call.epilogue.bias.shape == (2, 1, 6)
    assert call.epilogue.quant["weight_scale"].shape == (6,)


@pytest.mark.parametrize(
    "command",
    [
        "--matmul --bia-dt=f32 --bia_mask=5 --strides=::700x40x1 --attr-post-ops=elu 2x17x9:1x9x33",
        "--matmul --dt=u8:s8:s8 --attr-scales=wei:per_oc+dst:common:3 2x17x9:2x9x33",
        "--ip --attr-post-ops=add:f32:per_oc+gelu_erf mb7ic19oc21",
        "--ip --dir=FWD_B,BWD_D,BWD_WB mb7ic19ih2oc21",
    ],
)  # fmt: skip
def test_problems_pass_and_can_be_timed(command, device):
    for case in Suite(command.split()):
        assert check(case, device) == ("passed", (), False)
        assert prepare(case, "reference").run() is not None


def test_a_write_between_the_results_is_caught(monkeypatch):
    run = FilledCall.run

    def spill(self, device, outs):
        run(self, device, outs)
        if outs[0].base is not None:
            outs[0].base[6] = 0

    monkeypatch.setattr(FilledCall, "run", spill)
    outcome = check(only("--matmul --strides=::8x1 3x4:4x6"), "reference")
    assert outcome.status == "failed" and "between the result's elements" in outcome.details[0]
