"""Runs one step: eagerly, or by replaying a recording of its size."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.request import TokenLogprobs
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, StepResult
from whimbrel.layers.scope import Scope
from whimbrel.models import Model
from whimbrel.ops.batch import whole_request
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.runner.adapter_slots import AdapterSlots
from whimbrel.runner.dp_sync import DpSync
from whimbrel.runner.graph_runner import PLAIN_DECODE, WITH_PROMPTS, GraphRunner
from whimbrel.runner.images import ImageRunner, Vision
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.microbatch import Overlapped
from whimbrel.runner.page_tables import PageTables
from whimbrel.runner.sampling_states import SamplingStates
from whimbrel.runner.scores import Scores, answer_logits, assign_logprobs, score
from whimbrel.runner.states import StatePages
from whimbrel.runner.timestamps import timestamp_masks

_SCORED_ROWS = 128  # at a time, which bounds the memory for prompt logits
_LEAST_SPLIT = 64  # tokens; fewer cannot make up for reading the weights twice


class _Outputs(NamedTuple):
    logits: Tensor  # [samples, vocab]
    tokens: Tensor  # [samples]
    scored: Tensor  # [targets, hidden]
    targets: Tensor  # [targets]
    req_indices: Tensor  # [samples]
    positions: Tensor  # [samples]
    reported: Tensor  # [samples, vocab]: the logits that logprobs are taken from


class Runner:
    """Launches the steps that the scheduler plans, and collects their results."""

    def __init__(
        self,
        model: Model,
        scope: Scope,
        capacity: Capacity,
        vocab_size: int,
        vision: Vision | None = None,
        processed_logprobs: bool = False,
    ) -> None:
        ops, ranks = scope.ops, scope.ranks
        self._ops, self._capacity = ops, capacity
        self._processed_logprobs = processed_logprobs
        self.replica = ranks.replica
        self.model = Overlapped(model, ops, ranks.interleave) if ranks.interleave else model
        dp_sync = DpSync(ranks, max(_LEAST_SPLIT, ops.free_rows)) if ranks.replicas > 1 else None
        # Latent attention chooses its kernel for each prompt, by lengths that a recording lacks.
        self._records_prompts = not any(cache.spec.is_latent for cache in scope.caches)
        self.page_tables = PageTables(ops, capacity)
        self.images = ImageRunner(vision, self.page_tables) if vision else None
        self.state_pages = StatePages(ops, scope.caches, capacity)
        self.adapters = AdapterSlots(ops, scope.adapters, capacity)
        self.graphs = GraphRunner(
            ops, capacity, scope.tables, self.page_tables, dp_sync, self._forward, self.adapters
        )
        self.sampling_states = SamplingStates(ops, capacity.max_num_seqs, vocab_size)

    def launch(self, plan: StepPlan, masks: Mapping[int, Array]) -> Callable[[], StepResult]:
        """Start the step. The returned function waits for its result.

        `masks` holds the tokens allowed next, for each constrained request in the plan, by its id.
        """
        self.page_tables.apply(plan)
        self.state_pages.apply(plan)
        for new_request in plan.new_requests:
            self.sampling_states.assign(new_request, constrained=new_request.request.id in masks)
        self.sampling_states.allow(plan, masks)

        for kind, group in plan.groups.items():
            for req_index, encoder_input in group.to_encode:
                self._encode(kind, req_index, encoder_input)
        outputs = self._run(plan)

        if narrower := timestamp_masks(self._ops, plan, masks, outputs.logits):
            # A draw depends only on its seed and position, so the other rows keep their tokens.
            self.sampling_states.allow(plan, narrower)
            again = self.sample(outputs.logits, outputs.req_indices, outputs.positions)
            outputs = outputs._replace(tokens=again)
        tokens = self._ops.read(outputs.tokens)
        logprobs = self._score_samples(plan, outputs)
        scores = self._score_prompts(plan, outputs)
        answers = answer_logits(self._ops, plan, outputs.logits)
        return lambda: _collect(plan, tokens().tolist(), logprobs(), scores, answers())

    def sample(self, logits: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
        """Sample int32 `[rows]` from logits `[rows, vocab]`. The replica's rank 0 decides."""
        state = self.sampling_states.state
        tokens = self._ops.sampling.sample(logits, req_indices, positions, state)
        self.replica.broadcast(tokens)
        if self._ops.steps_ahead:
            self.replica.broadcast(state.last_tokens)
        return tokens

    def _encode(self, kind: CacheKind, req_index: int, encoder_input: bytes) -> None:
        """Run the encoder, and store its output in the request's pages of that group."""
        (length,) = (group.length for group in self._capacity.groups if group.kind == kind)
        pages = self.page_tables[kind].row(req_index).tolist()
        batch = whole_request(self._ops.upload, pages, self._capacity.page_size, length)
        self.model.encode(np.frombuffer(encoder_input, np.float32), batch)

    def _run(self, plan: StepPlan) -> _Outputs:
        chunks = plan.chunks
        if plan.image_keys and (images := self.images):
            return self.graphs.run(
                chunks, lambda inputs: self._forward(images.attach(plan, inputs))
            )
        decoding = len(chunks.tokens) == sum(chunks.samples) and not chunks.targets
        if decoding and (size := self.graphs.padded_size(len(chunks))):
            return self.graphs.replay(self.graphs.pad(chunks, size), self._forward, PLAIN_DECODE)
        if self._records_prompts and (padded := self.graphs.pad_prompts(chunks)):
            outputs = self.graphs.replay(padded, self._forward, WITH_PROMPTS)
            padding = sum(padded.samples) - sum(chunks.samples)
            return _Outputs(*(rows[padding:] for rows in outputs))
        return self.graphs.run(chunks, self._forward)

    def _forward(self, inputs: Inputs) -> _Outputs:
        ops, state, samples = self._ops, self.sampling_states.state, inputs.sample_indices.shape[0]
        ops.sampling.fill_pending(inputs.batch.tokens, inputs.decode_indices, state)
        with self.adapters.applied():
            hidden = self.model(inputs.batch)
        with self.adapters.applied(slice(samples)):
            logits = self.model.logits(hidden[:samples])
        req_indices, positions = inputs.sample_indices, inputs.sample_positions
        reported = logits
        if self._processed_logprobs:  # first, since sampling changes the counts of penalties
            reported = ops.sampling.process_logits(logits, req_indices, state)
        tokens, scored = self.sample(logits, req_indices, positions), hidden[samples:]
        return _Outputs(logits, tokens, scored, inputs.targets, req_indices, positions, reported)

    def _score_samples(self, plan: StepPlan, outputs: _Outputs) -> Scores:
        if (top := self.sampling_states.max_top_logprobs(plan.chunks)) is None:
            return list
        rows = sum(plan.chunks.samples)  # the rest are padding
        return score(self._ops, outputs.reported[:rows], outputs.tokens[:rows], top)

    def _score_prompts(self, plan: StepPlan, outputs: _Outputs) -> dict[int, list[Scores]]:
        """The scores of each chunk that has targets, by its index."""
        scores: dict[int, list[Scores]] = {}
        end, samples = 0, outputs.logits.shape[0]
        for index, targets in plan.chunks.targets.items():
            start, end = end, end + len(targets)
            for first in range(start, end, _SCORED_ROWS):
                rows = slice(first, min(first + _SCORED_ROWS, end))
                with self.adapters.applied(slice(samples + rows.start, samples + rows.stop)):
                    logits = self.model.logits(outputs.scored[rows])
                top = plan.requests[index].params.prompt_logprobs or 0
                scores.setdefault(index, []).append(
                    score(self._ops, logits, outputs.targets[rows], top)
                )
                del logits  # lets the next block use the same memory
        return scores


def _collect(
    plan: StepPlan,
    tokens: list[int],
    logprobs: list[TokenLogprobs],
    scores: dict[int, list[Scores]],
    answers: dict[int, bytes],
) -> StepResult:
    sampled = iter(tokens)
    result = StepResult([[next(sampled)] if samples else [] for samples in plan.chunks.samples])
    result.pooled = answers
    if logprobs:
        assign_logprobs(logprobs, plan, result)
    for index, blocks in scores.items():
        result.scores[index] = [score for block in blocks for score in block()]
    return result
