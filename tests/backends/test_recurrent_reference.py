"""The reference's recurrent ops against transformers' own PyTorch functions."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from tests.support.kernels import assert_close
from tests.support.latent import batch_for
from tests.support.recurrent import Conv, Delta, each_mixer, steps
from whimbrel.backends.reference import ReferenceBackend

TOKENS = 150


def tensors(*arrays):
    return (None if array is None else torch.tensor(array) for array in arrays)


def expected_conv(x, conv):
    x, weight, bias = tensors(x.T[None], conv.weight.T, conv.bias)
    convolve = inspect.unwrap(mamba2.causal_conv1d_fn)
    return convolve(x, weight, bias, "silu" if conv.silu else None)[0].T


def expected_delta(q, k, v, dt, beta, decay):
    *inputs, dt, beta = (x[None] for x in tensors(q, k, v, dt, beta))
    rate, bias = tensors(decay.rate, decay.bias)
    rule = inspect.unwrap(qwen3_5.torch_recurrent_gated_delta_rule)
    gates = -rate * softplus(dt + bias), beta.sigmoid()
    return rule(*inputs, *gates, use_qk_l2norm_in_kernel=True)[0][0]


def expected_mamba(q, k, v, dt, skip, decay):
    c, b, x, dt = (each[None] for each in tensors(q, k, v, dt))
    rate, bias, skip = tensors(decay.rate, decay.bias, skip)
    scan = inspect.unwrap(mamba2.mamba2_chunk_scan)
    return scan(x, dt, -rate, b, c, 16, skip, bias, dt_softplus=True, dt_limit=decay.limits)[0]


@each_mixer
@pytest.mark.parametrize("chunks", [[(0, TOKENS)], [(0, 2), (2, 1), (3, TOKENS - 3)]], ids=str)
def test_the_reference_matches_transformers(mixer, chunks):
    ops = ReferenceBackend()
    oracle = {Conv: expected_conv, Delta: expected_delta}.get(type(mixer), expected_mamba)
    expected = oracle(*mixer.arguments(ops, batch_for(ops, [(0, TOKENS)])))
    actual = steps(mixer, *([chunk] for chunk in chunks))(ops)
    assert_close(np.concatenate(actual), expected.numpy())
