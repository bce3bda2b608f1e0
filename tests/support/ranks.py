"""Compares a layout of ranks with a single one."""

from contextlib import closing
from unittest.mock import patch

from tests.support.engine import Answer, assert_same_answers, open_engine, random_prompt
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.distributed.overlap import Interleaver

OVERLAP = {"two_batch_overlap": True}


def busy_day(engine, crowd=24):
    """One request alone, a long prompt beside its decoding, and then a crowd that ends unevenly.

    So replicas idle, extend while others decode, and have micro-batches with one request, with a
    request in both, and with none.
    """
    shapes = {0: [(9, 30)], 3: [(150, 5)], 12: [(2 + n % 5, 6 + n % 25) for n in range(crowd)]}
    shapes[13] = [(10, 3), (80, 3), (10, 3)]
    answers, step = [], 0
    while engine.busy or step <= max(shapes):
        for length, count in shapes.get(step, ()):
            id = len(answers)
            scoring = {"logprobs": 2, "prompt_logprobs": 1 if id % 3 == 1 else None}
            params = SamplingParams(max_tokens=count, temperature=id % 2 / 2, seed=id, **scoring)
            engine.add(Request(id, random_prompt(length, id), params))
            answers.append(Answer())
        for update in engine.step():
            answers[update.request_id].take(update)
        step += 1
    return answers


def check_layout(folder, flags, layout):
    """Returns the loads of both engines."""
    crowd = 24 if "speculative" in flags or "two_batch_overlap" not in layout else 150
    flags = flags | {"max_num_seqs": 80}  # enough for decoding to be split too
    alone = open_engine(folder, **flags)
    with (
        patch.object(Interleaver, "run", autospec=True, side_effect=Interleaver.run) as split,
        closing(open_engine(folder, **flags, **layout)) as engine,
    ):
        split.reset_mock()
        assert_same_answers(busy_day(engine, crowd), busy_day(alone, crowd))
        assert split.called == ("two_batch_overlap" in layout)
        assert engine.load().pages_in_use == 0
        return alone.load(), engine.load()
