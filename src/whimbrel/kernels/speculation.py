"""Collects the accepted tokens of a verified draft tree. Both kernels write in place."""

import numpy as np

from whimbrel.kernels.tensors import INTEGERS, Device, check, check_count, device_of
from whimbrel.ops.tensor import Tensor


def fill_bonus_tokens(
    accept_tokens: Tensor, accept_lens: Tensor, bonus: Tensor, stride: int
) -> None:
    """Set `bonus[r]` to the last of the `accept_lens[r]` tokens in row `r`, of width `stride`."""
    check_count("stride", stride, 1)
    with Device(device := device_of("accept_tokens", accept_tokens)) as ctx:
        given = {"accept_tokens": accept_tokens, "accept_lens": accept_lens, "bonus": bonus}
        tokens, lens, out = (_flat(ctx, device, *pair) for pair in given.items())
        _check_length("accept_tokens", tokens, len(lens) * stride)
        _check_length("bonus", out, len(lens))
        if not ctx.on_gpu:
            problem = f"accept_lens must be 1 to {stride}"
            ctx.require(lambda: (lens >= 1) & (lens <= stride), problem)
        ctx.ops.speculation.fill_bonus_tokens(tokens, lens, out, int(stride))


def fill_accept_out_cache_loc(
    accept_index: Tensor, out_cache_loc: Tensor, out: Tensor, size: int
) -> None:
    """Append `out_cache_loc[i]` to `out` for each `i` but −1 among the first `size` indices."""
    check_count("size", size, 0)
    with Device(device := device_of("accept_index", accept_index)) as ctx:
        given = {"accept_index": accept_index, "out_cache_loc": out_cache_loc, "out": out}
        index, slots, kept = (_flat(ctx, device, *pair) for pair in given.items())
        _check_length("accept_index", index, size)
        _check_length("out", kept, size)
        index = index[:size]
        if not ctx.on_gpu:
            problem = f"accept_index must be from -1 to {len(slots) - 1}"
            ctx.require(lambda: (index >= -1) & (index < len(slots)), problem)
        ctx.ops.speculation.fill_accept_out_cache_loc(index, slots, kept)


def _flat(ctx: Device, device: str, name: str, tensor: Tensor) -> Tensor:
    rank = np.ndim(tensor)
    check(name, tensor, device, INTEGERS, (None,) * rank, packed=rank)
    return ctx.view(tensor).reshape(-1)


def _check_length(name: str, tensor: Tensor, needed: int) -> None:
    if len(tensor) < needed:
        raise ValueError(f"{name} has {len(tensor)} elements, but needs {needed}")
