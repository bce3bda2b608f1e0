"""The planning of images, under random load and with room for few features."""

import random
from dataclasses import replace

import pytest

from tests.scheduler.simulation import sizes
from whimbrel.core.cache import ImageCapacity
from whimbrel.core.request import MediaSpan, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.step import StepResult
from whimbrel.scheduler import Scheduler

ROOM = 16  # tokens of features: one large image, or two small ones


def random_request(id, rng):
    prompt, spans = [], []
    for image in rng.choices(range(6), k=rng.randrange(4)):
        prompt += [rng.randrange(2)] * rng.randrange(3)
        spans.append(MediaSpan(len(prompt), len(prompt) + 4 + 2 * image, bytes([image])))
        prompt += [9] * (4 + 2 * image)
    params = SamplingParams(max_tokens=rng.randrange(1, 20))
    return Request(id, [*prompt, 1], params, media=tuple(spans))


def check(plan, features, bidirectional):
    """Do to `features` what the runner would, and see that each chunk finds those it needs."""
    for _, span, key, share, kept in plan.encodings:
        if kept is not None:
            for evicted in features.keys() - kept:
                del features[evicted]
        assert (key in features) == (kept is None)
        features[key] = span, share
        assert sum(it.end - it.start for it, _ in features.values()) <= ROOM
    chunks = plan.chunks
    for request, start, length in zip(plan.requests, chunks.starts, chunks.lengths, strict=True):
        for span in request.media:
            if span.start < start + length and start < span.end:
                encoded, share = features[plan.image_keys[request.id, span.digest]]
                assert (encoded.digest, share) == (span.digest, 1)
                assert not bidirectional or start <= span.start < span.end <= start + length


@pytest.mark.parametrize("bidirectional", [False, True])
def test_every_request_ends_and_finds_its_features(bidirectional):
    for seed in range(16):
        rng, features, ended = random.Random(seed), {}, set()
        images = ImageCapacity(ROOM, rng.choice([0.1, 1, 3]), 0.0, bidirectional)
        capacity = replace(sizes(context=80, pages=rng.choice([21, 40, 200])), images=images)
        scheduler = Scheduler(capacity, frozenset(), prefix_cache=seed % 4 > 0)
        scheduler.prefill_limit = rng.choice([2, 16])
        for step in range(3000):
            if step < 24:
                scheduler.add(random_request(step, rng), job=rng.randrange(4))
            elif not scheduler.busy:
                break
            if rng.random() < 0.05:
                scheduler.cancel(victim := rng.randrange(min(step + 1, 24)))
                ended.add(victim)
            plan = scheduler.plan()
            assert len(plan.chunks.tokens) <= capacity.step_tokens
            check(plan, features, bidirectional)
            outputs = scheduler.retire(plan, StepResult([[2] * it for it in plan.chunks.samples]))
            ended |= {output.request_id for output in outputs if output.finish_reason}
        assert len(ended) == 24, seed
