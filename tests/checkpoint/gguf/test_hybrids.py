"""GGUF files of hybrids, against what transformers reads from the same file."""

import re
from functools import partial

import gguf
import numpy as np
import pytest
import transformers
from safetensors.torch import load_file

from tests.distributed.test_shares import check as check_shards
from tests.support.drafts import RandomHead, first_draft_tokens
from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.gguf_file import make_blocks, write
from tests.support.tiny import oracle_logprobs, save, tiny_model
from tests.support.weights import random_weight
from whimbrel.checkpoint.gguf.hybrids import Qwen35Layout
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.weights import Dense

ARCHITECTURES = {
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "lfm2_moe": gguf.MODEL_ARCH.LFM2MOE,
}
# As in published files, a K-quant's super-block spans two value heads.
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_QWEN = _WIDE | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 128,
}
SIZES = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN
    | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    "lfm2": _WIDE | {"block_auto_adjust_ff_dim": False},
}
_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def describe(writer, config, mtp_layers):
    writer.add_block_count(config.num_hidden_layers + mtp_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_token_list([str(token) for token in range(config.vocab_size)])
    optional = {
        "intermediate_size": writer.add_feed_forward_length,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "num_dense_layers": writer.add_leading_dense_block_count,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)
    if config.model_type.startswith("lfm2"):
        heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
        writer.add_head_count_kv(heads)
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        if config.model_type == "lfm2_moe":
            writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_full_attention_interval(2)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if mtp_layers:
        writer.add_nextn_predict_layers(mtp_layers)


def convert(model, folder, kind="F32", edit=None):
    """Write the tensors in `folder` as GGUF. Heads are not tiled: the file is its own model."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers + 1)
    mtp_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, config.num_hidden_layers + 1)
    mtp, stacks = f"model.layers.{config.num_hidden_layers}", {}
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in sorted(tensors.items()):
        name = name.replace("language_model.", "").replace("mtp.layers.0", mtp)
        name = re.sub(r"^mtp\.(\w+)", lambda found: f"{mtp}.{_MTP[found[1]]}", name)
        name = name.replace("dt_bias", "dt_proj.bias").replace("expert_bias", "expert_bias.bias")
        name = re.sub(r"experts\.\d+\.", "experts.", name)
        name = name.removeprefix("model.") if "feed_forward.experts." in name else name
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        stored = stored or mtp_names.get_name(name, try_suffixes=(".weight",))
        values = tensor.numpy().squeeze()
        if "qwen" in config.model_type and re.search(r"(?<!ssm_)norm\.weight", stored):
            values = values + 1
        stacks.setdefault(stored, []).append(
            -np.exp(values) if stored.endswith("ssm_a") else values
        )

    writer = gguf.GGUFWriter(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    describe(writer, config, int("mtp.fc.weight" in tensors))
    random = np.random.default_rng(0)
    for name, parts in stacks.items():
        values = np.stack(parts).squeeze()
        own = "F32" if values.ndim == 1 or re.search(r"conv(1d)?\.weight|gate_inp", name) else kind
        writer.add_tensor(
            name, make_blocks(values, own, random), raw_dtype=gguf.GGMLQuantizationType[own]
        )
    if edit:
        edit(writer)
    write(writer)
    return folder / "model.gguf"


def check(path, oracle):
    engine = open_engine(path, device="cpu", dtype="float32", max_num_batched_tokens=29)
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *(("qwen3_5_text", kind) for kind in ("F32", "Q8_0", "Q4_K")),
        ("qwen3_5_moe_text", "Q6_K"),
        ("lfm2", "Q4_0"),
    ],
)
def test_architecture(tmp_path, monkeypatch, model_type, kind):
    model = tiny_model(model_type, **SIZES[model_type])
    path = convert(model, save(model, tmp_path), kind)
    for other in "config.json", "model.safetensors":
        (tmp_path / other).unlink()
    # transformers asks for that package with a GGUF file, but only uses it with a `device_map`.
    monkeypatch.setattr("transformers.modeling_utils.is_accelerate_available", lambda: True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    check(path, load(tmp_path, gguf_file=path.name, dtype="float32"))
    check_shards(path, 2)


def test_mxfp4_columns_are_reordered_with_their_scales():
    """transformers does not read that type."""
    layout = Qwen35Layout({"linear_num_key_heads": 2, "linear_num_value_heads": 6})
    weight = random_weight("mxfp4", np.random.default_rng(0), 4, 6 * 64)
    pair = weight, Dense(weight.dequantize())
    np.testing.assert_array_equal(*(layout.restore_matrix("ssm_out", w).dequantize() for w in pair))


def test_lfm2_moe(tmp_path):
    """transformers does not read it, but its converter only renames tensors and stacks them."""
    model = tiny_model("lfm2_moe", routed_scaling_factor=1.0)
    check(convert(model, save(model, tmp_path)), model)


def test_an_mtp_layer_drafts_or_is_left_unread(tmp_path):
    model = tiny_model("qwen3_5_text", linear_num_value_heads=4)  # so that tiling changes nothing
    (head := RandomHead(model, "mtp")).save_into(save(model, tmp_path))
    check(path := convert(model, tmp_path), model)
    flags = {"speculative": "mtp", "speculative_steps": 3, "speculative_adaptive": False}
    engine, prompt = open_engine(path, device="cpu", dtype="float32", **flags), random_prompt(40)
    (answer,) = run(engine, [prompt], max_tokens=3, temperature=0)
    assert first_draft_tokens(engine) == head.draft_tokens(prompt + answer.tokens[:-1], 3)


def test_a_state_that_would_grow_is_refused(tmp_path):
    def edit(writer):
        writer.tensors[0]["blk.0.ssm_a"].tensor[0] = 1

    model = tiny_model("qwen3_5_text")
    with pytest.raises(CheckpointError, match="ssm_a must hold no value above zero"):
        open_engine(convert(model, save(model, tmp_path), edit=edit), device="reference")
