"""The cases of the LoRA ops, which `op_suite` includes."""

from itertools import accumulate

import numpy as np
import pytest

from tests.support.latent import agree, given, host, numbers
from tests.support.op_coverage import covers
from whimbrel.ops.activation import GELU_TANH
from whimbrel.ops.lora import NO_ADAPTER, LoraStack


def random_stack(ops, widths, columns, max_rank):
    """Three adapters whose parts differ in rank. What lies beyond a rank is NaN."""
    ranks = np.resize([max_rank, 0, 3, 1, max_rank - 1], (3, len(widths))).astype(np.int32)
    borders = np.array(list(accumulate(widths, initial=0)), np.int32)
    down = numbers(1, 3, len(widths), max_rank, columns) / columns**0.5
    up = numbers(2, 3, max_rank, sum(widths)) / max_rank**0.5
    for (slot, part), rank in np.ndenumerate(ranks):
        down[slot, part, rank:] = up[slot, rank:, borders[part] : borders[part + 1]] = np.nan
    arrays = down.astype(ops.dtype), up.astype(ops.dtype), ranks, borders
    return LoraStack(*map(ops.upload, arrays), widths)


def mixed_slots(tokens):
    """Slots that change from row to row, and then a long run of one."""
    slots = np.resize([0, NO_ADAPTER, 2, 1, 0], tokens).astype(np.int32)
    slots[20:] = 2
    return slots


def run_all(ops, tokens, widths, columns, max_rank):
    """The result of each op. `add` also writes to float32, as for logits."""
    slots, rows = ops.upload(mixed_slots(tokens)), sum(widths)
    x = given(ops, numbers(3, tokens, columns + 32))[:, 16:-16]
    stack = random_stack(ops, widths, columns, max_rank)
    out, logits = given(ops, numbers(4, tokens, rows)), ops.upload(numbers(4, tokens, rows))
    ops.lora.add(x, stack, slots, out)
    ops.lora.add(x, stack, slots, logits, 0.5)

    pair = random_stack(ops, widths[:1] * 2, columns, max_rank)
    gate_up = given(ops, numbers(5, tokens, 2 * widths[0]))
    gated = ops.lora.add_and_gate(x, pair, slots, gate_up, GELU_TANH)

    table = random_stack(ops, (rows,), columns, max_rank)
    ids = ops.upload(np.arange(tokens, dtype=np.int32) * 7 % rows)
    embedded = given(ops, numbers(6, tokens, columns))
    ops.lora.add_embedding(ids, table, slots, embedded, 1.5)
    return out, logits, gated, embedded


class Suite:
    @pytest.mark.parametrize(("tokens", "max_rank"), [(0, 8), (5, 18), (70, 8)])
    @covers("lora.add", "lora.add_and_gate", "lora.add_embedding")
    def test_adapters(self, ops, tokens, max_rank):
        agree(ops, lambda ops: run_all(ops, tokens, (150, 7, 64), 300, max_rank))

    @pytest.mark.parametrize("tokens", [5, 40])
    def test_an_adapter_leaves_other_rows_alone(self, ops, tokens):
        slots, before = mixed_slots(tokens), numbers(0, tokens, 48)
        x, out = numbers(1, tokens, 32), given(ops, before)
        x[slots != 0] = np.nan
        ops.lora.add(given(ops, x), random_stack(ops, (48,), 32, 8), ops.upload(slots), out)
        after, kept = host(ops, out), (slots == NO_ADAPTER) | (slots == 1)  # whose rank is 0
        assert (after[kept] == before.astype(after.dtype)[kept]).all()
        assert np.isfinite(after[slots == 0].astype(np.float32)).all()
