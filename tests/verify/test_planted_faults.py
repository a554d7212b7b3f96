"""`check` against stand-ins for a device: the reference, with faults planted in it."""

import numpy as np
import pytest

import dnnlpy as dn
from dnnlpy._benchdnn.batch import Suite
from dnnlpy._problems.errors import NoFloat64Error
from dnnlpy.verify._check import check

CONV = "ic17oc19ih6kh3ph1"
PROBLEMS = {
    f"--conv {CONV}": "conv",
    f"--conv --dt=bf16 --attr-post-ops=gelu_erf {CONV}": "conv",
    f"--conv --dt=u8:s8:u8 --attr-zero-points=src:per_dim_1 {CONV}": "conv",
    "--conv --alg=auto --dt=f16 ic32oc32ih6kh3ph1": "conv",
    f"--conv --dir=BWD_D --dt=f16 {CONV}": "conv_backward_data",
    f"--deconv --dir=BWD_WB {CONV}sh2": "conv_transpose_backward_weights",
    "--pool --dt=s8 ic5ih7kh3": "max_pool",
    "--pool --alg=avg_np ic5ih7kh3ph1": "avg_pool",
    "--pool --alg=avg_p --dir=BWD_D ic5ih7kh3ph1": "avg_pool_backward",
    "--brgemm --bs=3 --batch-kind=offs --ld=40:40:40 --beta=1 7x17:17x19": "brgemm",
}


@pytest.fixture
def outcome(monkeypatch):
    """Checks a problem on `stand_in(run, out, *arguments, **keywords)`."""

    def outcome(problem, function, stand_in):
        real = getattr(dn, function)

        def planted(*arguments, device, out, **keywords):
            def run(*arguments, **keywords):
                return real(*arguments, device="reference", **{"out": out, **keywords})

            if device == "reference":
                return run(*arguments, **keywords)
            return stand_in(run, out[0] if isinstance(out, tuple) else out, *arguments, **keywords)

        monkeypatch.setattr(dn, function, planted)
        (case,) = Suite(problem.split())
        return check(case, "stand-in")

    return outcome


def faithful(run, out, *arguments, **keywords):
    run(*arguments, **keywords)


def one_element_off_by_one(run, out, *arguments, **keywords):
    run(*arguments, **keywords)
    out[np.unravel_index(np.abs(out.astype(float)).argmin(), out.shape)] += 1


def shifted_by_one(run, out, *arguments, **keywords):
    run(*arguments, **keywords)
    out[...] = np.roll(out, 1, axis=-1)


def tail_not_stored(run, out, *arguments, **keywords):
    old = out[:, -1].copy()
    run(*arguments, **keywords)
    out[:, -1] = old


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_faithful_device_passes(outcome, problem):
    assert outcome(problem, PROBLEMS[problem], faithful) == ("passed", (), False)


@pytest.mark.parametrize("fault", [one_element_off_by_one, shifted_by_one, tail_not_stored])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_faults_in_the_result(outcome, problem, fault):
    assert outcome(problem, PROBLEMS[problem], fault).status == "failed"


@pytest.mark.parametrize("types", ["f32", "bf16", "f16", "s8", "u8:s8:s32", "f32:f32:s8"])
def test_a_tail_dropped_from_the_sum(outcome, types):
    def drop(run, out, x, w, **keywords):
        run(x[:, :-1], w[:, :-1], **keywords)

    assert outcome(f"--conv --dt={types} {CONV}", "conv", drop).status == "failed"


def truncate_to_bfloat16(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("options", "rounding"),
    [
        ("--dt=s8 --attr-scales=src:common:0.5", lambda y: np.floor(y + 0.5)),
        ("--dt=s8 --attr-scales=src:common:0.3", np.trunc),
        ("--dt=bf16 --attr-post-ops=linear:1.3:0.1", truncate_to_bfloat16),
        ("--dt=bf16 --attr-post-ops=swish:0.1", truncate_to_bfloat16),
    ],
)
def test_wrong_rounding(outcome, options, rounding):
    def misround(run, out, *arguments, **keywords):
        out[...] = rounding(run(*arguments, out=None, dtype=np.float32, **keywords))

    assert outcome(f"--conv {options} {CONV}", "conv", misround).status == "failed"


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--attr-post-ops=linear:2:1+mul:f32+sum:0.5", "failed"),
        ("--attr-post-ops=tanh", "passed"),
        ("--attr-post-ops=log", "passed"),
        ("--attr-scales=dst:common:3", "passed"),
        ("--alg=auto", "passed"),
    ],
)
def test_the_last_place_is_free_only_where_the_arithmetic_is_inexact(outcome, options, status):
    def nudge(run, out, *arguments, **keywords):
        run(*arguments, **keywords)
        np.nextafter(out, np.inf, out=out, where=np.isfinite(out) & (out != 0))

    assert outcome(f"--conv {options} ic32oc32ih4kh1", "conv", nudge).status == status


def test_float32_arithmetic_may_fall_on_either_side_of_a_tie(outcome):
    def in_float32(run, out, *arguments, post_ops, **keywords):
        sums = run(*arguments, out=None, dtype=np.float32, **keywords)
        out[...] = np.rint(sums * np.float32(0.1))
        assert (out != run(*arguments, out=out.copy(), post_ops=post_ops, **keywords)).any()

    problem = f"--conv --dt=s8 --attr-post-ops=linear:0.1 {CONV}"
    assert outcome(problem, "conv", in_float32).status == "passed"


def test_a_failure_lists_the_first_wrong_elements(outcome):
    def spoil(run, out, *arguments, **keywords):
        run(*arguments, **keywords)
        out[1, 2] = np.nan

    details = outcome("--brgemm 2x3:3x4", "brgemm", spoil).details
    assert details[0] == "result: 1 of 8 elements are wrong"
    assert details[1].startswith("[1, 2] is nan, expected ")


def test_writing_between_rows(outcome):
    def overrun(run, out, *arguments, **keywords):
        run(*arguments, **keywords)
        out.base[0, 4] = 0

    assert outcome("--brgemm --ld=::8 2x3:3x4", "brgemm", overrun).status == "failed"


@pytest.mark.parametrize(("algorithm", "status"), [("wino", "skipped"), ("direct", "failed")])
def test_only_winograd_may_be_refused(outcome, algorithm, status):
    def refuse(*arguments, **keywords):
        raise ValueError("no")

    assert outcome(f"--conv --alg={algorithm} {CONV}", "conv", refuse).status == status


def test_a_saturated_result_is_filled_again(outcome):
    def look(run, out, x, kernel, **keywords):
        run(x, kernel, **keywords)
        assert out.max() < 127

    assert outcome("--pool --dt=f32:s8 ic8ih9kh4", "max_pool", look) == ("passed", (), False)


def test_a_result_that_stays_constant_is_weak(outcome):
    problem = f"--conv --attr-post-ops=clip:2:2 {CONV}"
    assert outcome(problem, "conv", faithful) == ("passed", (), True)


def test_a_device_without_float64_skips_and_any_other_device_error_fails(outcome):
    def raising(error):
        def stand_in(*arguments, **keywords):
            raise error

        return outcome(f"--conv --dt=f64 {CONV}", "conv", stand_in).status

    assert raising(NoFloat64Error()) == "skipped"
    assert raising(dn.DeviceError()) == "failed"
