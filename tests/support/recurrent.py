"""The part of `op_suite` that tests the ops of recurrent layers. This module needs only NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.latent import agree, batch_for, host, inputs, numbers
from tests.support.op_coverage import covers
from whimbrel.ops.recurrent import Convolution, Decay

PAGES = 64  # more than `batch_for` uses


class Mixer:
    """One op with random weights. A token always gets the same inputs, as columns of wider rows."""

    def state(self, ops):
        """A cache in which every page holds NaN."""
        return ops.upload(np.full((PAGES, 1, self.size), np.nan, np.float32))

    def run(self, ops, state, requests, keep=None, **columns):
        """The outputs for (cached, new) token counts."""
        batch = batch_for(ops, requests, **columns)
        keep = None if keep is None else ops.upload(np.array(keep, np.int32))
        return getattr(ops.recurrent, self.op)(*self.arguments(ops, batch), state, batch, keep)


def strided(ops, batch, seed, *shape):
    rows = inputs(ops, batch, seed, int(np.prod(shape)) + 32)[:, 16:-16]
    return ops.view(rows, (rows.shape[0], *shape))


@dataclass
class Conv(Mixer):
    channels: int
    taps: int
    plain: bool = False  # without a bias or SiLU
    op = "causal_conv"

    @property
    def size(self):
        return (self.taps - 1) * self.channels

    def arguments(self, ops, batch):
        weight = ops.upload(numbers(0, self.taps, self.channels))
        bias = None if self.plain else ops.upload(numbers(1, self.channels))
        return strided(ops, batch, 0, self.channels), Convolution(weight, bias, not self.plain)


@dataclass
class Scan(Mixer):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    limits: tuple[float, float] = (0.0, np.inf)

    @property
    def size(self):
        return self.heads * self.key_dim * self.value_dim

    def arguments(self, ops, batch):
        q, k = (strided(ops, batch, seed, self.key_heads, self.key_dim) for seed in (0, 1))
        v = strided(ops, batch, 2, self.heads, self.value_dim)
        # From heads that remember hundreds of tokens to one that forgets at once.
        rate = np.geomspace(0.005, 16, self.heads, dtype=np.float32)
        decay = Decay(ops.upload(rate), ops.upload(numbers(3, self.heads)), self.limits)
        return q, k, v, strided(ops, batch, 4, self.heads), self.own_argument(ops, batch), decay


class Delta(Scan):
    op = "gated_delta_rule"

    def own_argument(self, ops, batch):
        return strided(ops, batch, 5, self.heads)


class Mamba(Scan):
    op = "selective_scan"

    def own_argument(self, ops, batch):
        return ops.upload(numbers(5, self.heads))


MIXERS = [
    Conv(531, 4),
    Conv(32, 3, plain=True),
    Delta(2, 4, 32, 16),
    Delta(1, 3, 19, 11),
    Mamba(2, 4, 16, 16, (0, 1e308)),
    Mamba(1, 3, 21, 7, (0.3, 1.5)),
]
each_mixer = pytest.mark.parametrize("mixer", MIXERS, ids=str)


def steps(mixer, *batches):
    """What `agree` runs: the outputs of some steps, each a list of requests or that and `keep`.

    A state's layout is the back end's own, so only a later step can show that it is right.
    """

    def run(ops):
        state = mixer.state(ops)
        arguments = (each if isinstance(each, tuple) else (each,) for each in batches)
        outputs = (host(ops, mixer.run(ops, state, *each)) for each in arguments)
        return tuple(output.astype(np.float32) for output in outputs)

    return run


class Suite:
    @covers("recurrent.causal_conv", "recurrent.gated_delta_rule", "recurrent.selective_scan")
    def test_recurrent_ops_without_rows(self, ops):
        for mixer in MIXERS:
            agree(ops, steps(mixer, []))

    @each_mixer
    def test_recurrent_prompts_and_decodes(self, ops, mixer):
        fresh = [(0, 1), (0, 2), (0, 66)]  # two of them shorter than the convolution
        resumed = [(1, 1), (2, 70), (66, 2)]
        decodes = [(2, 1), (0, 1), (68, 1)]  # the second takes over a used page
        agree(ops, steps(mixer, fresh, resumed, decodes, [(3, 1), (1, 1)]))

    @each_mixer
    def test_recurrent_state_takes_in_only_the_kept_rows(self, ops, mixer):
        drafts = [(3, 4), (3, 4), (0, 4)]
        verify, commit = (drafts, [0, 0, 0]), (drafts, [0, 4, 2])
        after = [(3, 1), (7, 1), (2, 1)]
        last = [(4, 1), (8, 1), (3, 1)]
        agree(ops, steps(mixer, [(0, 3), (0, 3)], verify, commit, (after, [1, 0, 1]), last))
