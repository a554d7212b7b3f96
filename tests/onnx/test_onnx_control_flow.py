"""If, Loop and Scan, and the sequences and optionals that go with them."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_as_oracle, floats, ints, noise, parsed, plans_made

import dnnlpy as dn

DEVICES = pytest.mark.parametrize("device", ["reference", "cpu"])
YES, NO = np.array(True), np.array(False)

ACCUMULATE = """(int64 count, bool go, float[N,4] x) => (float[N,4] y, float[?,?] rows) {
    t = Transpose(w)
    y, rows = Loop(count, go, x) <body = step (int64 i, bool c, float[N,4] h)
                                          => (bool more, float[N,4] next, float[4] row) {
        p = MatMul(h, t)
        s = Add(p, x)
        next = Tanh(s)
        row = ReduceSum<keepdims = 0>(next, zero)
        more = Less(i, last)
    }>
}"""


def accumulate():
    return parsed(ACCUMULATE, w=noise(4, 4), zero=ints(0), last=np.array(5))


@DEVICES
def test_a_loop_ends_by_its_count_or_by_its_condition(device):
    calls = [
        (np.array(count), go, noise(rows, 4))
        for count, go, rows in itertools.product((3, 0, -1, 1, 50), (YES, NO), (3, 7))
    ]
    assert_as_oracle(accumulate(), *calls[0], device=device, then=calls)


def test_a_body_is_planned_once_with_its_weights_packed(device):
    model = dn.load(accumulate(), device=device)
    with plans_made() as plans:
        for count, rows in ((6, 3), (2, 9), (4, 20)):
            model(count, True, noise(rows, 4))
    assert len(plans) == 1
    assert not any("Transpose" in repr(node.operation) for node in plans[0].graph.nodes())


def test_weights_that_a_loop_carries_unchanged_are_constants(device):
    model = parsed(
        """(int64 count, float[N,4] x) => (float[N,4] y, float[4,4] same) {
            y, same = Loop(count, , x, w) <body = step (int64 i, bool c, float[N,4] h, float[4,4] v)
                                                    => (bool c, float[N,4] n, float[4,4] u) {
                n = MatMul(h, v)
                u = Identity(v)
            }>
        }""",
        w=noise(4, 4),
    )
    with plans_made() as plans:
        assert_as_oracle(model, np.array(3), noise(3, 4), device=device)
    assert [len(plan.graph.inputs) for plan in plans] == [1]


@DEVICES
def test_a_state_that_grows_and_slices_at_the_counter(device):
    model = parsed(
        """(int64 count, float[T,3] x) => (float[?,3] y) {
            first = Slice(x, zero, one)
            y = Loop(count, , first) <body = step (int64 i, bool c, float[?,3] seen)
                                               => (bool c, float[?,3] more) {
                start = Unsqueeze(i, zero)
                end = Add(start, one)
                row = Slice(x, start, end)
                sum = ReduceSum(seen, zero)
                new = Sub(row, sum)
                more = Concat<axis = 0>(seen, new)
            }>
        }""",
        zero=ints(0),
        one=ints(1),
    )
    with plans_made() as plans:
        assert_as_oracle(model, np.array(30), noise(30, 3), device=device)
    assert device == "reference" or len(plans) <= 6


@DEVICES
def test_nested_branches_on_data_read_outer_values(device):
    model = parsed(
        """(float[N] x, int64 count) => (float[?] y) {
            total = ReduceSum<keepdims = 0>(x)
            big = Greater(total, zero)
            twice = Add(x, x)
            y = If(big) <
                then_branch = a () => (float[?] r) {
                    r = Loop(count, , twice) <body = b (int64 i, bool c, float[N] h)
                                                    => (bool c, float[N] n) {
                        top = ReduceMax<keepdims = 0>(h)
                        far = Greater(top, total)
                        n = If(far) <then_branch = c () => (float[N] s) { s = Sub(h, twice) },
                                     else_branch = d () => (float[N] s) { s = Mul(h, x) }>
                    }>
                },
                else_branch = e () => (float[?] r) { r = Concat<axis = 0>(x, twice) }>
        }""",
        zero=np.float32(0),
    )
    calls = [(sign * noise(n), np.array(4)) for n in (5, 6, 1, 9) for sign in (1, -1)]
    assert_as_oracle(model, *calls[0], device=device, then=calls)


def test_a_branch_on_an_argument_stays_in_one_program(device):
    model = parsed(
        """(float[N] x, int64 rate) => (float[N] y) {
            fast = Equal(rate, high)
            z = If(fast) <then_branch = a () => (float[N] r) { r = Neg(x) },
                          else_branch = b () => (float[N] r) { r = Abs(x) }>
            y = Relu(z)
        }""",
        high=np.array(16000),
    )
    calls = [(noise(n), np.array(rate)) for n in (5, 8) for rate in (16000, 8000, 44100)]
    with plans_made() as plans:
        assert_as_oracle(model, *calls[0], device=device, then=calls)
    assert [len(plan.planned) for plan in plans] == [1, 1]


@pytest.mark.parametrize("seed", range(12))
def test_scans_along_any_axis_in_either_direction(seed):
    rng = np.random.default_rng(seed)
    axes, out_axis = rng.integers(-3, 3, 2).tolist(), int(rng.integers(-3, 3))
    directions, backwards = rng.integers(0, 2, 2).tolist(), int(rng.integers(2))
    model = parsed(
        f"""(float[3,3] h, float[3,3,3] a, float[3,3,3] b) => (float[3,3] last, float[3,3,3] all) {{
            last, all = Scan<num_scan_inputs = 2, scan_input_axes = {axes},
                scan_input_directions = {directions}, scan_output_axes = [{out_axis}],
                scan_output_directions = [{backwards}],
                body = step (float[3,3] s, float[3,3] p, float[3,3] q)
                         => (float[3,3] n, float[3,3] o) {{
                    m = MatMul(s, p)
                    n = Tanh(m)
                    o = Sub(n, q)
                }}>(h, a, b)
        }}"""
    )
    inputs = noise(3, 3), noise(3, 3, 3), -noise(3, 3, 3)[::-1]
    assert_as_oracle(model, *inputs, device="reference" if seed > 1 else "cpu")


def test_a_scan_of_opset_8_over_unequal_lengths():
    model = parsed(
        """(int64[2] lengths, float[2,2] h, float[2,4,2] x) => (float[2,2] s, float[2,4,2] all) {
            s, all = Scan<num_scan_inputs = 1, directions = [1],
                body = step (float[2] a, float[2] b) => (float[2] n, float[2] o) {
                    n = Add(a, b)
                    o = Neg(n)
                }>(lengths, h, x)
        }""",
        opset=8,
    )
    assert_as_oracle(model, ints(2, 4), noise(2, 2), noise(2, 4, 2))


@DEVICES
def test_a_sequence_that_a_loop_fills(device):
    model = parsed(
        """(float[T,2] x) => (float[?,?] y, int64 count) {
            rows = SplitToSequence<keepdims = 0>(x)
            count = SequenceLength(rows)
            empty = SequenceEmpty()
            all = Loop(count, , empty) <body = step (int64 i, bool c, seq(float[2]) s)
                                                 => (bool c, seq(float[2]) t) {
                row = SequenceAt(rows, i)
                new = Exp(row)
                t = SequenceInsert(s, new, zero)
            }>
            y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
        }""",
        zero=np.array(0),
    )
    assert_as_oracle(model, noise(5, 2), device=device)


@pytest.mark.parametrize("kind", [np.asarray, dn.asarray])
def test_sequences_and_optionals_come_in_and_go_out_as_new_arrays(kind, on_device):
    model = dn.load(
        parsed(
            """(float[2] x, seq(float[?]) s, optional(float[2]) o)
                => (seq(float[?]) t, bool has, float[2] same) {
                t = SequenceInsert(s, x)
                has = OptionalHasElement(o)
                same = Identity(x)
            }"""
        )
    )
    x, first = kind(floats(1, 2)), floats(3)
    (a, b), has, same = model(x, [first])
    assert [np.asarray(each).tolist() for each in (a, b, has, same)] == [[3], [1, 2], False, [1, 2]]
    assert type(b) is type(same) is type(x)
    assert not np.shares_memory(a, first) and b is not x and same is not x
    assert np.asarray(model(x, [], o=x)[1])
    with pytest.raises(TypeError, match="must be a list"):
        model(x, first)


def endless(outputs="", result=""):
    return parsed(
        f"""(float[N] x) => (float[?] y {outputs}) {{
            y {result and ", all"} = Loop(, , x) <body = step (int64 i, bool c, float[N] h)
                => (bool c, float[N] n {result}) {{ n = Neg(h) }}>
        }}"""
    )


def test_ctrl_c_ends_an_endless_loop(python):
    python(f"""
        import signal, threading, numpy as np, onnx, dnnlpy as dn
        model = dn.load(onnx.load_from_string({endless().SerializeToString()!r}), device="cpu")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(2, signal.raise_signal, [signal.SIGINT]).start()
        try:
            model(np.ones(3, "f"))
        except KeyboardInterrupt:
            assert dn.softmax(np.zeros(2, "f"), device="cpu").tolist() == [0.5, 0.5]
        else:
            raise SystemExit("the loop ended")
    """)


def test_an_endless_loop_that_gathers_results_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr("dnnlpy._primitives.arrays.memory_bytes", lambda: 10**6)
    model = dn.load(endless(", float[?,?] all", ", float[N] h"), device="reference")
    with pytest.raises(MemoryError, match="Loop node"):
        model(noise(1000))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Loop(, , x) <body = g (int64 i, bool c) => (bool c, float x) {}>", "must have 3"),
        ("y = Loop(, , x) <body = g (int64 i, bool c, float h) => (bool c) {}>", "1 of 2 outputs"),
        ("y = Scan<num_scan_inputs = 2, body = g (float a) => (float a) {}>(x)", "from 1 to 1"),
        ("s = SequenceConstruct(x) y = Relu(s)", "given a sequence"),
        ("y = SequenceAt(x, i)", "may not have type|must be a sequence"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, i)", "out of range"),
    ],
)
def test_invalid_control_flow(body, message):
    model = parsed(f"(float[2] x) => (float[2] y) {{ {body} }}", i=np.array(1))
    with pytest.raises(ValueError, match=message):
        dn.load(model, device="reference")(noise(2))


def test_the_profile_and_the_graphs_cover_every_step(device):
    model = dn.load(accumulate(), device=device)
    inputs = 4, True, noise(3, 4)
    assert any("matmul" in row.operators for row in model.profile(*inputs))
    assert "matmul" in model.graphs(*inputs)["written"]
