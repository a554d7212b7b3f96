"""The kernel of attention: two products on the microkernel, around a running softmax.

A job is one panel of queries, which lie along the lanes. So the softmax needs no work across
lanes, and the keys and values are the microkernel's rows, which need no packing. A vector of the
panel that holds no query is left out of all the work.
"""

from ....ir import _dsl as ir
from ..._recipe import kernel_writer
from ..matrix.registers import TileRegisters
from ..shared import jobs
from .attention_operands import AttentionVariant, Head
from .attention_padding import Padding
from .attention_panel import QueryPanel


@kernel_writer
def kernel(variant: AttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention")
    worker = jobs.worker(k)
    keeps_all = ir.unequal(k.argument("keeps_all"), 0)
    staged_head = k.mutable("staged_head", -1)
    kept_from, kept_keys = k.mutable("kept_from", 0), k.mutable("kept_keys", 0)
    padding = Padding(k, variant)
    registers = TileRegisters(k) if variant.tile.matrix or variant.value_tile.matrix else None

    def add_blocks(stage: QueryPanel) -> None:
        head, first = stage.head, stage.first
        block = k.argument("block")
        next_key = k.mutable("next_key", head.sight.start(first) // block * block)
        if variant.rules.has_window:  # the staged blocks must stay one unbroken run
            with k.when(next_key < kept_from):
                k.assign(kept_keys, 0)
            with k.when(next_key >= kept_keys):
                k.assign(kept_from, next_key)
        end = k.mutable("end", padding.start)
        with k.repeat_while(next_key < ir.minimum(end, stage.key_end)):
            first_key = k.let("first_key", next_key)
            count = k.let("count", ir.minimum(block, end - first_key))
            k.assign(next_key, first_key + count)
            slot = k.let("slot", ir.select(keeps_all, first_key, 0))
            with k.when(first_key >= kept_keys):
                stage.stage_keys_and_values(first_key, count, slot)
                k.assign(kept_keys, ir.select(keeps_all, next_key, 0))
            seen = k.let("seen", ir.minimum(count, stage.key_end - first_key))
            stage.add_block(first_key, seen, slot)
            if variant.mask and variant.rules.are_plain:
                with k.when(ir.equal(next_key, end) & (end < stage.key_end)):
                    has_weight = padding.has_weight(stage.largest, stage.queries)
                    k.assign(end, ir.select(has_weight, k.argument("key_count"), end))

    with jobs.each_job(k, worker) as job:
        number, panel = jobs.unflatten(k, job, (0, k.argument("panels")))
        head = Head(k, variant, worker, number)
        with k.when(ir.unequal(staged_head, number)):
            k.assign(staged_head, number)
            k.assign(kept_keys, 0)
            padding.find(head)
        first = k.let("first", panel * variant.tile.width)
        if variant.mask and variant.rules.are_plain:
            # If the keys that it has skipped may have some weight after all, it starts again.
            limit = k.mutable("limit", padding.start_for(head, first, variant.mask))
            is_open = k.mutable("is_open", ir.TRUE)
            with k.repeat_while(is_open):
                add_blocks(stage := QueryPanel(k, variant, head, first, registers, limit))
                k.assign(is_open, limit < k.argument("key_count"))
                with k.when(is_open):
                    k.assign(is_open, padding.has_weight(stage.largest, stage.queries))
                    k.assign(limit, k.argument("key_count"))
                with k.when(~is_open):
                    stage.finish()
        else:
            add_blocks(stage := QueryPanel(k, variant, head, first, registers, head.sight.keys))
            stage.finish()
    if registers:
        registers.release()
    return jobs.finish(k, variant.tile.lanes, min(variant.tile.rows, 8) + 3, registers is not None)
