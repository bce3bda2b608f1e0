"""Keeps each running request's sampling settings on the device."""

import secrets
from collections.abc import Mapping
from itertools import compress

import numpy as np

from whimbrel.core.step import Chunks, NewRequest, StepPlan
from whimbrel.ops.backend import Backend
from whimbrel.ops.sampling import FloatParam, IntParam, SamplerState, Uses
from whimbrel.ops.tensor import Array

_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow, and changes nothing
_SUPPRESSED = -1e9  # finite, so that a grammar which allows nothing else still gets its token
_FLOAT_NAMES = [column.name.lower() for column in FloatParam]
_INT_NAMES = [column.name.lower() for column in IntParam]


class SamplingStates:
    """Owns the sampler's state on the device, which has a row for each request index."""

    def __init__(self, ops: Backend, max_num_seqs: int, vocab_size: int) -> None:
        self._ops, self._vocab_size = ops, vocab_size
        self.suppressed: list[int] = []  # tokens that no request draws
        # By request index, since to visit every request's params misses the CPU's caches.
        self._top_logprobs: list[int | None] = [None] * max_num_seqs
        rows = max_num_seqs + 1  # the last is for padding, and stays greedy
        self.state = SamplerState(
            floats=ops.zeros((rows, len(FloatParam)), np.float32),
            ints=ops.zeros((rows, len(IntParam)), np.int32),
            bias=ops.zeros((rows, vocab_size), np.float32),
            counts=ops.zeros((rows, vocab_size), np.int32),
            allowed=ops.zeros((rows, -(-vocab_size // 32)), np.int32),
            last_tokens=ops.zeros((rows,), np.int32),
        )

    def assign(self, new_request: NewRequest, *, constrained: bool) -> None:
        """Write the rows of a request that starts, or resumes after preemption."""
        params, req_index, state = new_request.request.params, new_request.req_index, self.state
        self._top_logprobs[req_index] = params.logprobs
        uses = Uses.ALLOWED if constrained else Uses(0)
        if params.logit_bias or self.suppressed:
            uses |= Uses.BIAS
            bias = np.zeros(self._vocab_size, np.float32)
            if params.logit_bias:
                bias[list(params.logit_bias)] = list(params.logit_bias.values())
            bias[self.suppressed] = _SUPPRESSED
            self._ops.write(state.bias[req_index], bias)
        if params.penalizes:
            uses |= Uses.COUNTS
            counts = 2 * np.bincount(np.array(new_request.answer, int), minlength=self._vocab_size)
            counts[new_request.request.prompt] |= 1
            self._ops.write(state.counts[req_index], counts.astype(np.int32))

        seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        values = vars(params) | {  # every other column holds its field as it is
            "temperature": params.temperature if params.temperature >= _GREEDY_BELOW else 0,
            "top_k": params.top_k if 0 < params.top_k < self._vocab_size else 0,
            "seed_low": seed % 2**32,
            "seed_high": seed >> 32,
            "uses": uses,
        }
        floats = np.array([values[name] for name in _FLOAT_NAMES], np.float32)
        ints = np.array([values[name] for name in _INT_NAMES], np.int64)
        self._ops.write(state.floats[req_index], floats)
        self._ops.write(state.ints[req_index], ints.astype(np.int32))  # a seed's words wrap

    def max_top_logprobs(self, chunks: Chunks) -> int | None:
        """The most alternatives that a sampling chunk asks for; `None` if none wants logprobs."""
        tops = {self._top_logprobs[index] for index in compress(chunks.req_indices, chunks.samples)}
        return max((top for top in tops if top is not None), default=None)

    def allow(self, plan: StepPlan, masks: Mapping[int, Array]) -> None:
        """Write the masks of the tokens allowed next. `masks` is keyed by request id."""
        if not masks:
            return
        for request, req_index in zip(plan.requests, plan.chunks.req_indices, strict=True):
            if request.id in masks:
                self._ops.write(self.state.allowed[req_index], masks[request.id])
