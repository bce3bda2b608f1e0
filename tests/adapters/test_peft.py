"""Adapters that each request chooses, against PEFT."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import toy
from tests.support.adapters import (
    ATTENTION,
    EVERYTHING,
    PROMPTS,
    adapted,
    answer,
    assert_matches_peft,
    logprobs,
)
from tests.support.gguf_file import gguf_checkpoint
from tests.support.tiny import FAMILIES, save, tiny_model
from tests.support.vision import SCORED, asking, picture
from whimbrel import LLM, LoRARequest, WhimbrelError

FLAGS = {"enable_lora": True, "device": "cpu", "threads": 1, "max_total_tokens": 2048}
EXACT = FLAGS | {"dtype": "float32"}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {r"0\.self_attn\.k_proj": 9, "k_proj": 2, "proj": 1, "up_proj": 7},
    "alpha_pattern": {"v_proj": 1.5, r"layers\.1\..*": 3},
}
FIXED = ("kv_b_proj", "embed_tokens_per_layer", "o_a_proj", "o_b_proj")  # which we refuse
FIXED_IN_PEFT = {"llama4_text": ("router",), "nemotron_h": ("out_proj",)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder, and for three adapters and then none, their requests and their oracles."""
    root, model = tmp_path_factory.mktemp("lora"), tiny_model("llama")
    pairs = [
        adapted(model, root / "all", 1, EVERYTHING),
        adapted(model, root / "patterns", 2, **PATTERNS),
        adapted(model, root / "few", 3, ["q_proj", "v_proj", "up_proj"], layers_to_transform=[1]),
        (None, model),
    ]
    return save(model, root / "base"), *map(list, zip(*pairs, strict=True))


@pytest.fixture(scope="module")
def llm(llama):
    with LLM(llama[0], **EXACT) as llm:
        yield llm


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_loras": 2, "max_num_batched_tokens": 16, "max_num_seqs": 4},
        pytest.param({"device": "reference"}, marks=pytest.mark.slow),
        {"device": "torch:cpu"},
        pytest.param({"tp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mixed_batch_matches_peft(llama, flags):
    folder, requests, oracles = llama
    with LLM(folder, **EXACT | flags) as llm:
        assert_matches_peft(answer(llm, requests, prompt_logprobs=0), oracles)
        assert_matches_peft(answer(llm, requests[::-1]), oracles[::-1])


@pytest.mark.parametrize("draft", [pytest.param("ngram", marks=pytest.mark.slow), "itself"])
def test_speculation_changes_no_answer(llama, llm, draft):
    folder, requests, _ = llama
    flags = {"speculative": folder if draft == "itself" else draft, "speculative_adaptive": False}
    prompts = [prompt[:5] * 6 for prompt in PROMPTS]
    with LLM(folder, **EXACT | flags) as drafting:
        ours, plain = (
            answer(each, requests, prompts, max_tokens=24, temperature=0)
            for each in (drafting, llm)
        )
        assert drafting._engine.load().verified
    assert list(map(logprobs, ours)) == list(map(logprobs, plain))


@pytest.mark.parametrize(
    "family",
    [name if name == "phi3" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_every_family(family, tmp_path):
    model = tiny_model(family)
    kinds = torch.nn.Linear, torch.nn.Embedding
    fixed = FIXED + FIXED_IN_PEFT.get(family, ()) + ("lm_head",) * family.startswith("gemma")
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, kinds) and not name.endswith(fixed)
    ]
    request, tuned = adapted(model, tmp_path / "adapter", targets=targets)
    with LLM(save(model, tmp_path / "base"), **EXACT) as llm:
        assert_matches_peft(answer(llm, [request, None], prompt_logprobs=0), [tuned, model], 2e-3)
        assert_matches_peft(answer(llm, [None, request]), [model, tuned], 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_an_image_with_and_without_an_adapter(vision, kind, tmp_path):
    base, image = vision(kind), picture(75, 41)
    request, tuned = adapted(base.model, tmp_path, targets=r".*(language|text)_model.*_proj")
    with base.open(enable_lora=True) as llm:
        for own, oracle in (None, base), (request, replace(base, model=tuned)):
            (result,) = llm.chat(asking(image, "What?"), SCORED, lora_request=own, use_tqdm=False)
            oracle.check(result, [image])


def test_gguf_with_its_permuted_queries_and_keys(tmp_path):
    path, model = gguf_checkpoint(tmp_path, {"ffn_up": "Q4_0", ".*": "Q8_0"})
    request, tuned = adapted(model, tmp_path / "adapter", targets=EVERYTHING)
    with LLM(path, **EXACT) as llm:
        assert_matches_peft(answer(llm, [request], prompt_logprobs=0), [tuned], 3e-3)


@pytest.mark.parametrize(
    "flags",
    [pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow), {"quantization": "int4"}],
    ids=str,
)
def test_the_same_bits_in_any_batch(llama, flags):
    folder, requests, _ = llama
    flags = FLAGS | flags | {"prefix_cache": False}
    with LLM(folder, **flags | {"threads": 3}) as llm:
        together = list(map(logprobs, answer(llm, requests)))
    with LLM(folder, **flags | {"max_num_batched_tokens": 9, "max_lora_rank": 9}) as llm:
        alone = [logprobs(*answer(llm, [r], [p])) for r, p in zip(requests, PROMPTS, strict=True)]
    with LLM(folder, **flags | {"enable_lora": False}) as llm:
        assert logprobs(*answer(llm, [None], PROMPTS[3:])) == together[3]
    assert alone == together


def test_a_hybrid_padded_replayed_and_preempted_as_on_a_gpu(tmp_path, monkeypatch):
    """The second adapter changes GEMMs that the first one's recordings leave alone."""
    model = tiny_model("qwen3_next")
    few, _ = adapted(model, tmp_path / "few", 1, ["q_proj"])
    many, _ = adapted(model, tmp_path / "many", 2, ["o_proj", "embed_tokens", "lm_head"])
    folder, requests = save(model, tmp_path / "base"), [few, None, many] * 2
    prompts = [PROMPTS[0] * 2] * len(requests)
    with LLM(folder, **EXACT, prefix_cache=False) as llm:
        alone = [logprobs(*answer(llm, [own], prompts, max_tokens=70)) for own in requests[:3]]
    tight = {"max_loras": 1, "max_total_tokens": 256, "max_num_batched_tokens": 32}
    with LLM(folder, **EXACT | tight, max_num_seqs=4) as llm:
        ops = llm._engine.ops
        monkeypatch.setattr(ops, "recorded_size", lambda requests: requests + requests % 2)
        monkeypatch.setattr(ops, "recorded_tokens", lambda tokens: tokens + -tokens % 16)
        monkeypatch.setattr(ops, "steps_ahead", 1)
        assert list(map(logprobs, answer(llm, requests, prompts, max_tokens=70))) == alone * 2
        assert llm._engine.load().preemptions


def test_the_cache_goes_by_an_adapters_content(llama, llm, tmp_path):
    _, requests, oracles = llama
    prompt, mine = [list(range(70))], LoRARequest("mine", 9, tmp_path)

    def cached(request, oracle):
        assert_matches_peft(results := answer(llm, [request], prompt), [oracle])
        return results[0].num_cached_tokens

    assert [cached(requests[at], oracles[at]) for at in (3, 0, 0)] == [0, 0, 64]
    for at, hit in (0, 64), (1, 0):  # one name and one path, for two adapters in turn
        shutil.copytree(requests[at].lora_path, tmp_path, dirs_exist_ok=True)
        assert cached(mine, oracles[at]) == hit


def test_a_pickled_adapter_in_half_precision(llama, llm, tmp_path):
    request, tuned = adapted(llama[2][3], tmp_path, saving={"safe_serialization": False})
    path = tmp_path / "adapter_model.bin"
    torch.save({name: tensor.half() for name, tensor in torch.load(path).items()}, path)
    assert_matches_peft(answer(llm, [request]), [tuned], 2e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"r": 5}, "not matrices of rank 5"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_a_config_is_refused_by_its_key(llama, llm, tmp_path, changes, message):
    shutil.copytree(llama[1][0].lora_path, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(WhimbrelError, match=message):
        answer(llm, [LoRARequest("bad", 1, tmp_path)])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("0.mlp.up_proj.lora_B", lambda name, t: {}, "needs both a lora_A and a lora_B"),
        ("0.mlp.up_proj.lora_B", lambda name, t: {name: t[1:]}, "trained on another model"),
        ("0.mlp.up_proj.lora_A", lambda name, t: {name: t * np.inf}, "not finite"),
        ("1.mlp.up_proj", lambda name, t: {name.replace(".1.", ".2."): t}, "layers.2.mlp.up_proj"),
        ("lm_head.base_layer", lambda name, t: {name: t.roll(1, 0)}, "replaces the model's own"),
    ],
)
def test_a_tensor_is_refused_by_its_name(llama, llm, tmp_path, part, change, message):
    shutil.copytree(llama[1][0].lora_path, tmp_path, dirs_exist_ok=True)
    path, tensors = tmp_path / "adapter_model.safetensors", {}
    for name, tensor in load_file(path).items():
        tensors |= change(name, tensor.clone()) if part in name else {name: tensor.clone()}
    save_file(tensors, path)
    with pytest.raises(WhimbrelError, match=message):
        answer(llm, [LoRARequest("bad", 1, tmp_path)])


def test_the_room_for_adapters(llama, llm, tmp_path):
    folder, _, oracles = llama
    request, tuned = adapted(oracles[3], tmp_path, targets=ATTENTION, r=20)
    with pytest.raises(WhimbrelError, match="rank is 20, but max_lora_rank is 16"):
        answer(llm, [request])
    flags = EXACT | {"enable_lora": False}
    with LLM(folder, **flags) as plain, pytest.raises(WhimbrelError, match="needs enable_lora"):
        answer(plain, [request])
    with LLM(folder, **flags, lora_modules=[f"wide={tmp_path}"]) as named:
        assert_matches_peft(answer(named, ["wide", None]), [tuned, oracles[3]])


@pytest.mark.slow
def test_real_weights(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(toy.SMOLLM, dtype=torch.float32)
    request, tuned = adapted(model, tmp_path, targets="all-linear", r=16, lora_alpha=8)
    with LLM(toy.SMOLLM, **EXACT) as llm:
        prompts = [llm.tokenize("The whimbrel is a wader that breeds in the far north.")] * 2
        results = answer(llm, [request, None], prompts, prompt_logprobs=0)
    assert_matches_peft(results, [tuned, model], 3e-3)
    assert abs(logprobs(results[0])[5] - logprobs(results[1])[5]) > 0.05
