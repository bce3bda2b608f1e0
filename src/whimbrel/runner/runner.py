"""Runs one step: eagerly, or by replaying a recording if it only decodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from whimbrel.core.request import TokenLogprobs
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunk, ChunkResult, NewRequest, StepPlan, StepResult
from whimbrel.layers.scope import Scope
from whimbrel.models import Model
from whimbrel.ops.batch import whole_request
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.runner.dp_sync import DpSync
from whimbrel.runner.graph_runner import PLAIN_DECODE, GraphRunner
from whimbrel.runner.inputs import Inputs, padding_chunk, source_pages
from whimbrel.runner.microbatch import Overlapped
from whimbrel.runner.sampling_states import SamplingStates
from whimbrel.runner.scores import Scores, hand_out, most_wanted, score
from whimbrel.runner.timestamps import timestamp_masks

_SCORED_ROWS = 128  # at a time, which bounds the memory for prompt logits
_LEAST_SPLIT = 64  # tokens; each half reads the weights again, which fewer cannot make up for


class _Outputs(NamedTuple):
    logits: Tensor  # [samples, vocab]
    tokens: Tensor  # [samples]
    scored: Tensor  # [targets, hidden]
    targets: Tensor  # [targets]
    req_indices: Tensor  # [samples]
    positions: Tensor  # [samples]


class Runner:
    def __init__(self, model: Model, scope: Scope, capacity: Capacity, vocab_size: int) -> None:
        ops, ranks = scope.ops, scope.ranks
        self._ops, self._capacity, self.replica = ops, capacity, ranks.replica
        self.model = Overlapped(model, ops, ranks.alternate) if ranks.alternate else model
        dp_sync = DpSync(ranks, max(_LEAST_SPLIT, ops.free_rows)) if ranks.replicas > 1 else None
        self.graphs = GraphRunner(ops, capacity, scope.tables, dp_sync, self._forward)
        self.sampling_states = SamplingStates(ops, capacity.max_num_seqs, vocab_size)
        self._padding = padding_chunk(capacity)

    def launch(self, plan: StepPlan, masks: Mapping[int, Array]) -> Callable[[], StepResult]:
        """Start the step. The returned function waits for its result.

        `masks` holds the tokens allowed next, for each constrained request in the plan, by its id.
        """
        for new_request in plan.new_requests:
            self.sampling_states.assign(new_request, constrained=new_request.request.id in masks)
            self._encode(new_request)
        self.sampling_states.allow(plan.chunks, masks)

        outputs = self._run(plan.chunks)
        if narrower := timestamp_masks(self._ops, plan.chunks, masks, outputs.logits):
            # A draw depends only on its seed and position, so the other rows keep their tokens.
            self.sampling_states.allow(plan.chunks, narrower)
            again = self.sample(outputs.logits, outputs.req_indices, outputs.positions)
            outputs = outputs._replace(tokens=again)
        tokens = self._ops.read(outputs.tokens)
        logprobs = self._score_samples(plan.chunks, outputs)
        scores = self._score_prompts(plan.chunks, outputs)
        return lambda: _collect(plan.chunks, tokens().tolist(), logprobs(), scores)

    def sample(self, logits: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
        """The first rank of the replica decides."""
        tokens = self._ops.sampling.sample(
            logits, req_indices, positions, self.sampling_states.state
        )
        self.replica.follow(tokens)
        if self._ops.steps_ahead:
            self.replica.follow(self.sampling_states.state.last_tokens)
        return tokens

    def _encode(self, new_request: NewRequest) -> None:
        if source := new_request.request.source:
            capacity = self._capacity
            place = (
                source_pages(capacity, new_request.req_index),
                capacity.page_size,
                capacity.source_length,
            )
            self.model.encode(
                np.frombuffer(source, np.float32), whole_request(self._ops.upload, *place)
            )

    def _run(self, chunks: Sequence[Chunk]) -> _Outputs:
        decoding = all(len(c.tokens) == 1 and c.samples and not c.targets for c in chunks)
        size = self.graphs.padded_size(len(chunks)) if decoding else None
        if size is None:
            return self.graphs.run(chunks, self._forward)
        padded = [*chunks, *[self._padding] * (size - len(chunks))]
        return self.graphs.replay(padded, self._forward, PLAIN_DECODE)

    def _forward(self, inputs: Inputs) -> _Outputs:
        ops, state, samples = self._ops, self.sampling_states.state, inputs.sample_indices.shape[0]
        ops.sampling.fill_pending(inputs.batch.tokens, inputs.decode_indices, state)
        hidden = self.model(inputs.batch)
        logits = self.model.logits(hidden[:samples])
        req_indices, positions = inputs.sample_indices, inputs.sample_positions
        tokens = self.sample(logits, req_indices, positions)
        return _Outputs(logits, tokens, hidden[samples:], inputs.targets, req_indices, positions)

    def _score_samples(self, chunks: Sequence[Chunk], outputs: _Outputs) -> Scores:
        if (top := most_wanted(chunks)) is None:
            return list
        rows = sum(chunk.samples for chunk in chunks)  # the rest are padding
        return score(self._ops, outputs.logits[:rows], outputs.tokens[:rows], top)

    def _score_prompts(self, chunks: Sequence[Chunk], outputs: _Outputs) -> dict[int, list[Scores]]:
        """The scores of each chunk that has targets, by its index."""
        scores: dict[int, list[Scores]] = {}
        end = 0
        for index, chunk in enumerate(chunks):
            start, end = end, end + len(chunk.targets)
            for first in range(start, end, _SCORED_ROWS):
                rows = slice(first, min(first + _SCORED_ROWS, end))
                logits = self.model.logits(outputs.scored[rows])
                top = chunk.request.params.prompt_logprobs or 0
                scores.setdefault(index, []).append(
                    score(self._ops, logits, outputs.targets[rows], top)
                )
                del logits  # lets the next block use the same memory
        return scores


def _collect(
    chunks: Sequence[Chunk],
    tokens: list[int],
    logprobs: list[TokenLogprobs],
    scores: dict[int, list[Scores]],
) -> StepResult:
    sampled = iter(tokens)
    results = [ChunkResult([next(sampled)] if chunk.samples else []) for chunk in chunks]
    if logprobs:
        hand_out(logprobs, chunks, results)
    for index, blocks in scores.items():
        results[index].scores = [score for block in blocks for score in block()]
    return results
