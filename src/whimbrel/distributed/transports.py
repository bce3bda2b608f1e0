"""The transports that bring rows of data-parallel replicas to an MLP sharded over all ranks."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import pad

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.distributed.communicator import Communicator, sum_in_order
from whimbrel.distributed.group import ProcessGroup, as_torch
from whimbrel.distributed.ranks import Compute, Place, Rows, Shared, Transport
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor

_WORTH_COUNTING = 0.2  # of the traffic


class _BetweenReplicas(Transport):
    def __init__(self, world: ProcessGroup, replica: Communicator | None) -> None:
        """`replica` is None if each has one rank."""
        self._world, self._ops, self._comm, self._replica = world, world.ops, world.comm, replica
        self._in_replica = Place(replica.rank, replica.size) if replica else Place()
        self._index = world.comm.rank // self._in_replica.size  # of the replica

    def _without_padding(self, rows: Rows, batch: Batch) -> None:
        """Set the expert ids of padding rows to −1, so that no expert runs them."""

        def work(slots: torch.Tensor, ids: torch.Tensor) -> None:
            ids.masked_fill_((slots // self._ops.page_size == RESERVED_PAGE)[:, None], -1)

        if rows.ids is not None and batch.output_rows is None:  # else the rows may be fewer
            self._world.run(work, batch.slots, rows.ids)

    def _scratch_like(self, count: int, like: Rows) -> list[Tensor]:
        types = self._ops.activation_dtype, np.dtype(np.float32), np.dtype(np.int32)
        pairs = zip(_given(like), types, strict=False)
        return [self._ops.tensor.scratch(count, part.shape[1], dtype) for part, dtype in pairs]

    def _part(self, most: int) -> slice:
        """This rank's rows, if those of its replica are padded to at least `most`."""
        each = -(-most // self._in_replica.size)
        return slice(self._in_replica.at * each, (self._in_replica.at + 1) * each)

    def _rejoin(self, part: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_((self._replica.all_gather(part) if self._replica else part)[: len(out)])


class Gather(_BetweenReplicas):
    """A transport that gives every rank every row.

    The max form pads each replica to the largest, for an all-gather and a reduce-scatter. Where
    that would be mostly padding, the sum form adds up buffers that are zero but for one's own rows.
    """

    def __init__(self, world: ProcessGroup, replica: Communicator | None) -> None:
        super().__init__(world, replica)
        self.place = world.place

    def __call__(
        self, rows: Rows, batch: Batch, compute: Compute, shared: Shared | None = None
    ) -> Tensor:
        assert batch.dp_metadata
        self._without_padding(rows, batch)
        counts, comm = batch.dp_metadata.tokens, self._comm
        part, start = self._part(max(counts)), sum(counts[: self._index])
        pads = 2 * sum(counts) >= len(counts) * max(counts)
        total = comm.size * (part.stop - part.start) if pads else sum(counts)
        given = _given(rows)

        def gather(*tensors: torch.Tensor) -> None:
            words = _pack(*tensors[: len(given)])
            if pads:
                words = comm.all_gather(_padded(words[part], part.stop - part.start))
            else:
                words = _padded(words[: 0 if self._in_replica.at else None], total, start)
                comm.all_reduce(words)
            _unpack(words, *tensors[len(given) :])

        def scatter(partial: torch.Tensor, out: torch.Tensor) -> None:
            if pads:
                self._rejoin(comm.reduce_scatter(partial), out)
            else:
                comm.all_reduce(partial)
                out.copy_(partial[start : start + len(out)])

        everyone, out = self._scratch_like(total, rows), self._ops.tensor.scratch(*rows.x.shape)
        if total:
            self._world.run(gather, *given, *everyone)
            partial = compute(Rows(*everyone), shared(everyone[0]) if shared else None)
            self._world.run(scatter, partial, out)
        return out


class AllToAll(_BetweenReplicas):
    """A transport that sends a row, once, to each rank that holds some of its experts.

    That needs an exchange of counts. A recording cannot wait for one, and with few groups it saves
    little; then every row goes to every rank. Each rank holds the shared expert whole, and runs it
    on its own rows while it waits.
    """

    def __init__(
        self,
        world: ProcessGroup,
        replica: Communicator | None,
        groups: int,
        pause: Callable[[], None],
    ) -> None:
        """`pause` lets the other micro-batch compute."""
        super().__init__(world, replica)
        self.place, self._groups, self._pause = Place(), groups, pause

    def __call__(
        self, rows: Rows, batch: Batch, compute: Compute, shared: Shared | None = None
    ) -> Tensor:
        assert batch.dp_metadata
        run, out = self._world.run, self._ops.tensor.scratch(*rows.x.shape)
        if not any(batch.dp_metadata.tokens):
            return out
        assert rows.ids is not None
        self._without_padding(rows, batch)
        counts, size = batch.dp_metadata.tokens, self._in_replica.size
        part = self._part(counts[self._index])
        own = Rows(*(each[part] for each in _given(rows)))
        exchange = _Exchange(self._comm, [-(-n // size) for n in counts for _ in range(size)])
        spared = (1 - 1 / self._groups) ** rows.ids.shape[1]  # of the ranks, by a random row
        if spared > _WORTH_COUNTING and not batch.dp_metadata.recorded:
            owners = as_torch(own.ids) // (rows.experts // self._groups)
            exchange.count(owners, self._groups, self._world)

        run(exchange.dispatch, *_given(own))
        self._pause()
        arrived = self._scratch_like(exchange.arrivals, rows)
        run(exchange.receive, *arrived)
        run(exchange.combine, compute(Rows(*arrived), None))
        beside = [shared(own.x)] if shared else []
        self._pause()
        run(lambda whole, *more: self._rejoin(exchange.total(*more), whole), out, *beside)
        return out


class _Exchange:
    """One rank's dispatch and combine in one layer."""

    def __init__(self, comm: Communicator, rows: list[int]) -> None:
        """Each rank has at most so many `rows`."""
        self._comm, self._rows = comm, rows[comm.rank]
        self._order: torch.Tensor | None = None  # of the rows that are sent, rank by rank
        self._sent, self._received = [self._rows] * comm.size, rows
        self._waits: list[Callable[[], torch.Tensor]] = []

    @property
    def arrivals(self) -> int:
        return sum(self._received)

    def count(self, owners: torch.Tensor, groups: int, world: ProcessGroup) -> None:
        """Send a row only where it is needed. `owners` has the group of each of its experts."""
        ranks = torch.arange(self._comm.size) // (self._comm.size // groups)
        needed = (owners.cpu()[None] == ranks[:, None, None]).any(-1)  # [ranks, rows]
        self._order, self._sent = needed.nonzero()[:, 1].to(owners.device), needed.sum(1).tolist()
        self._received = world.hosts.all_to_all_ints(self._sent)

    def dispatch(self, *parts: torch.Tensor) -> None:
        words = _pack(*parts)
        if self._order is None:
            words = _padded(words, self._rows).repeat(self._comm.size, 1)
        else:
            words = words[self._order]
        self._waits.append(self._comm.all_to_all(words, self._sent, self._received))

    def receive(self, *parts: torch.Tensor) -> None:
        _unpack(self._waits.pop()(), *parts)

    def combine(self, outputs: torch.Tensor) -> None:
        # A copy, since a recording may reuse the memory of `outputs` while this is in flight.
        self._waits.append(self._comm.all_to_all(outputs.clone(), self._received, self._sent))

    def total(self, shared: torch.Tensor | None = None) -> torch.Tensor:
        """Wait for the combine, and add up its terms in the order of the ranks."""
        terms = self._waits.pop()()
        total: torch.Tensor
        if self._order is None:
            total = sum_in_order(terms.unflatten(0, (self._comm.size, self._rows)))
        else:
            total = terms.new_zeros(self._rows, terms.shape[1], dtype=torch.float32)
            blocks = self._order.split(self._sent), terms.float().split(self._sent)
            for rows, block in zip(*blocks, strict=True):
                total.index_add_(0, rows, block)
        if shared is not None:
            total[: len(shared)] += shared
        return total.to(terms.dtype)


def _given(rows: Rows) -> list[Tensor]:
    return [rows.x] if rows.ids is None else [rows.x, rows.weights, rows.ids]


def _pack(x: torch.Tensor, *route: torch.Tensor) -> torch.Tensor:
    """Pack rows and routes as int32, which adds up exactly. A row of zeros is routed nowhere."""
    if not route:
        return x.contiguous().view(torch.int32)
    weights, ids = route
    return torch.cat([_pack(x), _pack(weights), ids + 1], dim=1)


def _unpack(words: torch.Tensor, *parts: torch.Tensor) -> None:
    targets = [part.view(torch.int32) for part in parts]
    columns = words.split([target.shape[1] for target in targets], dim=1)
    for target, source in zip(targets, columns, strict=True):
        target.copy_(source)
    if len(parts) > 1:
        parts[-1].sub_(1)


def _padded(words: torch.Tensor, rows: int, start: int = 0) -> torch.Tensor:
    return pad(words, (0, 0, start, rows - start - len(words)))
