"""Recurrent layers' ops in PyTorch. States are laid out as in the CUDA back end."""

from collections.abc import Callable
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.encodings import repeated
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import L2_EPS, Convolution, Decay, RecurrentOps

_CHUNK = 64  # tokens; more than any request has that comes with `keep`

Step = Callable[..., tuple[Tensor, Tensor]]
"""Runs one chunk of some requests, and returns its outputs and their new states.

It takes their states `[requests, size]`, the rows that those take in, as bool `[requests, rows]`,
and then each of the op's inputs, as float32 `[requests, rows, …]`.
"""


class TorchRecurrent(TorchOps, RecurrentOps):
    def causal_conv(
        self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch, keep: Tensor | None = None
    ) -> Tensor:
        def step(earlier: Tensor, kept: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            taps, channels = conv.weight.shape
            inputs = torch.cat([earlier.unflatten(1, (taps - 1, channels)), x], dim=1)
            y = (inputs.unfold(1, taps, 1) * conv.weight.T).sum(dim=3)
            y = y if conv.bias is None else y + conv.bias
            last = kept.sum(dim=1, keepdim=True) + self.arange(taps - 1)
            return silu(y) if conv.silu else y, inputs.take_along_dim(last[..., None], dim=1)

        return self._scan(step, (x,), state, batch, keep)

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
        def step(s: Tensor, kept: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            v, q, k, dt, beta = inputs
            q, k = (x * (x.square().sum(dim=3, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
            log_decay = -decay.rate * _step_size(dt, decay)
            return _chunk(s, kept, q * k.shape[3] ** -0.5, k, v, log_decay, beta.sigmoid())

        return self._scan(step, (v, q, k, dt, beta), state, batch, keep)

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
        def step(s: Tensor, kept: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
            v, q, k, dt = inputs
            delta = _step_size(dt, decay)
            y, s = _chunk(s, kept, q, k, delta[..., None] * v, -decay.rate * delta)
            return y + skip[:, None] * v, s

        return self._scan(step, (v, q, k, dt), state, batch, keep)

    def _scan(
        self,
        step: Step,
        inputs: tuple[Tensor, ...],
        state: Tensor,
        batch: Batch,
        keep: Tensor | None,
    ) -> Tensor:
        """Run `step` over each request's chunks. The output is shaped as the first input."""

        def run(requests: slice, count: int, out: Tensor, *inputs: Tensor) -> None:
            pages = batch.pages[batch.page_starts[requests]]
            s = state[pages, 0].where(batch.key_lengths[requests, None] > count, 0)
            kept = self.arange(count) < (count if keep is None else keep[requests, None])
            for first in range(0, count, _CHUNK):
                rows = slice(first, first + _CHUNK)
                given = (x[:, rows].float() for x in inputs)
                out[:, rows], s = step(s, kept.expand(len(s), -1)[:, rows], *given)
                s = s.flatten(1)
            state[pages, 0] = s

        def work(*tensors: Tensor) -> None:
            """Run neighbouring requests that have as many rows together."""
            starts = range(len(tensors[0]) + 1) if decodes else batch.query_starts.tolist()
            counts = [end - start for start, end in pairwise(starts)]
            for count, equals in groupby(range(len(counts)), counts.__getitem__):
                alike = list(equals) if count else []
                for piece in pieces(len(alike), state.shape[2] * min(count, _CHUNK)):
                    first, end = alike[0] + piece.start, alike[0] + piece.stop
                    own = (x[starts[first] : starts[end]] for x in tensors)
                    run(slice(first, end), count, *(x.unflatten(0, (-1, count)) for x in own))

        out = inputs[0].new_empty(inputs[0].shape)
        decodes = batch.decodes == len(batch.key_lengths) == len(out)
        self.call(work, out, *inputs, waits=not decodes)
        return out


def _step_size(dt: Tensor, decay: Decay) -> Tensor:
    return softplus(dt + decay.bias).clamp(*decay.limits)


def _chunk(
    s: Tensor,
    kept: Tensor,
    q: Tensor,
    k: Tensor,
    u: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `Step` of `S ← exp(log_decay) · S + u · kᵀ` with outputs `S·q`, as matrix products.

    Given `beta`, it is the delta rule: `u` is first replaced by `beta · (u − S·k)`, which for all
    rows at once is a triangular system.
    """
    heads, value_dim = u.shape[2:]
    q, k = (repeated(x, heads // x.shape[2], dim=2).transpose(1, 2) for x in (q, k))
    s, u = s.unflatten(1, (heads, value_dim, -1)), u.transpose(1, 2)
    log_decay, kept = log_decay.mT[..., None], kept[:, None, :, None]
    from_start, between = log_decay.cumsum(dim=2).exp(), _decays_between(log_decay)
    if beta is not None:
        beta = beta.mT[..., None]
        system, known = beta * between * (k @ k.mT), beta * (u - from_start * (k @ s.mT))
        u = _solve(system, known)
    y = from_start * (q @ s.mT) + (between * (q @ k.mT)) @ u

    log_decay = log_decay * kept
    to_end = _decays_between(log_decay)[:, :, -1, :, None] * kept
    return y.transpose(1, 2), log_decay.sum(dim=2, keepdim=True).exp() * s + (to_end * u).mT @ k


def _solve(system: Tensor, known: Tensor) -> Tensor:
    """Solve a lower triangular system whose diagonal counts as ones."""
    if system.shape[-1] == 1:
        return known
    solved: Tensor = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    return solved


def _decays_between(log_decay: Tensor) -> Tensor:
    """`[…, rows, 1]` → `[…, rows, rows]`: the decay from row `j` to row `i ≥ j`, and otherwise 0.

    Each has a sum of its own, since differences of one running sum would lose the small terms.
    """
    terms = log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2])
    return terms.tril(-1).cumsum(dim=-2).exp().tril()
