"""The model families, and the registry that finds one by its `model_type`."""

from importlib import import_module

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.checkpoint.sentence_files import PIPELINE, scores_by_logits
from whimbrel.core.errors import CheckpointError
from whimbrel.models.base import Model, ModelConfig

__all__ = ["Model", "find_model", "read_config"]

# The module and config class for each `model_type`. A module is imported only when it is needed.
_MODELS = {
    "cohere": "cohere.CohereConfig",
    "cohere2": "cohere.Cohere2Config",
    "deepseek_ref": "deepseek_v4.DeepseekV4Config",
    "deepseek_v2": "deepseek.DeepseekV2Config",
    "deepseek_v3": "deepseek.DeepseekV3Config",
    "deepseek_v32": "deepseek.DeepseekV32Config",
    "deepseek_v4": "deepseek_v4.DeepseekV4Config",
    "gemma2": "gemma.Gemma2Config",
    "gemma3_text": "gemma.Gemma3Config",
    "gemma4_text": "gemma4.Gemma4Config",
    "gemma4_unified_text": "gemma4.Gemma4UnifiedConfig",
    "glm4_moe": "glm.Glm4MoeConfig",
    "glm4_moe_lite": "glm.Glm4MoeLiteConfig",
    "glm_moe_dsa": "deepseek.GlmDsaConfig",
    "gpt_oss": "gpt_oss.GptOssConfig",
    "granite": "granite.GraniteConfig",
    "granitemoe": "granite.GraniteMoeConfig",
    "granitemoehybrid": "granite.GraniteHybridConfig",
    "granitemoeshared": "granite.GraniteMoeConfig",
    "kimi_k2": "deepseek.DeepseekV3Config",
    "lfm2": "lfm2.Lfm2Config",
    "lfm2_moe": "lfm2.Lfm2MoeConfig",
    "llama": "llama.LlamaConfig",
    "llama4_text": "llama4.Llama4Config",
    "mimo": "qwen.Qwen2Config",
    "mimo_v2_flash": "mimo.MimoV2FlashConfig",
    "minimax_m2": "minimax.MiniMaxM2Config",
    "ministral": "mistral.MistralConfig",
    "ministral3": "mistral.Ministral3Config",
    "mistral": "mistral.MistralConfig",
    "mixtral": "mistral.MixtralConfig",
    "nemotron_h": "nemotron_h.NemotronHConfig",
    "olmo2": "olmo.Olmo2Config",
    "olmo3": "olmo.Olmo3Config",
    "phi3": "phi3.Phi3Config",
    "qwen2": "qwen.Qwen2Config",
    "qwen2_5_vl": "qwen_vl.Qwen25VlConfig",
    "qwen2_5_vl_text": "qwen_vl.Qwen25VlConfig",
    "qwen3": "qwen.Qwen3Config",
    "qwen3_5_moe_text": "qwen3_5.Qwen35MoeConfig",
    "qwen3_5_text": "qwen3_5.Qwen35Config",
    "qwen3_moe": "qwen.Qwen3MoeConfig",
    "qwen3_next": "qwen3_5.Qwen3NextConfig",
    "qwen3_vl_moe_text": "qwen_vl.Qwen3VlMoeConfig",
    "qwen3_vl_text": "qwen_vl.Qwen3VlConfig",
    "smollm3": "smollm3.SmolLM3Config",
    "whisper": "whisper.WhisperConfig",
}
# The same for checkpoints that embed or score.
_POOLING_MODELS = {
    "bert": "pooling.bert.BertConfig",
    "modernbert": "pooling.modernbert.ModernBertConfig",
    "nomic_bert": "pooling.bert.NomicBertConfig",
    "qwen3": "pooling.qwen.Qwen3PoolingConfig",
    "roberta": "pooling.bert.RobertaConfig",
    "xlm-roberta": "pooling.bert.RobertaConfig",
}
# Multimodal models, and the usual type of their text part. `vision` has the towers that run.
_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}


def read_config(config: Json) -> ModelConfig:
    """Parse a config.json as its family's, or refuse the architecture or an option by name."""
    return find_model(config).read(config)


def find_model(config: Json) -> type[ModelConfig]:
    """Return the family's config class for a config.json, or refuse the architecture by name."""
    kind, names = str(config.get("model_type")), config.get("architectures") or []
    names = names if isinstance(names, list) else [names]
    if PIPELINE in config and kind in _POOLING_MODELS and not scores_by_logits(config):
        return _import_family(_POOLING_MODELS[kind])
    # The same body under another head, such as a classifier's, is not a language model.
    head = "ForConditionalGeneration" if kind in (*_MULTIMODAL, "whisper") else "ForCausalLM"
    if kind in _MULTIMODAL:
        kind = str(text_config(config).get("model_type", _MULTIMODAL[kind]))
    if kind not in _MODELS or not all(str(name).endswith(head) for name in names):
        named = ", ".join(map(str, names)) or "in config.json"
        raise CheckpointError(
            f"the architecture {named} (model_type {kind!r}) is not supported; "
            f"Whimbrel runs causal models of type {', '.join(_MODELS)}, and embeds or scores with "
            f"{', '.join(_POOLING_MODELS)}"
        )
    if False in (config.get("is_causal"), text_config(config).get("is_causal")):
        raise CheckpointError("config.json: is_causal false is for embeddings, not for generating")
    return _import_family(_MODELS[kind])


def _import_family(path: str) -> type[ModelConfig]:
    file, name = path.rsplit(".", 1)
    family: type[ModelConfig] = getattr(import_module(f"{__name__}.{file}"), name)
    return family
