"""Multi-head latent attention in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whimbrel.backends.reference import entries
from whimbrel.backends.reference.activation import softmax
from whimbrel.backends.reference.norm import ReferenceNorm
from whimbrel.ops.batch import Batch
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents, MlaOps, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array


@dataclass
class ReferenceMla(MlaOps):
    linear: LinearOps
    page_size: int

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        ends = (batch.positions + 1) // ratio
        return KeyRanges(
            ends,
            batch.max_keys // ratio,
            starts=None if window is None else np.maximum(ends - window, 0),
            tables=np.repeat(batch.page_starts[:-1], np.diff(batch.query_starts)),
            pages=batch.pages,
            stride=max(ratio // self.page_size, 1),
            masks=batch.masks,
        )

    def rotate(
        self, x: Array, positions: Array, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        entries.rotate(x, positions, rope, inverse=inverse)

    def store_latents(
        self,
        x: Array,
        norm: Norm,
        rope: PartialRope,
        format: LatentFormat,
        cache: Array,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        x, places = rows_to_store(x, norm, rope, batch, ratio, self.page_size)
        cache[places] = entries.encode_latents(x, format)

    def attend(
        self,
        plain: Array,
        rotary: Array,
        keys: Sequence[Latents],
        format: LatentFormat,
        scale: float,
        *,
        whole_values: bool = False,
        sinks: Array | None = None,
    ) -> Array:
        q = np.concatenate([plain, rotary], axis=2)
        out = np.zeros(q.shape, np.float32)
        sink_scores = -np.inf if sinks is None else sinks[:, None]
        for token, heads in enumerate(q):
            rows = []
            for cache, ranges, chosen in keys:
                seen = np.arange(*key_span(ranges, token))
                if chosen is not None:
                    seen = chosen[token][chosen[token] != -1]
                rows.append(cache[locate(ranges, token, seen, cache.shape[1])])
            k = entries.decode_latents(np.concatenate(rows), format)
            out[token] = softmax(heads @ k.T * scale, sink_scores) @ k
        return out if whole_values else out[..., : format.plain]

    def compress(
        self, values: Array, gates: Array, bias: Array, state: Array, batch: Batch, *, overlap: bool
    ) -> Array:
        (ratio, width), ranges = bias.shape, self.key_ranges(batch)
        size = width // 2 if overlap else width
        state[np.divmod(batch.slots, self.page_size)] = np.concatenate([values, gates], axis=1)
        out = np.zeros((len(values), size), np.float32)
        for token in np.flatnonzero(ranges.ends % ratio == 0).tolist():
            groups = [(ranges.ends[token] - ratio, slice(width - size, width))]
            if overlap and ranges.ends[token] > ratio:
                groups.append((ranges.ends[token] - 2 * ratio, slice(size)))
            terms, logits = [], []
            for first, channels in groups:
                rows = state[locate(ranges, token, first + np.arange(ratio), state.shape[1])]
                terms.append(rows[:, :width][:, channels])
                logits.append((rows[:, width:] + bias)[:, channels])
            out[token] = (softmax(np.concatenate(logits).T) * np.concatenate(terms).T).sum(axis=1)
        return out


def rows_to_store(
    x: Array, norm: Norm, rope: PartialRope, batch: Batch, ratio: int, page_size: int
) -> tuple[Array, tuple[Array, Array]]:
    """Norm and rotate the rows that a cache keeps, and return them with their pages and entries."""
    kept = ((batch.positions + 1) % ratio == 0) & (batch.slots != -1)
    x, width = x[kept], len(norm.weight)
    x[:, :width] = ReferenceNorm().rms_norm(x[:, :width], norm)
    entries.rotate(x[:, None], batch.positions[kept] + 1 - ratio, rope)
    page, row = np.divmod(batch.slots[kept], page_size)
    return x, (page, row // ratio)


def key_span(ranges: KeyRanges, token: int) -> tuple[int, int]:
    start = 0 if ranges.starts is None else int(ranges.starts[token])
    return start, min(int(ranges.ends[token]), ranges.limit)


def locate(ranges: KeyRanges, token: int, seen: Array, page_entries: int) -> tuple[Array, Array]:
    """The page and row at which each of a token's keys `seen` is stored."""
    if ranges.masks is not None and (mask := int(ranges.masks[token])):
        own = ranges.ends[token] - 1 + mask.bit_count()
        hidden = [own - 1 - bit for bit in range(mask.bit_length()) if mask >> bit & 1]
        seen = np.delete(np.arange(own + 1), hidden)[seen]
    page, row = np.divmod(seen, page_entries)
    if ranges.tables is None or ranges.pages is None:
        return page, row
    return ranges.pages[ranges.tables[token] + (page + 1) * ranges.stride - 1], row
