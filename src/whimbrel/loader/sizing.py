"""Fits the cache pools and the context to the memory there is."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.core.step import Chunk, StepPlan
from whimbrel.layers.scope import Cache, Scope
from whimbrel.ops.backend import Backend
from whimbrel.runner import Runner

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT = 2**20  # tokens; RoPE's table for more would take gigabytes of a GPU
_SOURCE_SHARE = 0.25  # of the free memory, for what an encoder writes


def wanted_capacity(settings: EngineSettings, ops: Backend, model_context: int) -> Capacity:
    """The sizes to run with, if memory is no object."""
    context = settings.max_model_len or min(model_context, _LONGEST_DEFAULT)
    if context > model_context:
        raise SettingsError(f"max_model_len is {context}, but the model's limit is {model_context}")
    # An MLP gets the rows of all replicas.
    usual = max(ops.step_tokens // settings.dp, ops.max_num_seqs)
    step_tokens = settings.max_num_batched_tokens or max(usual, settings.max_num_seqs or 0)
    max_num_seqs = settings.max_num_seqs or min(ops.max_num_seqs, step_tokens)
    if settings.max_total_tokens is None:
        pages = max_num_seqs * -(-context // ops.page_size)
    else:
        pages = -(-settings.max_total_tokens // ops.page_size)
    context = min(context, pages * ops.page_size)
    return Capacity(context, pages + 1, ops.page_size, step_tokens, max_num_seqs)


class _Pool:
    """Caches that share their page tables."""

    def __init__(self, ops: Backend, caches: Iterable[Cache]) -> None:
        self._ops, self.caches = ops, list(caches)
        self.page_bytes: int = sum(
            cache.spec.page_elements(ops.page_size) * np.dtype(cache.spec.dtype).itemsize
            for cache in self.caches
        )

    def allocate(self, pages: int) -> None:
        for cache in self.caches:
            cache.storage = self._ops.attention.allocate_cache(cache.spec, pages)


def allocate_caches(
    settings: EngineSettings,
    scope: Scope,
    wanted: Capacity,
    tail: int,
    new_runner: Callable[[Capacity], Runner],
) -> Capacity:
    """Allocate as much of `wanted` as fits. A size that the user gave is never cut.

    A request may hold `tail` guesses beside its tokens.
    """
    ops, caches = scope.ops, scope.caches
    whole = _Pool(ops, (c for c in caches if not (c.spec.window or c.spec.source_length)))
    recent = _Pool(ops, (c for c in caches if c.spec.window))
    wanted = _allocate_sources(settings, ops, wanted, [c for c in caches if c.spec.source_length])
    wanted = replace(wanted, window=max((c.spec.window or 0 for c in caches), default=0))

    def largest_step() -> None:
        for pool in (whole, recent):
            pool.allocate(RESERVED_PAGE + 1)
        new_runner(wanted).launch(_largest_plan(wanted), {})()

    def sized(pages: int, max_num_seqs: int) -> tuple[Capacity, int]:
        """With its bytes. The windowed pool holds all that the seats could want at once."""
        each = wanted.pages_for(wanted.window + tail) + 2
        most = (
            1 + max_num_seqs * each + (1 + ops.steps_ahead) * wanted.pages_for(wanted.step_tokens)
        )
        kept = min(pages, most) if wanted.window else 0
        size = pages * whole.page_bytes + kept * recent.page_bytes
        return replace(wanted, pages=pages, recent_pages=kept, max_num_seqs=max_num_seqs), size

    def own_part(memory: int) -> int:
        """The same on every rank."""
        return scope.ranks.least(memory // scope.ranks.neighbours)

    own_part(0)  # waits until all have loaded their weights
    memory, max_num_seqs = own_part(ops.cache_memory(largest_step)), wanted.max_num_seqs
    asked = settings.max_total_tokens or settings.max_model_len or 1
    least = wanted.pages_for(asked) + 1
    if wanted.window and not settings.max_num_seqs:
        # Every seat has room for a window, so fewer of them leave more for a long context.
        for pages, fewest in (wanted.pages_for(wanted.context) + 1, max_num_seqs // 4), (least, 1):
            while max_num_seqs > max(fewest, 1) and sized(pages, max_num_seqs)[1] > memory:
                max_num_seqs //= 2
    more = range(least, max(wanted.pages, least) + 1)
    fitting = bisect_right(more, memory, key=lambda pages: sized(pages, max_num_seqs)[1])
    capacity, size = sized(more[max(fitting - 1, 0)], max_num_seqs)
    if size > memory and size > (free := own_part(ops.free_memory())):
        raise SettingsError(
            f"a cache of {asked} tokens needs {size / 2**20:.0f} MiB, but "
            f"{free / 2**20:.0f} MiB is free: lower max_total_tokens or max_model_len"
        )
    whole.allocate(capacity.pages)
    recent.allocate(capacity.recent_pages)

    tokens = (capacity.pages - 1) * ops.page_size
    logger.info("cache: %d tokens in %.0f MiB", tokens, size / 2**20)
    if tokens < wanted.context:
        logger.warning("memory limits the context to %d of %d tokens", tokens, wanted.context)
    return replace(capacity, context=min(wanted.context, tokens))


def _allocate_sources(
    settings: EngineSettings, ops: Backend, wanted: Capacity, caches: list[Cache]
) -> Capacity:
    if not caches:
        return wanted
    pool, length = _Pool(ops, caches), caches[0].spec.source_length or 0
    each, free = wanted.pages_for(length) * pool.page_bytes, ops.free_memory()
    max_num_seqs = settings.max_num_seqs or min(
        wanted.max_num_seqs, max(int(free * _SOURCE_SHARE) // each, 1)
    )
    if max_num_seqs * each > free:
        raise SettingsError(
            f"the encoder's output for {max_num_seqs} requests needs "
            f"{max_num_seqs * each / 2**20:.0f} MiB, but {free / 2**20:.0f} MiB is free: "
            "lower max_num_seqs"
        )
    pool.allocate(max_num_seqs * wanted.pages_for(length))
    # Encoding one request's source is a whole step's work.
    return replace(wanted, max_num_seqs=max_num_seqs, source_length=length, step_new_requests=1)


def _largest_plan(capacity: Capacity) -> StepPlan:
    """A step that fills the token budget and every seat, all on the reserved page."""
    request = Request(-1, [0], SamplingParams(logprobs=1, prompt_logprobs=1))
    length = min(capacity.step_tokens // capacity.max_num_seqs, capacity.context)
    pages, tokens = [RESERVED_PAGE] * capacity.pages_for(length), [0] * length
    chunks = [
        Chunk(request, req_index, 0, tokens, pages, True, tokens[1:], pages)
        for req_index in range(capacity.max_num_seqs)
    ]
    chunks[0].samples = length > 1  # or the step would only decode, and so be recorded
    return StepPlan(chunks)
