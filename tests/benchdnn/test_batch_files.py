import pytest

from dnnlpy._benchdnn import batch
from dnnlpy._benchdnn.batch import Suite
from dnnlpy._benchdnn.errors import InputError
from dnnlpy._benchdnn.values import OperandEntry, PostOpEntry

A, B = "ic1iw3oc1ow3kw1pw0", "ic2ih5oc2oh5kh3ph1"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)


def lines(command):
    return [" ".join(case.words[1:]) for case in Suite(command.split())]


def only(command):
    (case,) = Suite(command.split())
    return case


def test_lists_multiply_and_an_empty_entry_is_the_default():
    assert lines(f"--conv --mb=0,7 --attr-post-ops=,relu {A}") == [
        A,
        f"mb7{A}",
        f"--attr-post-ops=relu {A}",
        f"--attr-post-ops=relu mb7{A}",
    ]


def test_options_carry_into_and_out_of_nested_files(tmp_path):
    (tmp_path / "set").mkdir()
    write("set/outer", f"--batch=inner {B}")
    write("set/inner", f"{A}\n--dt=f16")
    assert lines(f"--conv --dt=bf16 --batch=set/outer {A} --reset {A}") == [
        f"--dt=bf16 {A}",
        f"--dt=f16 {B}",
        f"--dt=f16 {A}",
        A,
    ]


def test_match_sees_the_canonical_problem_until_reset():
    command = f"--conv --dt=f16,s8 --match=.*s8.*kh3ph1 {A} ic2oc2_ih5oh5_kh3 --reset {A}"
    assert lines(command) == [f"--dt=s8 {B}", A]


CLEAN = f"# title\n--dt=f16, \\\n  # why\n  bf16,\\\nf32 # note\n--mb=3 \\\n{A}\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n\xa0"),
    ],
)
def test_comments_continued_lines_and_ways_of_saving(text):
    write("file", text)
    assert lines("--conv --batch=file") == [f"--dt={t} mb3{A}" for t in ("f16", "bf16", "f32")]


def test_values():
    case = only(
        "--conv --dir=fwd_i --cfg=u8s8bf16 --bia_dt=s32 --stag=nhwc --dtag=abcd --alg=WINO "
        "--attr-fpmath=bf16,tf32 --attr-scales=src:host_scalar:0.5+wei:per_oc "
        "--attr-zero-points=dst:common:-3 "
        f"--attr-post-ops=sum:1e+1:2+eltwise_relu:0.5:0:4+binary_mul:s8:3:abx {B}"
    )
    assert (case.direction, case.algorithm, case.bias_type) == ("FWD_I", "winograd", "s32")
    assert case.types == ("u8", "s8", "bf16")
    assert case.orders == ((0, 2, 3, 1), (0, 1, 2, 3), (0, 1, 2, 3))
    assert case.scales == {"src_scale": 0.5, "weight_scale": None}
    assert case.zero_points == {"dst_zero_point": -3}
    assert case.post_ops == (
        PostOpEntry("sum", (10, 2)),
        PostOpEntry("relu", (0.5,)),
        PostOpEntry("linear", (4, 0)),
        PostOpEntry("mul", operands=(OperandEntry("s8", 3, "abx"),)),
    )
    assert not case.unsupported


def test_a_common_scale_or_zero_point_needs_no_value():
    case = only(f"--conv --attr-scales=src:common+wei:0 --attr-zero-points=dst:common {A}")
    assert case.scales == {"src_scale": 1, "weight_scale": 1}
    assert case.zero_points == {"dst_zero_point": 0}


@pytest.mark.parametrize(
    ("command", "orders"),
    [
        (f"--conv {B}", "0231 0123 0231"),
        (f"--conv --stag=acb --wtag=ba --dtag=abc {B}", "0231 1230 0123"),
        (f"--conv --stag=acb --wtag=cba --dtag=bca {A}", "021 210 120"),
        (f"--conv --stag=chwn --wtag=hwio --dtag=abdc {B}", "1230 2310 0132"),
        (f"--conv --dtag=bax --wtag=xba {B}", "1023 2310 1023"),
        (f"--conv --wtag=hwigo g2{B}", "0231 2310 0231"),
        (f"--conv --wtag=abdec g2{B}", "0231 0231 0231"),
        (f"--conv --wtag=gohwi g2{B}", "0231 0231 0231"),
        (f"--conv --wtag=goihw g2{B}", "0231 0123 0231"),
        ("--pool --tag=cdba ic2ih4kh2", "2310 2310"),
        ("--brgemm --stag=abx --wtag=ba --dtag=ba 2x3:3x4", "012 021 10"),
        ("--brgemm --stag=acb --wtag=bac --dtag=acb 2x3:3x4", "021 102 10"),
        ("--brgemm --stag=ab --wtag=axb --dtag=abc 2x3:3x4", "012 012 01"),
    ],
)
def test_a_tag_orders_the_axes(command, orders):
    case = only(command)
    assert not case.unsupported
    assert " ".join("".join(map(str, order)) for order in case.orders) == orders


@pytest.mark.parametrize(
    ("command", "flops", "size"),
    [
        ("--conv g2mb3ic4oc6iw7kw3", 2 * 3 * 5 * 6 * 2 * 3, 4 * (84 + 36 + 90)),
        ("--deconv mb1ic4oc6iw7kw3sw2", 2 * 7 * 4 * 6 * 3, 4 * (28 + 72 + 90)),
        ("--pool --cfg=S8F16 mb1ic2iw4kw2sw2", 0, 8 + 2 * 4),
        ("--brgemm --bs=2 --dt=u8:s8:f32 3x4:4x5", 2 * 2 * 3 * 4 * 5, 24 + 40 + 4 * 15),
    ],
)
def test_work(command, flops, size):
    assert (only(command).flops, only(command).bytes) == (flops, size)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--dt=f8_e4m3", "type f8_e4m3"),
        ("--stag=aBx16b", "tag aBx16b"),
        ("--stag=nChw8c", "tag nChw8c"),
        ("--wtag=OIhw16i16o", "tag OIhw16i16o"),
        ("--attr-post-ops=relu+dw:k3s1p1", "depthwise"),
        ("--attr-post-ops=sum:1:0:s8", "another type"),
        ("--attr-scales=wei:per_ocic", "per_ocic"),
        ("--attr-dropout=0.5", "--attr-dropout"),
        ("--strides=9x1x1::", "--strides"),
        ("--dir=BWD_D --attr-post-ops=relu", "backward"),
    ],
)
def test_what_is_outside_the_scope_has_a_reason(options, reason):
    unsupported, plain = Suite(f"--conv {options} {A} --reset {A}".split())
    assert reason in unsupported.unsupported
    assert not plain.unsupported


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dt=f33", "'f33' is not one of"),
        ("--dt=f32:f32", "1 type or 3"),
        ("--dt", "needs a value"),
        ("--dirr=FWD_B", "did you mean --dir"),
        ("--mb=-1", "not an integer"),
        ("--stag=banana", "not a tag"),
        ("--attr-post-ops=rleu", "not a post-op"),
        ("--attr-post-ops=relu:1e99", "not a finite"),
        ("--attr-post-ops=add", "operand's type"),
        ("--attr-scales=src", "needs a policy"),
        ("--lrn", "unknown driver '--lrn'"),
        ("--covn", "unknown driver .* did you mean --conv"),
        ("--engine=tpu", "cpu or gpu"),
        ("--engine=cpu --engine=gpu", "one device"),
        ("--match=(", "not a regular expression"),
        ("--batch=absent", "cannot read batch file absent"),
        ("ic1oc1", "spatial size"),
        (A + "n\x1b[2J", "does not print"),
        ("--brgemm 2x3:4x5", "K is 3"),
        ("--pool --cfg=bf16s8", "bf16s8"),
    ],
)
def test_a_malformed_line_gets_file_line_and_cause(line, cause):
    write("outer", "--batch=inner")
    write("inner", f"# title\r\n{A}\r\n\r\n{line}\r\n")
    with pytest.raises(InputError, match=f"^inner:4: .*{cause}"):
        lines("--conv --batch=outer")


def test_utf16_is_refused_by_name(tmp_path):
    (tmp_path / "file").write_text(A, encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        lines("--conv --batch=file")


def test_a_file_that_includes_itself(tmp_path):
    write("first", "--batch=second")
    write("second", "\n--batch=link")
    (tmp_path / "link").symlink_to("first")
    with pytest.raises(InputError, match=r"second:2: .* includes itself"):
        lines("--conv --batch=first")


def test_nesting_limit():
    for level in range(batch.MAX_NESTING):
        write(f"{level}", f"--batch={level + 1}")
    write(f"{batch.MAX_NESTING}", A)
    assert lines("--conv --batch=1") == [A]
    with pytest.raises(InputError, match="levels of nested"):
        lines("--conv --batch=0")


def test_includes_that_multiply_are_refused():
    for level in range(20):
        write(f"{level}", f"--batch={level + 1} " * 10)
    write("20", "")
    with pytest.raises(InputError, match="batch files included"):
        lines("--conv --batch=0")


def test_a_huge_product_is_sampled_without_expanding_it_and_a_larger_one_refused():
    values = ",".join(map(str, range(1, 201)))
    words = ["--brgemm", f"--bs={values}", f"--alpha={values}", f"--beta={values}", "1x1:1x1"]
    suite = Suite(words)
    assert len(suite) == 200**3
    assert len({case.words for case in suite.sample(20)}) == 20
    assert suite.sample(20) == suite.sample(20) != suite.sample(20, seed=1)
    with pytest.raises(InputError, match="limit of 10,000,000 problems"):
        Suite([*words, "2x2:2x2"])
