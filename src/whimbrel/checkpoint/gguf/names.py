"""Translates the names of a model's modules to those of GGUF's tensors."""

import re
from collections.abc import Container
from typing import NamedTuple

from whimbrel.checkpoint.base import Json

MLP_PARTS = ("gate", "up", "down")

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    # Gemma 4
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    # DeepSeek-V4
    "model.hc_head.hc_fn": "output_hc_fn",
    **{f"model.hc_head.hc_{part}": f"output_hc_{part}.weight" for part in ("base", "scale")},
}
_QWEN_MTP = {
    "mtp.fc": "eh_proj",
    "mtp.norm": "shared_head.norm",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
}
_COMPRESSOR = {
    "kv_proj": "kv",
    "gate_proj": "gate",
    "kv_norm": "norm",
    "position_bias": "ape.weight",
}
# Families differ in what they call a layer's mixer and its MLP, so these names leave that out.
# One that stands for a tensor, not a module with a weight, maps to the tensor's whole name.
_IN_LAYERS = {
    # Norms
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    # Attention
    **{
        f"{part}_proj": f"attn_{part}"
        for part in ("q", "k", "v", "qkv", "kv", "q_a", "q_b", "kv_b")
    },
    **{f"{part}_norm": f"attn_{part}_norm" for part in ("q", "k", "q_a")},
    "o_proj": "attn_output",
    "sinks": "attn_sinks.weight",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "q_a_layernorm": "attn_q_a_norm",
    "kv_a_layernorm": "attn_kv_a_norm",
    "indexer.weights_proj": "indexer.proj",
    "indexer.wk": "indexer.attn_k",
    "indexer.wq_b": "indexer.attn_q_b",
    # MLPs and experts
    **{f"{part}_proj": f"ffn_{part}" for part in MLP_PARTS},
    **{
        f"{shared}.{part}_proj": f"ffn_{part}_shexp"
        for shared in ("shared_expert", "shared_experts", "shared_mlp")
        for part in MLP_PARTS
    },
    **dict.fromkeys(("gate", "router", "router.layer", "router.proj"), "ffn_gate_inp"),
    "gate_up_proj": "ffn_up",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    # Recurrent layers
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "conv1d": "ssm_conv1d",
    "in_proj": "ssm_in",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "in_proj_ba": "ssm_ba",
    "in_proj_qkv": "attn_qkv",
    "in_proj_qkvz": "ssm_in",
    "in_proj_z": "attn_gate",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    # MTP layers
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"shared_head.{part}": f"nextn.shared_head_{part}" for part in ("norm", "head")},
    # Gemma 4
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    # DeepSeek-V4
    "kv_norm": "attn_kv_a_norm",
    **{f"o_{part}_proj": f"attn_output_{part}" for part in "ab"},
    **{f"{branch}_hc.fn": f"hc_{branch}_fn" for branch in ("attn", "ffn")},
    **{
        f"{branch}_hc.{part}": f"hc_{branch}_{part}.weight"
        for branch in ("attn", "ffn")
        for part in ("base", "scale")
    },
    **{f"compressor.{ours}": f"attn_compressor_{it}" for ours, it in _COMPRESSOR.items()},
    **{
        f"compressor.indexer.{ours}": f"indexer_compressor_{it}" for ours, it in _COMPRESSOR.items()
    },
    "compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "compressor.indexer.scorer.weights_proj": "indexer.proj",
    "gate.tid2eid": "ffn_gate_tid2eid.weight",
}
_LAYER = re.compile(
    r"model\.layers\.(\d+)\."
    r"(?:(?:self_attn|linear_attn|mamba|mixer|mlp|feed_forward|block_sparse_moe)\.)?(.+)"
)
_EXPERT = re.compile(r"experts\.(\d+)\.(gate|up|down)_proj")


class Place(NamedTuple):
    """Where a module is stored."""

    name: str
    expert: int | None = None  # its index, if `name` is a stack
    half: int | None = None  # 0 for the gate and 1 for up, if the stack holds both


class Names:
    def __init__(self, config: Json, tensors: Container[str]) -> None:
        self._tensors, self._mtp_layer = tensors, f"model.layers.{config['num_hidden_layers']}"
        self._outside, self._in_layers = dict(_OUTSIDE_LAYERS), dict(_IN_LAYERS)
        if config["model_type"].startswith("lfm2"):
            self._outside["model.norm"] = "token_embd_norm"
        if "blk.0.post_attention_norm.weight" in tensors:
            self._in_layers["post_attention_layernorm"] = "post_attention_norm"
        if not config.get("num_local_experts"):  # as in Granite 4, whose shared MLP is its only one
            self._in_layers |= {f"shared_mlp.{part}_proj": f"ffn_{part}" for part in MLP_PARTS}

    def module(self, module: str) -> Place:
        if module in _QWEN_MTP:
            module = f"mtp.layers.0.{_QWEN_MTP[module]}"
        module = module.replace("mtp.layers.0", self._mtp_layer)
        if not (in_layer := _LAYER.fullmatch(module)):
            return Place(self._outside.get(module, module))
        layer, rest = in_layer.groups()
        if not (in_expert := _EXPERT.fullmatch(rest)):
            return Place(f"blk.{layer}.{self._in_layers.get(rest, rest)}")
        expert, part = in_expert.groups()
        apart = f"blk.{layer}.ffn_{part}.{expert}"  # as the first Mixtral files had them
        if f"{apart}.weight" in self._tensors:
            return Place(apart)
        fused = f"blk.{layer}.ffn_gate_up_exps"
        if part != "down" and f"{fused}.weight" in self._tensors:
            return Place(fused, int(expert), MLP_PARTS.index(part))
        return Place(f"blk.{layer}.ffn_{part}_exps", int(expert))

    def tensor(self, name: str) -> str:
        module, _, part = name.rpartition(".")
        is_part = part in ("weight", "bias")
        return f"{self.module(module).name}.{part}" if is_part else self.module(name).name
