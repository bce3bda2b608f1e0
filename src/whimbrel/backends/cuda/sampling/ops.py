"""Launches the kernels that sample and score tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.sampling.kernels import logprobs, sampling
from whimbrel.ops.sampling import SamplerState, SamplingOps

_CHUNK = 2048  # tokens of one row that a block takes

_REQUESTS = 256


@dataclass
class CudaSampling(SamplingOps):
    gpu: Gpu

    def fill_pending(self, tokens: Tensor, req_indices: Tensor, state: SamplerState) -> None:
        grid, sizes = (blocks(len(req_indices), _REQUESTS),), (len(req_indices), _REQUESTS)
        self.gpu.launch(sampling.fill_pending, grid, tokens, req_indices, state.last_tokens, *sizes)

    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        gpu, (rows, vocab) = self.gpu, logits.shape
        chunks = blocks(vocab, _CHUNK)
        grid, padded, settings = (rows, chunks), power_of_two(chunks), (state.floats, state.ints)
        winners = gpu.empty(rows, chunks, dtype=torch.int64)
        tokens = gpu.empty(rows, dtype=torch.int32)
        adjusted, bounds, finite = self._filter(logits, req_indices, state)
        gpu.launch(
            sampling.draw, grid, adjusted, bounds, winners, req_indices, positions, *settings,
            vocab, _CHUNK,
        )  # fmt: skip
        gpu.launch(
            sampling.choose, (rows,), winners, finite, tokens, req_indices, state.ints,
            state.counts, state.last_tokens, chunks, vocab, padded, num_warps=1,
        )  # fmt: skip
        return tokens

    def process_logits(self, logits: Tensor, req_indices: Tensor, state: SamplerState) -> Tensor:
        (rows, vocab), chunks = logits.shape, blocks(logits.shape[1], _CHUNK)
        adjusted, bounds, _ = self._filter(logits, req_indices, state)
        self.gpu.launch(
            sampling.apply_cutoff, (rows, chunks), adjusted, bounds, req_indices,
            state.floats, state.ints, vocab, _CHUNK,
        )  # fmt: skip
        _, _, scores = adjusted
        return scores

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        gpu, (rows, vocab) = self.gpu, logits.shape
        chunks = blocks(vocab, _CHUNK)
        stats = [
            gpu.empty(rows, chunks, dtype=t) for t in (torch.int64, torch.float32, torch.int32)
        ]
        ids, values = gpu.empty(rows, 1 + top, dtype=torch.int32), gpu.empty(rows, 1 + top)
        ranks = gpu.empty(rows, dtype=torch.int32)
        sizes = logits.stride(0), vocab
        gpu.launch(logprobs.chunk_stats, (rows, chunks), logits, tokens, *stats, *sizes, _CHUNK)
        gpu.launch(
            logprobs.top_logprobs, (rows,), logits, tokens, *stats, ids, values, ranks, *sizes, top,
            _CHUNK, power_of_two(chunks),
        )  # fmt: skip
        return ids, values, ranks

    def _filter(
        self, logits: Tensor, req_indices: Tensor, state: SamplerState
    ) -> tuple[tuple[Tensor, int, Tensor], Tensor, Tensor]:
        """Return what the kernels call `adjusted`, `bounds` and `finite`."""
        gpu, (rows, vocab) = self.gpu, logits.shape
        chunks = blocks(vocab, _CHUNK)
        grid, padded, settings = (rows, chunks), power_of_two(chunks), (state.floats, state.ints)
        scores, listed = gpu.empty(rows, vocab), gpu.empty(rows, vocab)
        peaks = gpu.empty(rows, chunks * _CHUNK // sampling.SEGMENT.value)
        tallies = gpu.empty(rows, 2, dtype=torch.int64)
        adjusted, bounds = (logits, logits.stride(0), scores), gpu.empty(rows, 2)
        finite = gpu.empty(rows, chunks, dtype=torch.int32)
        gpu.launch(
            sampling.adjust, grid, logits, scores, peaks, tallies, finite, req_indices, *settings,
            state.bias, state.counts, state.allowed, logits.stride(0), vocab, _CHUNK,
        )  # fmt: skip
        gpu.launch(
            sampling.shortlist, grid, adjusted, peaks, tallies, listed, req_indices, *settings,
            vocab, _CHUNK, padded,
        )  # fmt: skip
        gpu.launch(
            sampling.find_cutoff, (rows,), listed, peaks, tallies, bounds, req_indices, *settings,
            vocab, _CHUNK, padded, num_warps=16,
        )  # fmt: skip
        return adjusted, bounds, finite
