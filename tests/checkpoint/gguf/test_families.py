"""Each family's GGUF layout, against the model in transformers that it was converted from."""

import gguf
import numpy as np
import pytest

from tests.support.converted import CASES, converted
from tests.support.engine import assert_matches, open_engine, random_prompt, run
from tests.support.gguf_file import write
from tests.support.tiny import oracle_logprobs
from whimbrel.checkpoint import open_checkpoint, open_config
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.estimate import check_room
from whimbrel.models import read_config


def check(path, oracle):
    engine, prompt = open_engine(path, device="cpu", max_model_len=80), random_prompt(70)
    (answer,) = run(engine, [prompt], max_tokens=1, logprobs=1, prompt_logprobs=1)
    assert_matches(prompt, answer, oracle_logprobs(oracle, prompt + answer.tokens), 1e-3)


@pytest.mark.parametrize("case", CASES)
def test_family(tmp_path, case):
    path, oracle = converted(case, tmp_path)
    check(path, oracle)
    shapes = open_config(str(path))  # as before a download
    check_room(shapes, read_config(shapes.config), EngineSettings(device="cpu"))


def test_experts_with_gate_and_up_in_one_stack(tmp_path):
    def fuse(tensors):
        halves = [tensors.pop(f"blk.1.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)

    check(*converted("glm4_moe", tmp_path, fuse))


@pytest.mark.parametrize(
    "case", ["gemma4_text", "gpt_oss", "granite", "mimo_v2_flash", "nemotron_h", "qwen3_next"]
)
def test_attention_with_q_k_and_v_in_one_tensor(tmp_path, case):
    def fuse(tensors):
        for name in [name for name in tensors if ".attn_v." in name]:
            parts = [tensors.pop(name.replace("attn_v", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)

    check(*converted(case, tmp_path, fuse))


def test_latent_attention_with_its_up_projection_whole(tmp_path):
    def join(tensors):
        for layer in range(2):
            keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
            whole = np.concatenate([keys.mT, values], axis=1)
            tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate(whole)

    check(*converted("deepseek_v2", tmp_path, join))


@pytest.mark.parametrize(("architecture", "cause"), [("clip", "mmproj"), ("rwkv7", "'rwkv7'")])
def test_other_architectures_are_refused_by_name(tmp_path, architecture, cause):
    write(gguf.GGUFWriter(tmp_path / "model.gguf", architecture))
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(str(tmp_path / "model.gguf"))
