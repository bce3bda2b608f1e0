"""Whole models with trained weights, in each format and under load, against transformers.

The oracle runs in float32 on the same rounded weights, so what differs is arithmetic alone.
"""

import random
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from filelock import FileLock

from tests.support import trained
from tests.support.calibration import take_calibrated
from tests.support.engine import open_engine, run
from tests.support.gpu import needs_gpu
from tests.support.serving import whimbrel
from whimbrel.backends.reference.rounding import quantize
from whimbrel.ops.weights import Dense

pytestmark = needs_gpu

DEVICE = "cuda"
STREAMS = [1, 16, 24, 60, 100, 256]
# Flags, and how far a logprob may be off: at worst, and on average.
FORMATS = {
    "bf16": ({}, 0.75, 0.04),
    "fp8": ({"quantization": "fp8"}, 3.0, 0.15),  # long products round their inputs too
    "int8": ({"quantization": "int8"}, 0.75, 0.04),
    "int4": ({"quantization": "int4"}, 0.75, 0.04),
    "int4-plain": ({"quantization": "int4", "calibrate": False}, 0.75, 0.04),
    "fp8-cache": ({"kv_cache_dtype": "fp8"}, 3.0, 0.15),
}


@pytest.fixture(scope="module", params=["published", "trained here"])
def checkpoint(request, tmp_path_factory, worker_id):
    """A folder, and a text in its tokens."""
    if request.param == "published":
        return trained.published()
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "trained"  # one for all workers
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            assert trained.train_small_model(folder, DEVICE) < 2  # guessing would give 5.5
    return folder, list(trained.TEXT.encode())


def open_oracle(folder, quantization, ops):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if ops.linear.deferred.needs_sample:
        take_calibrated(model, ops)
        return model.to(DEVICE)
    for name, parameter in model.named_parameters():
        if quantization and parameter.ndim == 2:
            scheme = "int8" if quantization == "int4" and ".layers." not in name else quantization
            rounded = quantize(Dense(parameter.detach().numpy()), scheme)
            parameter.data = torch.from_numpy(rounded.dequantize())
    return model.to(DEVICE)


@torch.no_grad()
def differences(oracle, prompts, answers):
    """Of the logprobs of each answer's tokens, and of their likeliest alternatives."""
    found = []
    for first in range(0, len(prompts), 32):
        pairs = list(zip(prompts, answers, strict=True))[first : first + 32]
        texts = [torch.tensor(prompt + answer.tokens) for prompt, answer in pairs]
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(DEVICE)
        entries = [
            (row, place, token, logprob)
            for row, (prompt, answer) in enumerate(pairs)
            for place, scored in enumerate(answer.logprobs, len(prompt) - 1)
            for token, logprob in [(scored.token, scored.logprob), *scored.top]
        ]
        *index, ours = map(list, zip(*entries, strict=True))
        found.append(oracle(padded).logits.log_softmax(-1)[tuple(index)].cpu().numpy() - ours)
    return np.abs(np.concatenate(found))


@pytest.mark.parametrize("name", FORMATS)
def test_every_number_of_streams(checkpoint, name, record_property):
    (folder, text), (flags, worst, mean) = checkpoint, FORMATS[name]
    sizes = {"max_total_tokens": 2**17, "max_model_len": 512}
    errors, draw = {}, random.Random(0)
    with closing(open_engine(folder, device=DEVICE, **sizes, **flags)) as engine:
        oracle = open_oracle(folder, flags.get("quantization"), engine.ops)
        for streams in STREAMS:
            starts = draw.sample(range(len(text) - 200), streams)
            prompts = [text[start : start + draw.randint(5, 200)] for start in starts]
            answers = run(engine, prompts, max_tokens=16, seed=0, logprobs=2, ignore_eos=True)
            found = differences(oracle, prompts, answers)
            errors[streams] = round(found.max().item(), 3), round(found.mean().item(), 4)
    record_property("worst and mean", errors)
    assert all(a <= worst and b <= mean for a, b in errors.values()), errors


def test_the_check_command(record_property):
    flags = "--device=cuda", "--quantization=int4", "--max-total-tokens=65536", "--threads=2"
    done = whimbrel("check", trained.published()[0], *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    record_property("table", done.stdout)
    assert any(row.split()[0] == "256" for row in done.stdout.splitlines())
