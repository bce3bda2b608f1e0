"""Multi-head latent attention in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from whimbrel.backends.pytorch.activation import masked_softmax
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.encodings import from_fp8, per_column, reinterpret, to_fp8
from whimbrel.backends.pytorch.key_ranges import (
    gather,
    key_ranges_of,
    longest_span,
    some_tokens,
    spans,
)
from whimbrel.backends.pytorch.norm import normalize
from whimbrel.backends.pytorch.rounding import divide
from whimbrel.ops.batch import Batch
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.mla import (
    LATENT_GROUP,
    SMALLEST_PEAK,
    KeyRanges,
    LatentFormat,
    Latents,
    MlaOps,
    PartialRope,
)
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8_MAX


@dataclass
class TorchMla(TorchOps, MlaOps):
    linear: LinearOps

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        ranges = key_ranges_of(batch, self.context.page_size, ratio, window)
        steps = self.context.steps
        return replace(ranges, limit=steps.most_keys(batch) // ratio) if steps else ranges

    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        apply_rope(x, positions, rope, inverse=inverse)

    def store_latents(
        self,
        x: Tensor,
        norm: Norm,
        rope: PartialRope,
        format: LatentFormat,
        cache: Tensor,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        if len(x):
            rows, places = rows_to_store(x, norm, rope, batch, ratio, self.context.page_size)
            places.write(cache, _to_fp8_rows(rows, format) if format.is_fp8 else rows)

    def attend(
        self,
        plain: Tensor,
        rotary: Tensor,
        keys: Sequence[Latents],
        format: LatentFormat,
        scale: float,
        *,
        whole_values: bool = False,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (tokens, heads, _), width = plain.shape, format.plain + format.rotary
        out = plain.new_empty(tokens, heads, width if whole_values else format.plain)
        # A limit says nothing of a window's length.
        has_window = any(each.chosen is None and each.ranges.starts is not None for each in keys)
        waits = has_window or not self.context.steps

        def work(plain: Tensor, rotary: Tensor, keys: Sequence[Latents], out: Tensor) -> None:
            counts = [
                longest_span(each.ranges, waits=waits)
                if each.chosen is None
                else each.chosen.shape[1]
                for each in keys
            ]
            for rows in pieces(tokens, sum(counts) * max(heads, width)):
                sets = [self._read(*pair, rows) for pair in zip(keys, counts, strict=True)]
                stored, seen = (torch.cat(parts, dim=1) for parts in zip(*sets, strict=True))
                latents = _from_fp8_rows(stored, format) if format.is_fp8 else stored.float()
                q = torch.cat([plain[rows], rotary[rows]], dim=2).float()
                scores = q @ latents.mT * scale
                own_sinks = None if sinks is None else sinks[:, None]
                weights = masked_softmax(scores, seen[:, None], own_sinks)
                out[rows] = weights @ latents[..., : out.shape[2]]

        self.call(work, plain, rotary, tuple(keys), out, waits=waits)
        return out

    def _read(self, keys: Latents, count: int, rows: slice) -> tuple[Tensor, Tensor]:
        """The stored rows `[tokens, count, row]` that some tokens attend to, and which are real."""
        ranges = some_tokens(keys.ranges, rows)
        if keys.chosen is None:
            starts, ends = spans(ranges)
            wanted = starts + self.arange(count)
            seen = wanted < ends
        else:
            wanted = keys.chosen[rows]
            seen = wanted != -1
        return gather(keys.cache, ranges, wanted, seen), seen

    def compress(
        self,
        values: Tensor,
        gates: Tensor,
        bias: Tensor,
        state: Tensor,
        batch: Batch,
        *,
        overlap: bool,
    ) -> Tensor:
        (ratio, width), page_size = bias.shape, self.context.page_size
        groups = 2 if overlap else 1
        out = values.new_empty(len(values), width // groups)
        entries = torch.cat([values, gates], dim=1).to(state.dtype)
        state[batch.slots // page_size, batch.slots % page_size] = entries

        def work(out: Tensor) -> None:
            ranges = key_ranges_of(batch, page_size, 1, None)
            (last,) = torch.nonzero(ranges.ends % ratio == 0, as_tuple=True)
            ranges = some_tokens(ranges, last)
            wanted = ranges.ends[:, None] - groups * ratio + self.arange(groups * ratio)
            terms, logits = gather(state, ranges, wanted, wanted >= 0).float().chunk(2, dim=2)
            logits = (logits + bias.repeat(groups, 1)).masked_fill(
                wanted[..., None] < 0, -torch.inf
            )
            if overlap:
                half = width // 2
                terms, logits = (
                    torch.cat([each[:, :ratio, :half], each[:, ratio:, half:]], dim=1)
                    for each in (terms, logits)
                )
            out.zero_()[last] = (logits.softmax(dim=1) * terms).sum(dim=1).to(out.dtype)

        self.context.host_callback(work, out)
        return out


def rotary_part(x: Tensor, rope: PartialRope) -> Tensor:
    """A view of the values that RoPE changes."""
    size = rope.cos_sin.shape[1]
    return x[..., :size] if rope.leading else x[..., x.shape[-1] - size :]


def apply_rope(x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False) -> None:
    """Rotate `[tokens, heads, width]` in place."""
    cos, sin = rope.cos_sin[positions][:, None].chunk(2, dim=-1)
    sin = -sin if inverse else sin
    part = rotary_part(x, rope)
    a, b = (part[..., 0::2], part[..., 1::2]) if rope.interleaved else part.chunk(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


class Places(NamedTuple):
    """Where rows go in a cache `[pages, entries, row]`. All three are `[tokens]`."""

    pages: Tensor
    entries: Tensor
    kept: Tensor  # the same for all: false if there is nothing to store

    def write(self, cache: Tensor, rows: Tensor) -> None:
        old = cache[self.pages, self.entries]
        cache[self.pages, self.entries] = torch.where(self.kept[:, None], rows.to(old.dtype), old)


def rows_to_store(
    x: Tensor, norm: Norm, rope: PartialRope, batch: Batch, ratio: int, page_size: int
) -> tuple[Tensor, Places]:
    """Norm and rotate the rows that a cache keeps, and return them with their places.

    Each other row becomes a copy of one that is kept, so the host need not know their number.
    """
    kept = ((batch.positions + 1) % ratio == 0) & (batch.slots != -1)
    own = torch.arange(len(x), device=x.device)
    sources = torch.where(kept, own, kept.float().argmax())
    rows, slots, width = x[sources].float(), batch.slots[sources].clamp(min=0), len(norm.weight)
    rows[:, :width] = normalize(rows[:, :width], norm)
    apply_rope(rows[:, None], (batch.positions[sources] + 1 - ratio).clamp(min=0), rope)
    return rows, Places(slots // page_size, slots % page_size // ratio, kept[sources])


def _to_fp8_rows(x: Tensor, format: LatentFormat) -> Tensor:
    plain, rotary = x.split([format.plain, format.rotary], dim=1)
    groups = pad(plain, (0, -format.plain % LATENT_GROUP)).unflatten(1, (-1, LATENT_GROUP))
    scales = divide(groups.abs().amax(dim=2).clamp(min=SMALLEST_PEAK), FLOAT8_MAX)
    codes = to_fp8(plain * per_column(1 / scales, LATENT_GROUP, format.plain))
    return torch.cat([reinterpret(p, torch.uint8) for p in (codes, scales, rotary.bfloat16())], 1)


def _from_fp8_rows(rows: Tensor, format: LatentFormat) -> Tensor:
    codes, scales, rotary = rows.tensor_split([format.plain, format.rotary_at], dim=-1)
    factors = per_column(reinterpret(scales, torch.float32), LATENT_GROUP, format.plain)
    return torch.cat([from_fp8(codes) * factors, reinterpret(rotary, torch.bfloat16).float()], -1)
