"""Recurrent state through the whole engine, with a fake model that has no other cache."""

import json

import numpy as np
import pytest

from tests.support.engine import open_engine, random_prompt, run
from tests.support.gpu import open_gpu
from whimbrel.core.cache import CacheSpec
from whimbrel.models.base import Model, ModelConfig

VOCAB, MODULUS = 200, 65521  # float32 holds such a state exactly, and 16 bits do not


def advance(state, token):
    return (31 * state + token + 1) % MODULUS


def answer_alone(prompt, count):
    state, tokens = 0, list(prompt)
    for position in range(len(prompt) + count - 1):
        state = advance(state, tokens[position])
        tokens += [state % VOCAB] * (position + 1 == len(tokens))
    return tokens[len(prompt) :]


class Checksum(Model):
    """Its state is a checksum of all tokens so far, from which the next token follows."""

    def __init__(self, scope):
        self._ops = scope.ops
        self._cache = scope.declare_cache(CacheSpec((4,), "float32", kind="state"))

    def __call__(self, batch, tap=None):
        ops, slots = self._ops, self._cache.view(batch).slots
        logits = ops.tensor.scratch(len(batch.tokens), VOCAB, np.float32)
        ops.host_callback(_recur, self._cache.storage, slots, batch.tokens, batch.positions, logits)
        rows = batch.output_rows
        return logits if rows is None else ops.tensor.take_rows(logits, rows)

    def logits(self, hidden):
        return hidden


class ChecksumConfig(ModelConfig):
    context = 512

    def build(self, scope):
        return Checksum(scope)


def _recur(states, slots, tokens, positions, logits):
    logits[:] = 0
    columns = zip(slots.tolist(), tokens.tolist(), positions.tolist(), strict=True)
    for row, (page, token, position) in enumerate(columns):
        state = advance(int(states[page, 0, -1]) if page and position else 0, token)
        states[page], logits[row, state % VOCAB] = state, 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("whimbrel.models.find_model", lambda _: ChecksumConfig)
    monkeypatch.setattr("whimbrel.loader.device._open_gpu", lambda _, dtype, __: open_gpu(dtype))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": VOCAB}))
    return tmp_path


@pytest.mark.filterwarnings("ignore:divide by zero")  # in Triton's interpreter
@pytest.mark.parametrize("device", ["reference", "cpu", "torch:cpu", "cuda"])
def test_requests_resume_from_copies_of_a_snapshot(folder, device):
    flags = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "dtype": "float16"}
    engine = open_engine(folder, device=device, load_format="dummy", **flags)
    stem = random_prompt(130)
    for prompts, cached in [
        ([stem, random_prompt(5, seed=1)], [0, 0]),
        ([stem, [*stem, 7], stem[:100]], [128, 128, 0]),  # three decodes are padded to four
    ]:
        answers = run(engine, prompts, max_tokens=3, temperature=0)
        assert [answer.tokens for answer in answers] == [answer_alone(p, 3) for p in prompts]
        assert [answer.cached_tokens for answer in answers] == cached
