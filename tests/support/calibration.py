"""What the tests of calibrated int4 share, on any back end."""

from functools import partial

import numpy as np
import torch

from tests.support.engine import random_prompt, run
from tests.support.tiny import oracle_logprobs, tiny_model
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.cpu.feedback import Rounder
from whimbrel.backends.cuda.linear.ops import expand
from whimbrel.backends.reference.rounding import quantize
from whimbrel.ops.weights import Dense

HADAMARD = (-1.0) ** np.bitwise_count(np.arange(64)[:, None] & np.arange(64))


def loss(engine, model, prompt=None):
    """The mean square of the errors in a prompt's logprobs."""
    prompt = prompt or random_prompt(200)
    (scored,) = run(engine, [prompt], max_tokens=0, prompt_logprobs=0)
    expected = oracle_logprobs(model, prompt)[np.arange(len(prompt) - 1), prompt[1:]]
    return np.square([row.logprob for row in scored.prompt_logprobs] - expected).mean()


def uneven(family, seed=0, **sizes):
    """A model whose norms make a few inputs large, as training does. Plain rounding ignores it."""
    model = tiny_model(family, seed, **sizes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
                weight *= 0.4
                weight[::16] = 3
    return model


def rotated(x):
    """Each block of 64 columns, times the Hadamard matrix."""
    return (x.reshape(*x.shape[:-1], x.shape[-1] // 64, 64) @ HADAMARD).reshape(x.shape)


def readable(values, bias=None):
    """A float weight whose rounding can be put off, as that of a checkpoint can."""
    return Dense(values, bias).read_by(lambda: values)


def round_for(deferred, run_sample):
    host = CpuBackend("float32", 1)
    deferred.close()
    deferred.round(run_sample, partial(Rounder, host.native), lambda share: None)


def floats_of(ops, matrix):
    """The floats `[rows, columns]` that a matrix on a GPU multiplies its inputs by."""
    stored = expand(ops.gpu, matrix, ops.linear.dtype).float().cpu().numpy()
    if matrix.input_scales is None:
        return stored
    return (rotated(stored) * matrix.input_scales.float().cpu().numpy()).astype(np.float32)


def take_calibrated(model, ops):
    """Give a Llama from transformers the weights that a GPU has rounded it to."""
    for weight in {model.model.embed_tokens.weight, model.lm_head.weight}:  # which may be one
        rounded = quantize(Dense(weight.detach().numpy()), "int8")
        weight.data = torch.from_numpy(rounded.dequantize())
    matrices = (target.matrix for target in ops.linear.deferred.targets)
    for layer in model.model.layers:
        a, m = layer.self_attn, layer.mlp
        fused = [a.q_proj, a.k_proj, a.v_proj], [a.o_proj], [m.gate_proj, m.up_proj], [m.down_proj]
        for modules in fused:
            values = torch.from_numpy(floats_of(ops, next(matrices)))
            sizes = [len(module.weight) for module in modules]
            for module, rows in zip(modules, values.split(sizes), strict=True):
                assert 0 < (rows - module.weight).norm() < 0.4 * rows.norm()
                module.weight.data = rows
