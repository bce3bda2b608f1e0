import pytest

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.core.step import Chunks
from whimbrel.runner.microbatch import MicroBatchBuffer, choose_cut


@pytest.mark.parametrize(
    ("lengths", "may_divide", "expected"),
    [
        ((30, 20, 50), True, [[(7, 30), (7, 20)], [(7, 50)]]),
        ((10, 80, 10), True, [[(7, 10), (7, 40)], [(47, 40), (7, 10)]]),
        ((1,), True, [[], [(7, 1)]]),
        ((4, 4, 4), False, [[(7, 4)], [(7, 4), (7, 4)]]),
        ((), False, [[], []]),
    ],
)
def test_the_cached_and_new_tokens_of_each_micro_batch(lengths, may_divide, expected):
    chunks = Chunks([0] * len(lengths), [7] * len(lengths), list(lengths))
    cut = choose_cut(lengths, may_divide=may_divide)
    micro_batches = MicroBatchBuffer(ReferenceBackend(), 3).fill(chunks, cut, [None] * 2)
    for micro_batch, spans in zip(micro_batches, expected, strict=True):
        assert list(micro_batch.spans) == spans
        assert micro_batch.key_lengths.tolist() == list(map(sum, spans))
        assert micro_batch.query_starts[-1] == micro_batch.tokens.stop - micro_batch.tokens.start
