"""Launches attention over latents: absorbed, or expanded to a key and a value for each head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.key_ranges import as_argument, paging
from whimbrel.backends.cuda.mla.kernels import latent
from whimbrel.ops.mla import LatentFormat, Latents, UpProjection

_CHUNK = 4096  # keys that are expanded at a time
_MOST_SPLITS = 32


def absorbed(
    gpu: Gpu,
    plain: Tensor,
    rotary: Tensor,
    keys: Sequence[Latents],
    format: LatentFormat,
    scale: float,
    whole_values: bool,
    sinks: Tensor | None,
) -> Tensor:
    """Attention of absorbed queries `[tokens, heads, width]` over latents, with split keys."""
    (tokens, heads, _), first = plain.shape, keys[0]
    row = _row(first.cache, format, format.plain + format.rotary * whole_values)
    strides = _strides(plain, rotary)
    fits = (
        (plain.itemsize, format.plain, format.rotary) == (2, 512, 64)
        and not (whole_values or keys[1:] or sinks is not None)
        and not any(each % 16 for each in (*strides, plain.data_ptr(), rotary.data_ptr()))
    )
    rule = dispatch.choose(gpu, "mla", tokens, specialised=fits)
    on_hopper, tile = rule.kernel == "hopper_attend", rule.tile(gpu, heads, plain.itemsize)
    tiles = tokens * blocks(heads, 64 if on_hopper else tile.rows)
    longest = max(
        each.ranges.limit if each.chosen is None else each.chosen.shape[1] for each in keys
    )
    wanted = gpu.processors * (1 if on_hopper else 2) // max(tiles, 1)
    splits = 1 if gpu.deterministic else max(min(wanted, blocks(longest, 128), _MOST_SPLITS), 1)
    parts = gpu.empty(tokens, heads, splits, row.mixed, dtype=plain.dtype)
    lse = gpu.empty(tokens, heads, splits) if splits > 1 else None
    pagings = [paging(each.ranges, each.cache.shape[1]) for each in keys]
    if on_hopper:
        from whimbrel.backends.cuda.mla.kernels.hopper_latent import hopper_attend

        gpu.launch(
            hopper_attend, (tiles, 1, splits), plain, rotary, _as_argument(first), parts, lse,
            heads, strides, splits, float(scale), row, pagings[0], num_warps=4, maxnreg=168,
        )  # fmt: skip
    else:
        gpu.launch(
            latent.attend, (tiles, 1, splits), plain, rotary,
            _as_argument(first), _as_argument(keys[1]) if keys[1:] else None, sinks, parts, lse,
            heads, strides, splits, float(scale), row, *[*pagings, None][:2], _padded(row),
            tile.rows, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    if lse is None:
        return parts[:, :, 0]
    out = gpu.empty(tokens, heads, row.mixed, dtype=plain.dtype)
    sizes = max(power_of_two(splits), 2), power_of_two(row.mixed)
    warps = 1 if splits <= 4 else 4
    gpu.launch(
        latent.merge, (tokens * heads,), parts, lse, out, splits, row.mixed, *sizes, num_warps=warps
    )
    return out


def expanded(
    gpu: Gpu,
    plain: Tensor,
    rotary: Tensor,
    up: UpProjection,
    keys: Latents,
    format: LatentFormat,
    scale: float,
    cached: int,
) -> Tensor:
    """Attention over expanded keys for one request, after its `cached` tokens. Returns float32."""
    (tokens, heads, width), value = plain.shape, up.values.rows
    row, tile = _row(keys.cache, format, format.plain), tuning.expanded_tile(gpu, plain.itemsize)
    head = latent.Row(width, format.rotary, format.plain + format.rotary, 0, value)
    out, lse = gpu.empty(tokens, heads, value), gpu.empty(tokens, heads)
    for first in range(0, cached + tokens, _CHUNK):
        count = min(_CHUNK, cached + tokens - first)
        rows = gpu.empty(count, head.size, dtype=plain.dtype)
        gpu.launch(
            latent.gather, (blocks(count, 8),), _as_argument(keys), rows, tokens - 1, first, count,
            row, paging(keys.ranges, keys.cache.shape[1]), _padded(row), 8,
        )  # fmt: skip
        shared = rows[:, : format.plain].expand(heads, -1, -1)
        own, values = torch.bmm(shared, up.keys.values), torch.bmm(shared, up.values.values.mT)
        gpu.launch(
            latent.attend_expanded, (heads, blocks(tokens, tile.rows)),
            plain, rotary, own, rows[:, format.plain :], values, out, lse,
            tokens, count, cached - first, _strides(plain, rotary), float(scale),
            head, _padded(head), first == 0, tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return out


def _row(cache: Tensor, format: LatentFormat, value: int) -> latent.Row:
    return latent.Row(format.plain, format.rotary, cache.shape[2], format.rotary_at, value)


def _padded(row: latent.Row) -> latent.Row:
    plain, rotary, value = (max(power_of_two(n), 16) for n in (row.plain, row.rotary, row.mixed))
    return latent.Row(plain, rotary, 0, 0, value)


def _strides(plain: Tensor, rotary: Tensor) -> tuple[int, ...]:
    return *plain.stride()[:2], *rotary.stride()[:2]


def _as_argument(keys: Latents) -> tuple[Any, ...]:
    count = 0 if keys.chosen is None else keys.chosen.shape[1]
    return keys.cache, as_argument(keys.ranges), keys.chosen, count
