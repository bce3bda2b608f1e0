"""The experts that a GEMV multiplies by."""

from typing import NamedTuple

from torch import Tensor


class Routes(NamedTuple):
    """With `experts`, a GEMV's `x` has a row for each token or pair, and its `out` for each pair.

    With `gains` too, a token's terms are summed into one row, and added to `shared`. That launch
    reads `experts` early, and so must follow one that has the same `experts` and no `gains`.
    """

    experts: Tensor | None = None  # int32 [tokens, top_k]; −1 adds nothing
    gains: Tensor | None = None  # float32 [tokens, top_k]
    shared: Tensor | None = None  # [tokens, rows]

    @property
    def shared_stride(self) -> int:
        return 0 if self.shared is None else self.shared.stride(0)

    def pairs_per_row(self, x: Tensor, out: Tensor) -> tuple[int, int]:
        """The pairs that share a row of `x`, and those that are summed into a row of `out`."""
        pairs = len(x) if self.experts is None else self.experts.numel()
        return pairs // len(x), pairs // len(out)


UNROUTED = Routes()
