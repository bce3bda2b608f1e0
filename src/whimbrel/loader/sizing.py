"""Fits the cache groups and the context to the memory there is."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE, CacheKind, GroupCapacity
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.core.step import Chunks, StepPlan
from whimbrel.layers.scope import Scope
from whimbrel.ops.backend import Backend
from whimbrel.runner import Runner

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT = 2**20  # tokens; RoPE's table for more would take gigabytes of a GPU
_WHOLE_PROMPT_TOKENS = 2048  # in a step: no stream waits for it, and less of it is left unfilled
_ENCODER_SHARE = 0.25  # of the free memory, for an encoder's output
_STATE_SHARE = 0.5  # of the caches' memory, for recurrent state, if keys and values want the rest
_RUNNING_SHARE = 0.75  # of the states, for running requests; snapshots also use those that idle
_SNAPSHOTS_EACH, _FEW_SNAPSHOTS = 3, 64  # enough for a request, and enough for a few requests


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
    full = GroupCapacity("full", pages + 1)
    return Capacity(context, ops.page_size, step_tokens, max_num_seqs, (full,))


def with_whole_prompts(wanted: Capacity, settings: EngineSettings, ops: Backend) -> Capacity:
    """The sizes for a model that never cuts a prompt. Only the steps in flight then hold pages."""
    budget = settings.max_num_batched_tokens or max(wanted.step_tokens, _WHOLE_PROMPT_TOKENS)
    wanted = replace(wanted, step_tokens=budget, whole_prompts=True)
    each = wanted.pages_for(wanted.largest_step) + 2 * wanted.max_num_seqs  # with partial and spare
    pages = min((1 + ops.steps_ahead) * each + 1, wanted.groups[0].pages)
    return replace(wanted, groups=(GroupCapacity("full", pages),))


class _Group:
    """The caches of one kind, which share their page tables."""

    def __init__(self, scope: Scope, kind: CacheKind) -> None:
        self._ops, self.kind = scope.ops, kind
        self.caches = [cache for cache in scope.caches if cache.spec.kind == kind]
        self.length = max((cache.spec.length for cache in self.caches), default=0)
        self.page_bytes: int = sum(
            cache.spec.page_elements(scope.ops.page_size) * np.dtype(cache.spec.dtype).itemsize
            for cache in self.caches
        )

    def sized(self, pages: int) -> GroupCapacity:
        return GroupCapacity(self.kind, pages, self.length)

    def allocate(self, pages: int) -> None:
        for cache in self.caches:
            cache.storage = self._ops.attention.allocate_cache(cache.spec, pages)


def allocate_caches(
    settings: EngineSettings,
    scope: Scope,
    wanted: Capacity,
    tail: int,
    new_runner: Callable[[Capacity], Runner],
    withheld: int,
) -> Capacity:
    """Allocate as much of `wanted` as fits. A size that the user gave is never cut.

    A request may hold `tail` draft tokens beside its own. `withheld` bytes are left free.
    """
    ops, most_pages = scope.ops, wanted.groups[0].pages
    _own_part(scope, 0)  # waits until all ranks have loaded their weights
    max_num_seqs, encoder = _allocate_encoder(settings, scope, wanted)
    full, window, state = _Group(scope, "full"), _Group(scope, "window"), _Group(scope, "state")
    by_token = [full, window] if window.caches else [full]
    states = {state: RESERVED_PAGE + 1} if state.caches else {}  # each runner allocates its own

    def sized(pages: int, max_num_seqs: int) -> tuple[Capacity, int]:
        """A capacity and its bytes. The window group holds all that requests could want at once."""
        each = wanted.pages_for(window.length + tail) + 2
        in_flight = (1 + ops.steps_ahead) * wanted.pages_for(wanted.step_tokens)
        counts = {full: pages, window: min(pages, 1 + max_num_seqs * each + in_flight)}
        counts = {group: counts[group] for group in by_token} | states
        groups = *(group.sized(count) for group, count in counts.items()), *encoder
        size = sum(count * group.page_bytes for group, count in counts.items())
        return replace(wanted, max_num_seqs=max_num_seqs, groups=groups), size

    def largest_step() -> None:
        for group in by_token:
            group.allocate(RESERVED_PAGE + 1)
        capacity, _ = sized(RESERVED_PAGE + 1, max_num_seqs)
        new_runner(capacity).launch(_largest_plan(capacity), {})()

    def allowed(memory: int) -> int:
        own = _own_part(scope, max(memory - withheld, 0))
        return min(own, settings.kv_cache_memory_bytes or own)

    memory = allowed(ops.cache_memory(largest_step))
    asked = settings.max_total_tokens or settings.max_model_len or 1
    least = wanted.pages_for(asked) + 1
    if state.caches:
        most, enough = (memory - sized(pages, max_num_seqs)[1] for pages in (least, most_pages))
        share = min(max(int(memory * _STATE_SHARE), enough), most)
        max_num_seqs, snapshots = _count_states(settings, max_num_seqs, share // state.page_bytes)
        states[state] += max_num_seqs + snapshots
    if window.caches and not settings.max_num_seqs:
        # Every request has room for a window, so fewer of them leave more for a long context.
        for pages, fewest in (wanted.pages_for(wanted.context) + 1, max_num_seqs // 4), (least, 1):
            while max_num_seqs > max(fewest, 1) and sized(pages, max_num_seqs)[1] > memory:
                max_num_seqs //= 2
    more = range(least, max(most_pages, least) + 1)
    fitting = bisect_right(more, memory, key=lambda pages: sized(pages, max_num_seqs)[1])
    capacity, size = sized(more[max(fitting - 1, 0)], max_num_seqs)
    if size > memory and size > (free := allowed(ops.free_memory())):
        what, flags = f"a cache of {asked} tokens", "max_total_tokens or max_model_len"
        if states:
            what += f" and {states[state]} recurrent states"
            flags = f"max_num_seqs, max_state_snapshots, {flags}"
        if withheld or settings.kv_cache_memory_bytes:
            flags += (
                f", or raise {'gpu_memory_utilization' if withheld else 'kv_cache_memory_bytes'}"
            )
        raise SettingsError(
            f"{what} needs {size / 2**20:.0f} MiB, but {free / 2**20:.0f} MiB is free: "
            f"lower {flags}"
        )
    for group, chosen in zip(by_token, capacity.groups, strict=False):
        group.allocate(chosen.pages)

    tokens = (capacity.groups[0].pages - 1) * ops.page_size
    logger.info("cache: %d tokens in %.0f MiB", tokens, size / 2**20)
    if states:
        counts = state.page_bytes / 2**20, max_num_seqs, snapshots
        logger.info("recurrent state: %.1f MiB each, for %d requests and %d snapshots", *counts)
    if tokens < wanted.context:
        logger.warning("memory limits the context to %d of %d tokens", tokens, wanted.context)
    return replace(capacity, context=min(wanted.context, tokens))


def _count_states(settings: EngineSettings, wanted_seqs: int, fitting: int) -> tuple[int, int]:
    """Divide room for `fitting` recurrent states into `max_num_seqs` and snapshots."""
    snapshots = settings.max_state_snapshots if settings.prefix_cache else 0
    running = int(fitting * _RUNNING_SHARE) if snapshots is None else fitting - snapshots
    max_num_seqs = settings.max_num_seqs or max(min(wanted_seqs, running), 1)
    if snapshots is None:
        useful = max(_SNAPSHOTS_EACH * max_num_seqs, _FEW_SNAPSHOTS)
        snapshots = max(min(fitting - max_num_seqs, useful), 1)
    return max_num_seqs, snapshots


def _allocate_encoder(
    settings: EngineSettings, scope: Scope, wanted: Capacity
) -> tuple[int, list[GroupCapacity]]:
    """Allocate any encoder's group, and return it after the requests that it has room for."""
    encoder = _Group(scope, "encoder")
    if not encoder.caches:
        return wanted.max_num_seqs, []
    pages = wanted.pages_for(encoder.length)
    each, free = pages * encoder.page_bytes, _own_part(scope, scope.ops.free_memory())
    fitting = max(int(free * _ENCODER_SHARE) // each, 1)
    max_num_seqs = settings.max_num_seqs or min(wanted.max_num_seqs, fitting)
    if (size := max_num_seqs * each) > free:
        raise SettingsError(
            f"the encoder's output for {max_num_seqs} requests needs {size / 2**20:.0f} MiB, "
            f"but {free / 2**20:.0f} MiB is free: lower max_num_seqs"
        )
    group = encoder.sized(RESERVED_PAGE + 1 + max_num_seqs * pages)
    encoder.allocate(group.pages)
    return max_num_seqs, [group]


def _own_part(scope: Scope, memory: int) -> int:
    """This rank's share of its host's `memory`. All ranks must call this, and get the least."""
    return scope.ranks.least(memory // scope.ranks.neighbours)


def _largest_plan(capacity: Capacity) -> StepPlan:
    """A step that fills the token budget and every request index, all on the reserved page."""
    request = Request(-1, [0], SamplingParams(logprobs=1, prompt_logprobs=1))
    count = capacity.max_num_seqs
    length = min(capacity.largest_step // count, capacity.context)
    chunks = Chunks.uniform(list(range(count)), [0] * count, [0] * (count * length))
    if length > 1:
        chunks.targets = dict.fromkeys(range(count), [0] * (length - 1))
    else:  # a step that scores nothing would be recorded
        chunks.samples[0], chunks.targets = False, {0: [0]}
    return StepPlan(chunks, [request] * count)
