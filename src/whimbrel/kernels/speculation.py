"""The bookkeeping after a tree of guesses has been verified. Both kernels write in place."""

import numpy as np

from whimbrel.kernels.tensors import INTEGERS, Place, check, check_count, device_of
from whimbrel.ops.tensor import Tensor


def fill_bonus_tokens(
    accept_tokens: Tensor, accept_lens: Tensor, bonus: Tensor, stride: int
) -> None:
    """`bonus[r]` becomes the last of the `accept_lens[r]` tokens in row `r`, of width `stride`."""
    check_count("stride", stride, 1)
    with Place(device := device_of("accept_tokens", accept_tokens)) as place:
        given = {"accept_tokens": accept_tokens, "accept_lens": accept_lens, "bonus": bonus}
        tokens, lens, out = (_flat(place, device, *pair) for pair in given.items())
        _check_room("accept_tokens", tokens, len(lens) * stride)
        _check_room("bonus", out, len(lens))
        if not place.on_gpu:
            place.require(
                lambda: (lens >= 1) & (lens <= stride), f"accept_lens must be 1 to {stride}"
            )
        place.ops.speculation.fill_bonus_tokens(tokens, lens, out, int(stride))


def fill_accept_out_cache_loc(
    accept_index: Tensor, out_cache_loc: Tensor, out: Tensor, size: int
) -> None:
    """Each of the first `size` indices that is not −1 appends `out_cache_loc[index]` to `out`."""
    check_count("size", size, 0)
    with Place(device := device_of("accept_index", accept_index)) as place:
        given = {"accept_index": accept_index, "out_cache_loc": out_cache_loc, "out": out}
        index, slots, kept = (_flat(place, device, *pair) for pair in given.items())
        _check_room("accept_index", index, size)
        _check_room("out", kept, size)
        index = index[:size]
        if not place.on_gpu:
            problem = f"accept_index must be from -1 to {len(slots) - 1}"
            place.require(lambda: (index >= -1) & (index < len(slots)), problem)
        place.ops.speculation.fill_accept_out_cache_loc(index, slots, kept)


def _flat(place: Place, device: str, name: str, tensor: Tensor) -> Tensor:
    rank = np.ndim(tensor)
    check(name, tensor, device, INTEGERS, (None,) * rank, packed=rank)
    return place.share(tensor).reshape(-1)


def _check_room(name: str, tensor: Tensor, needed: int) -> None:
    if len(tensor) < needed:
        raise ValueError(f"{name} has {len(tensor)} elements, but needs {needed}")
