"""Collectives over Gloo, built on sends and receives, which start in the caller's thread.

Gloo's own go through a worker and take twice as long, and its all-gather far more.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from whimbrel.distributed.communicator import SMALL_BYTES, Communicator

Wait = Callable[[], object]


class _Peer:
    """The connection to one other rank.

    Gloo sends only once it has heard of a receive, so for small messages one is always posted.
    """

    def __init__(self, backend: Any, rank: int, timeout: timedelta) -> None:
        self._backend, self._rank, self._timeout = backend, rank, timeout
        self._sent, self._received = ([count(start, 2) for start in (0, 1)] for _ in range(2))
        self._spares: list[Tensor] = []
        self._inbox = self._post()

    def send(self, x: Tensor) -> Wait:
        tag = next(self._sent[x.nbytes <= SMALL_BYTES]) % 2**30
        return partial(self._backend.send([x], self._rank, tag).wait, self._timeout)

    def receive(self, x: Tensor) -> Wait:
        if x.nbytes > SMALL_BYTES:
            return self._receive(x, small=False)
        (memory, wait), self._inbox = self._inbox, self._post()

        def take() -> None:
            wait()
            x.copy_(memory[: x.nbytes].view(x.dtype).view(x.shape))
            self._spares.append(memory)

        return take

    def _post(self) -> tuple[Tensor, Wait]:
        memory = self._spares.pop() if self._spares else torch.empty(SMALL_BYTES, dtype=torch.uint8)
        return memory, self._receive(memory, small=True)

    def _receive(self, x: Tensor, *, small: bool) -> Wait:
        tag = next(self._received[small]) % 2**30
        return partial(self._backend.recv([x], self._rank, tag).wait, self._timeout)


class GlooCommunicator(Communicator):
    """Collectives between hosts' memories. A GPU's tensors pass through the host."""

    def __init__(self, backend: Any, timeout: timedelta) -> None:
        super().__init__(backend)
        others = ((self.rank + step) % self.size for step in range(1, self.size))
        self._peers = {rank: _Peer(backend, rank, timeout) for rank in others}
        self._memory = torch.empty(0, dtype=torch.uint8)

    def all_reduce(self, x: Tensor) -> None:
        if self.size == 2:  # where the order of the terms cannot matter
            own, theirs = x.cpu().contiguous(), self._spare(x)
            self._swap([own] * 2, [theirs] * 2)()
            x += theirs.to(x.device)
        else:
            super().all_reduce(x)

    def broadcast(self, x: Tensor) -> None:
        staged, none = x.cpu(), [torch.empty(0)] * self.size
        if self.rank:
            self._swap(none, [staged, *none[1:]])()
            x.copy_(staged)
        else:
            self._swap([staged] * self.size, none)()

    def all_gather(self, x: Tensor) -> Tensor:
        out = torch.empty(self.size, *x.shape, dtype=x.dtype)
        blocks = out.unbind()
        self._swap([blocks[self.rank].copy_(x)] * self.size, blocks)()
        return out.flatten(0, 1).to(x.device)

    def all_to_all(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], Tensor]:
        out = torch.empty(sum(received), *x.shape[1:], dtype=x.dtype)
        going, coming = x.cpu().contiguous().split(list(sent)), out.split(list(received))
        finish = self._swap(going, coming)
        coming[self.rank].copy_(going[self.rank])

        def wait() -> Tensor:
            finish()
            return out.to(x.device)

        return wait

    def all_to_all_ints(self, numbers: Sequence[int]) -> list[int]:
        """Send `numbers[r]` to each rank `r`, and return the numbers sent to this one."""
        ones = [1] * self.size
        return self.all_to_all(torch.tensor(numbers), ones, ones)().tolist()

    def broadcast_bytes(self, data: bytes = b"") -> bytes:
        """Return rank 0's `data` on every rank."""
        length = torch.tensor([len(data)])
        self.broadcast(length)
        message = _from_bytes(bytes(int(length)) if self.rank else data)
        self.broadcast(message)
        return message.numpy().tobytes()

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """On rank 0, return every rank's `data` that is not empty."""
        ones, none = [1] * self.size, [0] * self.size
        length = torch.tensor([len(data)])
        lengths = self.all_to_all(length, [1, *none[1:]], none if self.rank else ones)().tolist()
        messages = self.all_to_all(_from_bytes(data), [len(data), *none[1:]], lengths or none)()
        return [each.numpy().tobytes() for each in messages.split(lengths or none) if len(each)]

    def _spare(self, like: Tensor) -> Tensor:
        """Borrow host memory until the next call. Fresh pages would cost more than the sending."""
        if len(self._memory) < like.nbytes:
            self._memory = torch.empty(like.nbytes, dtype=torch.uint8)
        return self._memory[: like.nbytes].view(like.dtype).view(like.shape)

    def _swap(self, going: Sequence[Tensor], coming: Sequence[Tensor]) -> Callable[[], None]:
        """Start sending to each peer and receiving from it, apart from empty tensors."""
        waits = [peer.receive(coming[at]) for at, peer in self._peers.items() if coming[at].numel()]
        waits += [peer.send(going[at]) for at, peer in self._peers.items() if going[at].numel()]

        def wait() -> None:
            for each in waits:
                each()

        return wait


def _from_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
