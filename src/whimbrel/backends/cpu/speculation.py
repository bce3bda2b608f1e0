"""Speculation on the CPU: the ops that have C++ kernels, over those in Python."""

from collections.abc import Callable

from whimbrel import _native
from whimbrel.ops.host_speculation import HostSpeculation
from whimbrel.ops.speculation import Tree
from whimbrel.ops.tensor import Array, Tensor


class CpuSpeculation(HostSpeculation):
    def __init__(self, native: _native.Cpu, submit: Callable[[Callable[[], object]], None]) -> None:
        super().__init__(submit)
        self._native = native

    def fill_bonus_tokens(self, tokens: Array, lens: Array, bonus: Array, stride: int) -> None:
        self._native.fill_bonus_tokens(tokens, lens, bonus, stride)

    def fill_accept_out_cache_loc(self, index: Array, slots: Array, out: Array) -> None:
        self._native.fill_accept_out_cache_loc(index, slots, out)

    def compact(self, cache: Tensor, slots: Array, tree: Tree) -> None:
        if isinstance(cache, _native.Cache):
            targets = slots.reshape(len(tree.accept_lens), tree.shape.nodes)
            self._native.compact(cache, tree.accept_slots, tree.accept_lens, targets)
        else:
            super().compact(cache, slots, tree)
