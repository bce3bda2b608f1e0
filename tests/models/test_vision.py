"""Each family that reads images, against transformers."""

import json
import math
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import edit_config
from tests.support.vision import (
    SCORED,
    TOKENIZER,
    VISION_FAMILIES,
    Oracle,
    asking,
    check_family,
    picture,
)
from whimbrel import LLM, SamplingParams
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import open_checkpoint, open_config
from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.estimate import estimate
from whimbrel.models import read_config
from whimbrel.models.vision import read_vision

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("reference", marks=slow), pytest.param("torch:cpu", marks=slow)]
)
@pytest.mark.parametrize("kind", VISION_FAMILIES)
def test_family(vision, kind, device):
    check_family(vision(kind), device=device)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3", "gemma4"])
def test_every_shape_is_resized_as_in_transformers(vision, kind):
    oracle = vision(kind)
    config = read_vision(open_checkpoint(str(oracle.folder)), EngineSettings())
    sizes = [(1, 1), (20, 28), (36, 12), (33, 32), (400, 3), (2, 300), (97, 61), (61, 201)]
    for image in (picture(*size) for size in sizes):
        tiles, _ = config.tiles(image, TOKENIZER.id_to_token)
        ours = np.concatenate([config.normalize(np.asarray(tile)).ravel() for tile in tiles])
        theirs = oracle.processor([image], return_tensors="np")
        values = theirs["pixel_values"]
        if kind == "gemma4":
            values = 2 * values[theirs["image_position_ids"][..., 0] >= 0] - 1
        elif kind == "qwen2_5_vl":  # which has the image as two frames
            ours = ours.repeat(2)
        # The patches' order is the tower's own matter.
        np.testing.assert_allclose(np.sort(ours), np.sort(values.ravel()), rtol=0, atol=1e-6)


def copied(oracle, folder, change=lambda name, tensor: (name, tensor)):
    shutil.copytree(oracle.folder, folder, dirs_exist_ok=True)
    tensors = (change(*pair) for pair in load_file(folder / "model.safetensors").items())
    save_file(dict(filter(None, tensors)), folder / "model.safetensors", {"format": "pt"})
    return Oracle(folder, oracle.model, oracle.processor)


def test_qwen2_5_vl_as_it_was_published(vision, tmp_path):
    """Its text keys are at the top level, and its RoPE has the type `mrope`."""
    oracle = copied(vision("qwen2_5_vl"), tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "qwen2_5_vl", "rope_theta": rope["rope_theta"]}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_config(tmp_path, remove=["text_config"], **text)
    check_family(oracle)


@slow
def test_experts_in_the_other_layout(vision, tmp_path):
    def transposed(name, tensor):
        return name, tensor.mT.contiguous() if ".experts." in name else tensor

    check_family(copied(vision("qwen3_vl_moe"), tmp_path, transposed))


@pytest.mark.parametrize(
    ("flags", "dropped", "reason"),
    [
        ({}, "post_layernorm", "post_layernorm.* is missing"),
        ({"language_model_only": True}, None, "turned off"),
        ({"max_num_batched_tokens": 8}, None, "max_num_batched_tokens of at least 16"),
    ],
)
def test_text_runs_when_images_cannot(vision, tmp_path, flags, dropped, reason):
    def without(name, tensor):
        return None if dropped and dropped in name else (name, tensor)

    oracle = copied(vision("gemma3"), tmp_path, without)
    with oracle.open(**flags) as llm:
        with pytest.raises(RequestError, match=f"reads only text.*{reason}"):
            llm.chat(asking(picture(9, 9), "What?"))
        (result,) = llm.chat(asking("What?"), SCORED, use_tqdm=False)
    with torch.no_grad():
        logits = oracle.model(input_ids=torch.tensor([result.prompt_token_ids])).logits[0, -1]
    for token, score in result.outputs[0].logprobs[0].items():
        assert score.logprob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("target", "effect", "reason"),
    [
        ("loader.vision._weigh", [2**40], "no memory is left for its tower of 1,048,576 MiB"),
        ("models.vision.siglip.gelu_mlp", ValueError("groups of 7 inputs"), "groups of 7"),
    ],
)
def test_text_runs_when_the_device_cannot_hold_the_tower(vision, target, effect, reason):
    with (
        patch("whimbrel.checkpoint.folder.FolderCheckpoint.nbytes", math.inf),
        patch(f"whimbrel.{target}", side_effect=effect),
        vision("gemma3").open() as llm,
    ):
        with pytest.raises(RequestError, match=f"reads only text.*{reason}"):
            llm.chat(asking(picture(9, 9), "What?"))
        assert llm.chat(asking("What?"), SCORED, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_the_estimate_counts_the_tower(vision, tmp_path, kind):
    shutil.copy(vision(kind).folder / "config.json", tmp_path)
    shapes, ops = open_config(str(tmp_path)), ReferenceBackend(np.dtype(np.float32))
    whole, text = (
        estimate(shapes, read_config(shapes.config), EngineSettings(language_model_only=only), ops)
        for only in (False, True)
    )
    named = vision(kind).model.model.named_parameters()
    tower = [it for name, it in named if not name.startswith(("language_model", "text_model"))]
    matrices = sum(it.nbytes for it in tower if it.ndim > 1)
    assert 0.9 * matrices < whole.weights - text.weights <= matrices


def test_the_resizing_can_be_changed(vision):
    checkpoint = open_checkpoint(str(vision("qwen3_vl").folder))

    def tokens(**changes):
        config = read_vision(checkpoint, EngineSettings(mm_processor_kwargs=changes))
        return len(config.tiles(picture(200, 100), lambda _: "x").text)

    assert (tokens(), tokens(max_pixels=512)) == (36, 8)
    for key, value in ("fps", 2), ("max_pixels", "many"):
        with pytest.raises(SettingsError, match=key):
            tokens(**{key: value})


@slow
def test_smolvlm_with_real_weights():
    """Two tiles and the whole, with transformers' own template, tokens and pixels."""
    size, image = {"longest_edge": 1024}, picture(700, 300)
    chat = asking("Look at", image, "and describe it.")
    flags = {"dtype": "float32", "max_model_len": 512, "mm_processor_kwargs": {"size": size}}
    with LLM(SMOLVLM, device="cpu", **flags) as llm:
        params = SamplingParams(max_tokens=4, temperature=0, logprobs=5)
        (result,) = llm.chat(chat, params, use_tqdm=False)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], size=size, return_tensors="pt")
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    Oracle(None, model, lambda *_, **__: {"pixel_values": inputs["pixel_values"]}).check(result, [])
