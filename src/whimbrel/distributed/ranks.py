"""The interfaces through which layers reach other ranks, implemented for a single rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from whimbrel.core.errors import SettingsError
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Place(NamedTuple):
    """A rank's index among the `size` ranks that shard something."""

    at: int = 0
    size: int = 1

    def span(self, length: int, unit: int = 1) -> slice:
        """This rank's shard of `length`, aligned to `unit`, which is halved until all have some."""
        while unit % 4 == 0 and length <= unit * (self.size - 1):
            unit //= 2
        each, more = divmod(-(-length // unit), self.size)
        if not each:
            raise SettingsError(f"a width of {length} is too little to share among {self.size}")
        start, stop = (unit * (each * rank + min(rank, more)) for rank in (self.at, self.at + 1))
        return slice(start, min(stop, length))

    def heads(self, count: int, name: str, *, copies: bool = False) -> slice:
        """This rank's equal shard of `count` heads. With `copies`, ranks may hold the same one."""
        if copies and self.size % count == 0:
            first = self.at * count // self.size
            return slice(first, first + 1)
        if count % self.size:
            raise SettingsError(f"{self.size} ranks cannot share the model's {count} {name} evenly")
        return self.span(count)


def widen(span: slice, width: int) -> slice:
    """Convert a slice of heads to a slice of their values, with `width` values in a head."""
    return slice(span.start * width, span.stop * width)


class Group:
    """Ranks that work on the same rows. All of them call each method, in the same order."""

    place = Place()

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce `x`, in place."""
        return x

    def join(self, x: Tensor, width: int, unit: int = 1) -> Tensor:
        """All-gather `[rows, width]`, of which `x` is the columns `place.span(width, unit)`."""
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""

    def look_up(self, ids: Tensor, span: slice, find: Callable[[Tensor], Tensor]) -> Tensor:
        """Look up rows of a sharded table. `find` does so in this rank's shard, `span`."""
        return find(ids)

    def within(self, ids: Tensor, span: slice) -> Tensor:
        """Make `ids` relative to the start of `span`, with −1 for those outside it."""
        return ids

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """All-gather integers between hosts: a list for each rank."""
        return [list(numbers)]


class Rows(NamedTuple):
    """The input of an MLP, with the router's choices if it has experts."""

    x: Tensor  # [tokens, hidden]
    weights: Tensor | None = None  # [tokens, top_k]
    ids: Tensor | None = None  # the same; −1 in padding
    experts: int = 0  # that the ids choose from


Compute = Callable[[Rows, Tensor | None], Tensor]
"""A function that computes this rank's partial output for rows, plus its second argument."""

Shared = Callable[[Tensor], Tensor]
"""A function that runs a shared expert."""


class Transport:
    """Brings rows to the ranks that hold an MLP, and the sum of their outputs back.

    This one is for ranks that all have the same rows already.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.place = group.place  # among those that share a dense MLP or a shared expert

    def __call__(
        self, rows: Rows, batch: Batch, compute: Compute, shared: Shared | None = None
    ) -> Tensor:
        return self._group.sum(compute(rows, shared(rows.x) if shared else None))


_ALONE = Group()


@dataclass(frozen=True)
class Ranks:
    """One rank's groups and transports. Between branches, a replica's ranks hold all its rows."""

    world: Group = _ALONE
    replica: Group = _ALONE  # shares attention, the embedding and the head
    mlp: Transport = field(default_factory=lambda: Transport(_ALONE))
    experts: Transport = field(default_factory=lambda: Transport(_ALONE))
    expert_groups: int = 1
    neighbours: int = 1  # ranks whose caches are in the same memory, this one included
    interleave: Callable[..., None] | None = None  # `Interleaver.run`, with two-batch overlap

    @property
    def replicas(self) -> int:
        return self.world.place.size // self.replica.place.size

    @property
    def expert_places(self) -> tuple[Place, Place]:
        """This rank's place among the expert-parallel groups, and its place within its own."""
        at, size = self.world.place
        each = size // self.expert_groups
        return Place(at // each, self.expert_groups), Place(at % each, each)

    def least(self, number: int) -> int:
        """The minimum of `number` over all ranks."""
        return min(each for (each,) in self.world.exchange([number]))
