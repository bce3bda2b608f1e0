"""After an update, the engine gives the same bits as a fresh load of those weights."""

import asyncio
import copy
import re
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import quantized
from tests.support.drafts import RandomBlockHead, RandomHead
from tests.support.rollouts import PROMPT, answer, check_updates, fresh, open_llm
from tests.support.tiny import FAMILIES, edit_config, rounded, save
from tests.support.vision import SCORED, VISION_FAMILIES, asking, picture
from whimbrel import AsyncLLM, SamplingParams, WhimbrelError
from whimbrel.backends.pytorch import storage
from whimbrel.core.errors import CheckpointError, EngineStopped, RequestError

Q, NORM = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.input_layernorm.weight"
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("family", [it if it == "mixtral" else slow(it) for it in FAMILIES])
def test_families(trained, family):
    check_updates(trained(family))


@pytest.mark.parametrize(
    "flags",
    [
        {"quantization": "int4"},
        slow({"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        slow({"enable_lora": True, "quantization": "int8"}),
        slow({"device": "reference"}),
        slow({"device": "torch:cpu", "quantization": "int4"}),
    ],
    ids=str,
)
def test_flags(trained, flags):
    check_updates(trained(), **flags)


@pytest.mark.parametrize(("family", "quantization"), [("qwen2", "int4"), slow("mixtral", None)])
def test_starting_from_dummy_weights_as_verl_does(trained, family, quantization):
    pair = trained(family)
    with open_llm(pair.old_folder, load_format="dummy", quantization=quantization) as llm:
        llm.sleep(level=1)
        llm.wake_up(tags=["weights"])
        llm.update_weights(pair.new.named_parameters())
        llm.wake_up(tags=["kv_cache"])
        assert answer(llm) == fresh(pair.new_folder, quantization=quantization)


def test_dummy_weights_of_a_family_that_ties_its_head_by_default(trained, tmp_path):
    pair = trained("gemma2")
    edit_config(save(pair.old, tmp_path), remove=["tie_word_embeddings"])
    with open_llm(tmp_path, load_format="dummy") as llm:
        llm.update_weights(pair.new.named_parameters())
        assert answer(llm) == fresh(pair.new_folder)


@pytest.mark.slow
def test_a_folder_that_is_saved_over_the_loaded_one(trained, tmp_path):
    pair = trained()
    with open_llm(save(pair.old, tmp_path)) as llm:
        llm.update_weights(save(pair.new, tmp_path))
        assert answer(llm) == fresh(pair.new_folder)


def test_a_folder_that_states_what_the_loaded_config_leaves_out(trained, tmp_path):
    pair = trained("llama")
    edit_config(save(pair.old, tmp_path / "loaded"), head_dim=None)
    edit_config(save(pair.new, tmp_path / "narrow"), head_dim=8)
    with open_llm(tmp_path / "loaded") as llm:
        with pytest.raises(CheckpointError, match="head_dim in"):
            llm.update_weights(tmp_path / "narrow")
        llm.update_weights(pair.new_folder)
        assert answer(llm) == fresh(pair.new_folder)


def test_the_same_calls_as_coroutines(trained):
    async def main(llm):
        await llm.sleep(level=2)
        assert await llm.is_sleeping()
        await llm.update_weights(pair.new.named_parameters())
        await llm.wake_up()
        assert await llm.reset_prefix_cache()
        params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)
        return [result async for result in llm.generate(PROMPT, params)][-1].outputs[0].token_ids

    pair = trained()
    with AsyncLLM(pair.old_folder, device="cpu", threads=1) as llm:
        assert asyncio.run(main(llm)) == fresh(pair.new_folder)[0]


@pytest.mark.slow
def test_a_tied_draft_beside_an_untied_model(trained):
    draft = trained(tie_word_embeddings=True).old_folder
    check_updates(trained(), speculative=draft)


@pytest.mark.slow
def test_ranks(trained):
    pair = trained("mixtral")
    with open_llm(pair.old_folder, tp=2, ep=2, dtype="float32") as llm:
        before = answer(llm)
        with pytest.raises(CheckpointError, match="no tensor typo"):
            llm.update_weights({**pair.new.state_dict(), "typo": np.ones(1, np.float32)})
        assert answer(llm) == before
        llm.sleep(2)
        llm.update_weights(iter(pair.new.state_dict().items()))
        llm.wake_up()
        tokens, logprob = fresh(pair.new_folder, dtype="float32")
        assert answer(llm) == (tokens, pytest.approx(logprob, abs=1e-3))
        llm.update_weights(pair.old_folder)
        assert answer(llm) == before


def test_recordings_stay(trained):
    pair = trained()
    with open_llm(pair.old_folder) as llm:
        answer(llm)
        with patch.object(llm._engine.ops, "record") as record:
            llm.update_weights(list(pair.new.named_parameters()))
            assert answer(llm) == fresh(pair.new_folder)
        record.assert_not_called()


@pytest.mark.slow
def test_one_tensor_at_a_time_and_the_scales_that_follow(trained, tmp_path):
    """Keys and values grow so much that the scales of the first FP8 cache would saturate."""
    pair, flags = trained(), {"kv_cache_dtype": "fp8", "quantization": "int8"}
    model, attention = copy.deepcopy(pair.old), "model.layers.1.self_attn"
    with open_llm(pair.old_folder, **flags) as llm:
        answer(llm)
        for name in f"{attention}.v_proj.weight", f"{attention}.k_proj.bias", NORM, Q:
            model.state_dict()[name] *= 50
            llm.update_weights([(name, model.state_dict()[name].numpy())])
            assert answer(llm) == fresh(save(model, tmp_path / name), **flags)


@pytest.mark.parametrize("stored", ["bfloat16", slow("float16")])
def test_the_exact_mode_takes_wider_weights_than_it_loaded(trained, tmp_path, stored):
    model = rounded(copy.deepcopy(trained().old), stored)
    narrow = save(copy.deepcopy(model).to(getattr(torch, stored)), tmp_path / "narrow")
    with open_llm(narrow, dtype="float32") as llm:
        answer(llm)
        new = {name: trained().new.state_dict()[name] for name in (Q, "lm_head.weight")}
        model.load_state_dict(new, strict=False)
        llm.update_weights(new)
        assert answer(llm) == fresh(save(model, tmp_path / "wide"), dtype="float32")


def test_a_tied_head(trained):
    pair = trained(tie_word_embeddings=True)
    new, head = pair.new.state_dict(), "lm_head.weight"
    with open_llm(pair.old_folder) as llm:
        with pytest.raises(CheckpointError, match="ties them"):
            llm.update_weights(new | {head: 2 * new[head]})
        llm.update_weights({k: v for k, v in new.items() if "embed_tokens" not in k})
        assert answer(llm) == fresh(pair.new_folder)


@pytest.mark.slow
def test_a_head_of_its_own_where_the_config_ties_it(trained, tmp_path):
    pair = trained()
    edit_config(save(pair.old, tmp_path), tie_word_embeddings=True)
    with open_llm(tmp_path) as llm:
        for name, tensor in pair.new.named_parameters():
            llm.update_weights({name: tensor})
        assert answer(llm) == fresh(pair.new_folder)


@pytest.mark.slow
def test_a_quantised_checkpoint(trained, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    quantized.quantized_checkpoint(old, quantized.awq())
    quantized.quantized_checkpoint(new, quantized.awq(), seed=1)
    with open_llm(old) as llm:
        with pytest.raises(CheckpointError, match="q_proj was loaded quantised"):
            llm.update_weights({Q: torch.ones(128, 128)})
        before = answer(llm)
        llm.update_weights(new)
        assert answer(llm) == fresh(new) != before


@pytest.mark.parametrize("kind", [it if it == "idefics3" else slow(it) for it in VISION_FAMILIES])
def test_no_features_of_an_image_are_reused(vision, tmp_path, kind):
    def look(llm):
        chat = asking("What is", picture(40, 30))
        return llm.chat(chat, SCORED, use_tqdm=False)[0].outputs[0].logprobs

    oracle, model = vision(kind), copy.deepcopy(vision(kind).model)
    is_text = re.compile("language_model|text_model|lm_head").search
    tower = {name: it for name, it in model.state_dict().items() if not is_text(name)}
    for tensor in tower.values():
        tensor *= 0.8
    new = replace(oracle, folder=save(model, shutil.copytree(oracle.folder, tmp_path / "new")))
    name = next(name for name in tower if name.endswith(".weight"))
    with oracle.open() as llm, new.open() as expected:
        before = look(llm)
        for typo in name.replace(".weight", ".wieght"), name.replace(".weight", "s.weight"):
            with pytest.raises(CheckpointError, match=f"no tensor {typo}"):
                llm.update_weights(tower | {typo: tower[name]})
        assert look(llm) == before
        llm.update_weights(model.state_dict())
        assert look(llm) == look(expected) != before


def test_a_tower_that_is_turned_off(vision, tmp_path):
    oracle = vision("idefics3")
    tensors = oracle.model.state_dict()
    typo = "model.vision_model.post_layernorm.wieght"
    misspelt = shutil.copytree(oracle.folder, tmp_path / "misspelt")
    save_file({typo: torch.ones(48)}, misspelt / "model.safetensors")
    with oracle.open(language_model_only=True) as llm:
        llm.update_weights(tensors)
        for source in misspelt, {typo: torch.ones(48)}:
            with pytest.raises(CheckpointError, match=f"no tensor {typo}"):
                llm.update_weights(source)


@pytest.mark.slow
def test_mtp_layers_outlast_a_sleep_and_a_trainer_that_has_none(trained, tmp_path):
    pair = trained("deepseek_v3")
    RandomHead(pair.old, "mtp").save_into(save(pair.old, tmp_path))
    check_updates(pair._replace(old_folder=tmp_path), speculative="mtp")


@pytest.mark.slow
def test_a_block_drafter_outlasts_a_sleep_and_an_update(trained, tmp_path):
    pair = trained(num_hidden_layers=3)
    head = RandomBlockHead(pair.old).save(tmp_path / "head")
    check_updates(pair, speculative=head)


def test_what_does_not_fit_changes_nothing(trained, tmp_path):
    pair = trained()
    new, other_rope = pair.new.state_dict(), save(pair.new, tmp_path)
    edit_config(other_rope, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    bad = {
        "no tensor model.layers.9": new | {Q.replace("0", "9"): new[Q]},
        "no tensor model.layers.0.mlp.up_proj.bias": {
            "model.layers.0.mlp.up_proj.bias": torch.ones(128)
        },
        r"norm.weight is \[3\]": new | {"model.norm.weight": torch.ones(3)},
        "is int64": new | {Q: new[Q].long()},
        "is a list": new | {Q: [1.0]},
        "given twice": [*new.items(), (Q, new[Q])],
        "pairs of a name": list(new.values()),
        "no tensors": [],
        "not a folder": tmp_path / "absent",
        "rope in .* differs": other_rope,
        "another family": trained("mixtral").new_folder,
    }
    with open_llm(pair.old_folder) as llm:
        before = answer(llm)
        for message, source in bad.items():
            with pytest.raises(CheckpointError, match=message):
                llm.update_weights(source)
        llm.reset_prefix_cache()
        assert answer(llm) == before


@patch("whimbrel.frontend.changing._BATCH_BYTES", 2**15)
def test_an_iterator_that_fails_and_one_that_reuses_its_memory(trained):
    pair = trained()

    def tensors(fails):
        memory = torch.empty(2**15)
        for name, tensor in pair.new.named_parameters():
            if fails and name == NORM:
                raise OSError("the trainer is gone")
            yield name, memory[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())

    with open_llm(pair.old_folder) as llm:
        with pytest.raises(OSError, match="trainer"):
            llm.update_weights(tensors(fails=True))
        with pytest.raises(EngineStopped, match="stopped midway"):
            answer(llm)
        llm.update_weights(tensors(fails=False))
        assert answer(llm) == fresh(pair.new_folder)


@patch("whimbrel.frontend.changing._BATCH_BYTES", 2**15)
def test_no_answer_mixes_two_sets_of_weights(trained):
    pair, late = trained(), []
    params = SamplingParams(max_tokens=150, seed=1, logprobs=0, ignore_eos=True)
    with open_llm(pair.old_folder) as llm:
        jobs = [llm._prepare([PROMPT], params) for _ in range(2)]

        def tensors():
            for name, tensor in pair.new.named_parameters():
                if name == NORM:
                    late.append(llm._frontend.submit(jobs[1]))
                yield name, tensor

        early = llm._frontend.submit(jobs[0])
        llm.update_weights(tensors())
        for handle, job, folder in zip([early, *late], jobs, pair[2:], strict=True):
            handle.wait()
            assert job.choices[0].state.tokens == fresh(folder, 150)[0]


def test_requests_are_refused_until_the_engine_is_whole(trained):
    pair = trained()
    with open_llm(pair.old_folder) as llm:
        with pytest.raises(RequestError, match="level must be 1 or 2"):
            llm.sleep(3)
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping()
        with pytest.raises(EngineStopped, match="wake up its kv_cache"):
            answer(llm)
        llm.wake_up(tags=["kv_cache"])
        new = pair.new.state_dict()
        last = {Q: new.pop(Q)}
        llm.update_weights(new)
        with pytest.raises(EngineStopped, match="update 1 more"):
            answer(llm)
        llm.update_weights(last)
        assert not llm.is_sleeping()
        assert answer(llm) == fresh(pair.new_folder)


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_sleep_frees_memory(trained, device):
    with open_llm(trained().old_folder, device=device) as llm:
        answer(llm)
        scope = llm._engine.changes._scope
        packed = next(it.value for it in scope.journal.builds[0].entries if it.kind == "packed")
        held = packed, scope.caches[0].storage

        def used():
            if device == "cpu":  # pages that were given back read as zeros
                return np.array([np.count_nonzero(each.bytes()) for each in held])
            tensors = packed.by_row["codes"], held[1]
            return np.array([each.untyped_storage().nbytes() for each in tensors])

        before = used()
        llm.sleep(2)
        assert all(used() < before / 2)


def test_a_sleep_that_found_no_room_on_the_host_goes_on(trained):
    with open_llm(trained().old_folder, device="torch:cpu") as llm:
        expected, works = answer(llm), storage._copy_to_host
        rooms = [works, works, Mock(side_effect=MemoryError("the host is full"))]
        with patch.object(storage, "_copy_to_host", lambda it: (rooms or [works]).pop(0)(it)):
            with pytest.raises(WhimbrelError, match="the host is full"):
                llm.sleep()
            llm.sleep()
        matrices = [entry.value.by_row["codes"] for _, entry in llm._engine.changes._packed()]
        assert len(matrices) > 3 and not any(it.untyped_storage().nbytes() for it in matrices)
        llm.wake_up()
        assert answer(llm) == expected
