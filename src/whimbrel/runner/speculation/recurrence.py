"""Runs draft tokens through recurrent layers without leaving them in the state.

A state cannot be cut back, and a copy for each draft token would take gigabytes. So a pass that
verifies stores no state, but keeps the inputs of its recurrent ops. Once the accepted tokens are
known, those ops alone run again, and store the state after the last accepted row.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Convolution, Decay, RecurrentOps
from whimbrel.ops.tensor import Tensor


class RecurrentCall(NamedTuple):
    """One recurrent op of a forward pass. It is a tuple, so that a recording can return it."""

    op: Callable[..., Tensor]  # with all its arguments but `inputs` and `keep`
    inputs: tuple[Tensor, ...]  # scratch
    requests: slice  # of the pass: fewer than all in a micro-batch

    def run(self, keep: Tensor) -> Tensor:
        return self.op(*self.inputs, keep=keep[self.requests])


@contextmanager
def keeping_rows(ops: Backend, batch: Batch, keep: Tensor) -> Iterator[list[RecurrentCall]]:
    """Have states take in only each request's first `keep` rows of `batch`, and list the calls."""
    usual = ops.recurrent
    ops.recurrent = recorder = _Recorder(usual, batch, keep)
    try:
        yield recorder.calls
    finally:
        ops.recurrent = usual


def commit_rows(calls: Iterable[RecurrentCall], keep: Tensor) -> None:
    """Advance the states by each request's first `keep` rows of a pass that kept none."""
    for call in calls:
        call.run(keep)


class _Recorder(RecurrentOps):
    """Passes each op on with one `keep`, and notes it in `calls`."""

    def __init__(self, ops: RecurrentOps, batch: Batch, keep: Tensor) -> None:
        self._ops, self._micro_batches, self._keep = ops, batch.micro_batches, keep
        self.calls: list[RecurrentCall] = []

    def causal_conv(
        self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch, keep: Tensor | None = None
    ) -> Tensor:
        return self._call(self._ops.causal_conv, (x,), batch, conv=conv, state=state)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        inputs = q, k, v, dt, beta
        return self._call(self._ops.gated_delta_rule, inputs, batch, decay=decay, state=state)

    def selective_scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        skip: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        op = self._ops.selective_scan
        return self._call(op, (q, k, v, dt), batch, skip=skip, decay=decay, state=state)

    def _call(
        self, op: Callable[..., Tensor], inputs: tuple[Tensor, ...], batch: Batch, **lasting: Any
    ) -> Tensor:
        parts = (it.requests for it in self._micro_batches if it.query_starts is batch.query_starts)
        requests = next(parts, slice(batch.key_lengths.shape[0]))
        self.calls.append(RecurrentCall(partial(op, batch=batch, **lasting), inputs, requests))
        return self.calls[-1].run(self._keep)
