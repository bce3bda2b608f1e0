"""DeepSeek's ops in NumPy."""

from collections.abc import Sequence

import numpy as np

from whimbrel.backends.reference import entries
from whimbrel.backends.reference.attention import softmax
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.entries import IndexFormat, LatentFormat
from whimbrel.ops.latent import (
    Columns,
    IndexVectors,
    KeyRanges,
    LatentOps,
    Latents,
    Mixing,
    PartialRope,
)
from whimbrel.ops.params import Norm
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Packed


class ReferenceLatentOps(LatentOps):
    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        ends = (batch.positions + 1) // ratio
        return KeyRanges(
            ends,
            batch.max_keys // ratio,
            starts=None if window is None else np.maximum(ends - window, 0),
            tables=np.repeat(batch.page_starts[:-1], np.diff(batch.query_starts)),
            pages=batch.pages,
            stride=max(ratio // self._ops.page_size, 1),
            masks=batch.masks,
        )

    def rotate(
        self, x: Array, positions: Array, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        entries.rotate(x, positions, rope, inverse=inverse)

    def grouped_linear(self, x: Array, weight: Packed) -> Array:
        return np.stack([self._ops.linear(x[:, g], each) for g, each in enumerate(weight)], axis=1)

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
        x, places = self._prepare(x, norm, rope, batch, ratio)
        cache[places] = entries.encode_latents(x, format)

    def _prepare(
        self, x: Array, norm: Norm, rope: PartialRope, batch: Batch, ratio: int
    ) -> tuple[Array, tuple[Array, Array]]:
        """The rows to store, and the page and entry of each."""
        kept = ((batch.positions + 1) % ratio == 0) & (batch.slots != -1)
        x, width = x[kept], len(norm.weight)
        x[:, :width] = self._ops.rms_norm(x[:, :width], norm)
        entries.rotate(x[:, None], batch.positions[kept] + 1 - ratio, rope)
        page, row = np.divmod(batch.slots[kept], self._ops.page_size)
        return x, (page, row // ratio)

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
        for token, heads in enumerate(q):
            rows = []
            for cache, ranges, chosen in keys:
                seen = np.arange(*_range(ranges, token))
                if chosen is not None:
                    seen = chosen[token][chosen[token] != -1]
                rows.append(cache[_places(ranges, token, seen, cache.shape[1])])
            k = entries.decode_latents(np.concatenate(rows), format)
            out[token] = (
                softmax(heads @ k.T * scale, -np.inf if sinks is None else sinks[:, None]) @ k
            )
        return out if whole_values else out[..., : format.plain]

    def index_queries(
        self,
        q: Array,
        weights: Array,
        positions: Array,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Array]:
        q = q.copy()
        entries.rotate(q, positions, rope)
        if format.encoding != "float32":
            entries.turned(q, rope)[:] = entries.to_bfloat16(entries.turned(q, rope))
        encoded = entries.encode_index(entries.hadamard(q) if format.hadamard else q, format)
        if format.encoding != "mxfp4":
            weights = weights * np.asarray(encoded.scales).view(np.float32)[..., 0]
            encoded = encoded._replace(scales=None)
        return encoded, weights * np.float32(scales[0]) * np.float32(scales[1])

    def store_index_keys(
        self,
        x: Array,
        norm: Norm,
        rope: PartialRope,
        format: IndexFormat,
        keys: IndexVectors,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        x, places = self._prepare(x, norm, rope, batch, ratio)
        x = entries.hadamard(x) if format.hadamard else x
        x = x if format.encoding == "float32" else entries.to_bfloat16(x)
        for stored, encoded in zip(keys, entries.encode_index(x, format), strict=True):
            np.asarray(stored)[places] = encoded

    def index_logits(
        self,
        q: IndexVectors,
        weights: Array,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        columns: Columns,
    ) -> Array:
        out = np.full((len(weights), columns.count), -np.inf, np.float32)
        for token, heads in enumerate(entries.decode_index(q, format)):
            start, end = _range(ranges, token)
            wanted = np.arange(columns.count)
            if columns.blocks is not None:
                block, offset = np.divmod(wanted, size := columns.block_size)
                wanted = columns.blocks[token, block] * size + start % size + offset
            elif columns.relative:
                wanted += start
            seen = (wanted >= max(start, 0)) & (wanted < end)
            places = _places(ranges, token, wanted[seen], keys.values.shape[1])
            k = entries.decode_index(
                IndexVectors(*(np.asarray(part)[places] for part in keys)), format
            )
            out[token, seen] = weights[token] @ np.maximum(heads @ k.T, 0)
        return out

    def select(
        self,
        q: IndexVectors,
        weights: Array,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        count: int,
    ) -> Array:
        chosen = np.full((len(weights), count), -1, np.int32)
        for token, row in enumerate(
            self.index_logits(q, weights, keys, format, ranges, Columns(ranges.limit))
        ):
            start, end = _range(ranges, token)
            seen = np.arange(max(start, 0), end)
            best = np.sort(seen[np.argsort(-row[seen], kind="stable")[:count]])
            chosen[token, : len(best)] = best - start
        return chosen

    def compress(
        self, values: Array, gates: Array, bias: Array, state: Array, batch: Batch, *, overlap: bool
    ) -> Array:
        (ratio, width), ranges = bias.shape, self.key_ranges(batch)
        size = width // 2 if overlap else width
        state[np.divmod(batch.slots, self._ops.page_size)] = np.concatenate([values, gates], axis=1)
        out = np.zeros((len(values), size), np.float32)
        for token in np.flatnonzero(ranges.ends % ratio == 0).tolist():
            groups = [(ranges.ends[token] - ratio, slice(width - size, width))]
            if overlap and ranges.ends[token] > ratio:
                groups.append((ranges.ends[token] - 2 * ratio, slice(size)))
            terms, logits = [], []
            for first, channels in groups:
                rows = state[_places(ranges, token, first + np.arange(ratio), state.shape[1])]
                terms.append(rows[:, :width][:, channels])
                logits.append((rows[:, width:] + bias)[:, channels])
            out[token] = (softmax(np.concatenate(logits).T) * np.concatenate(terms).T).sum(axis=1)
        return out

    def spread_streams(self, x: Array, count: int) -> Array:
        return np.repeat(x[:, None], count, axis=1)

    def read_streams(self, streams: Array, logits: Array, mixing: Mixing) -> tuple[Array, Array]:
        (tokens, n, _), eps = streams.shape, mixing.eps
        root = np.sqrt(np.square(streams).mean(axis=(1, 2))[:, None] + mixing.norm_eps)
        logits = logits / root * mixing.scales + mixing.bias
        gates = np.exp(-np.logaddexp(0, -logits))
        x = np.einsum("tn,tnh->th", gates[:, :n] + eps, streams)
        if logits.shape[1] == n:
            return x, logits[:, :0]
        routes = softmax(logits[:, 2 * n :].reshape(tokens, n, n)) + eps
        for axis in ([2, 1] * mixing.iterations)[1:]:
            routes /= routes.sum(axis=axis, keepdims=True) + eps
        return x, np.concatenate([2 * gates[:, n : 2 * n], routes.reshape(tokens, n * n)], axis=1)

    def write_streams(self, x: Array, streams: Array, routes: Array) -> Array:
        tokens, n, _ = streams.shape
        sources = np.concatenate([x[:, None], streams], axis=1)
        out: Array = np.einsum("tij,tih->tjh", routes.reshape(tokens, n + 1, n), sources)
        return out


def _range(ranges: KeyRanges, token: int) -> tuple[int, int]:
    start = 0 if ranges.starts is None else int(ranges.starts[token])
    return start, min(int(ranges.ends[token]), ranges.limit)


def _places(ranges: KeyRanges, token: int, seen: Array, page_entries: int) -> tuple[Array, Array]:
    """The page and row of each entry in `seen`."""
    if ranges.masks is not None and (mask := int(ranges.masks[token])):
        own = ranges.ends[token] - 1 + mask.bit_count()
        hidden = [own - 1 - bit for bit in range(mask.bit_length()) if mask >> bit & 1]
        seen = np.delete(np.arange(own + 1), hidden)[seen]
    page, row = np.divmod(seen, page_entries)
    if ranges.tables is None or ranges.pages is None:
        return page, row
    return ranges.pages[ranges.tables[token] + (page + 1) * ranges.stride - 1], row
