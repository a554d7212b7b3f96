"""Stages of one kernel keep their buffers and arguments apart."""

from dnnlpy.ir import _dsl as ir


def scale_row(k, at):
    row = k.buffer("row", ir.Scalar.F32)
    k.store(row, at, ir.load(row, at) * k.argument("factor", ir.Scalar.F32))


def test_two_stages_share_a_loop_and_no_argument():
    k = ir.Builder("pair")
    with k.loop("i", k.argument("length")) as i:
        scale_row(k.scope("first"), i)
        scale_row(k.scope("second"), i)
        scale_row(k.scope("first"), i)
    kernel = k.finish()
    assert [buffer.name for buffer in kernel.buffers] == ["first_row", "second_row"]
    values = {"length": 4} | ir.scoped("first", {"factor": 2}) | ir.scoped("second", {"factor": 3})
    assert [var.name for var in kernel.scalars] == list(values)
    (loop,) = kernel.body.body
    assert [store.buffer.name for store in loop.body.body] == [
        "first_row",
        "second_row",
        "first_row",
    ]
