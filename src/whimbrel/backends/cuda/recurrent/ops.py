"""Launches the kernels of recurrent layers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.recurrent.kernels import chunked
from whimbrel.backends.cuda.recurrent.kernels.conv import causal_conv
from whimbrel.backends.cuda.recurrent.kernels.stepwise import Mixer, stepwise_scan
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Convolution, Decay, RecurrentOps

_CONV_ROWS, _CONV_CHANNELS = 16, 512  # four channels to a thread


@dataclass
class CudaRecurrent(RecurrentOps):
    gpu: Gpu

    def causal_conv(
        self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch, keep: Tensor | None = None
    ) -> Tensor:
        (tokens, channels), taps = x.shape, len(conv.weight)
        out, requests = self.gpu.empty(tokens, channels, dtype=x.dtype), len(batch.key_lengths)
        decodes, rows = batch.decodes, max(_CONV_ROWS, power_of_two(taps))
        for first, tiles, height in (0, decodes, 1), (decodes, _tiles(batch, tokens, rows), rows):
            self.gpu.launch(
                causal_conv, (tiles, blocks(channels, _CONV_CHANNELS)),
                x, conv.weight, conv.bias, state, out, _tables(batch), keep,
                first, requests, x.stride(0), channels,
                taps, conv.silu, height, _CONV_CHANNELS, num_warps=4,
            )  # fmt: skip
        return out

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        return self._scan((q, k, v, dt, beta), None, decay, state, batch, keep)

    def selective_scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        skip: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        return self._scan((q, k, v, dt), skip, decay, state, batch, keep)

    def _scan(
        self,
        inputs: tuple[Tensor, ...],
        skip: Tensor | None,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None,
    ) -> Tensor:
        """Run Mamba-2 if there is a `skip`, and otherwise the delta rule."""
        gpu, (_, key_heads, key_dim), v = self.gpu, inputs[1].shape, inputs[2]
        (_, heads, value_dim), out = v.shape, gpu.empty(*v.shape, dtype=v.dtype)
        least, most = map(float, decay.limits)
        mixer = Mixer(heads, heads // key_heads, key_dim, value_dim, skip is None, least, most)
        weights = (decay.rate, decay.bias) + (() if skip is None else (skip,))
        operands = inputs, tuple(x.stride(0) for x in inputs), weights
        decodes = range(0 if gpu.deterministic else batch.decodes)
        rest = range(decodes.stop, len(batch.key_lengths))
        is_aligned = all(x.data_ptr() % 16 == x.stride(0) % 8 == 0 for x in inputs[:3])
        fits = is_aligned and key_dim in (64, 128) and value_dim % 64 == 0
        rule = dispatch.choose(
            gpu, "recurrence", batch.max_queries, half=v.itemsize == 2, specialised=fits
        )
        if rule.kernel == "hopper_stepwise":
            from whimbrel.backends.cuda.recurrent import hopper

            hopper.stepwise(gpu, len(rest), operands, state, out, _tables(batch), keep, mixer)
            return out
        for requests in (decodes, rest) if rule.kernel == "stepwise_scan" else (decodes,):
            tile = tuning.stepwise_tile(gpu, key_dim, len(requests) * heads * value_dim)
            gpu.launch(
                stepwise_scan, (heads * blocks(value_dim, tile.rows), len(requests)),
                *operands, state, out, _tables(batch), keep, requests.start,
                mixer, requests is decodes, tile.rows, tile.columns,
                num_warps=tile.warps, num_stages=1,
            )  # fmt: skip
        if rule.kernel != "stepwise_scan":
            assert keep is None
            _chunked(gpu, rule, operands, mixer, state, out, batch)
        return out


def _chunked(
    gpu: Gpu,
    rule: dispatch.Rule,
    operands: tuple[Any, ...],
    mixer: Mixer,
    state: Tensor,
    out: Tensor,
    batch: Batch,
) -> None:
    """Launch the chunked form for the requests that are not decodes."""
    size, first, requests = chunked.CHUNK.value, batch.decodes, len(batch.key_lengths)
    count, tile = _tiles(batch, len(out), size) * mixer.heads, rule.tile(gpu, mixer.key_dim)
    solves = gpu.empty(count, size, size, dtype=out.dtype) if mixer.is_delta else None
    scores = gpu.empty(count, size, size, dtype=out.dtype)
    scratch = solves, scores, gpu.empty(count, chunked.FACTORS.value, size)
    gpu.launch(
        chunked.chunk_matrices, (count,), *operands, *scratch, _tables(batch), first, requests,
        mixer, tile.columns, **tuning.chunk_matrices_options(gpu, mixer.key_dim),
    )  # fmt: skip
    grid = mixer.heads * blocks(mixer.value_dim, tile.rows), requests - first
    place = state, out, _tables(batch), first, mixer
    if rule.kernel == "hopper_scan":
        from whimbrel.backends.cuda.recurrent import hopper

        hopper.scan(gpu, grid, operands[0][:3], scratch, operands[2], *place)
    else:
        gpu.launch(
            chunked.chunked_scan, grid, *operands, *scratch, *place, tile.rows, tile.columns,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _tables(batch: Batch) -> tuple[Tensor, ...]:
    return batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages


def _tiles(batch: Batch, tokens: int, rows: int) -> int:
    """The tiles of so many `rows` that `find_request` deals to the requests that do not decode."""
    return (tokens - batch.decodes) // rows + len(batch.key_lengths) - batch.decodes
