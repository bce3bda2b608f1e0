"""One short file per architecture."""

from importlib import import_module

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.core.errors import CheckpointError
from whimbrel.models.base import Model

__all__ = ["Model", "find_model"]

# By `model_type`: the file and the class. Only the one that is needed is imported.
_MODELS = {
    "cohere": "cohere.Cohere",
    "cohere2": "cohere.Cohere2",
    "deepseek_v2": "deepseek.DeepseekV2",
    "deepseek_v3": "deepseek.DeepseekV3",
    "deepseek_v32": "deepseek.DeepseekV32",
    "deepseek_v4": "deepseek_v4.DeepseekV4",
    "gemma2": "gemma.Gemma2",
    "gemma3_text": "gemma.Gemma3",
    "glm_moe_dsa": "deepseek.GlmDsa",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "granitemoe": "granite.GraniteMoe",
    "granitemoeshared": "granite.GraniteMoe",
    "llama": "llama.Llama",
    "llama4_text": "llama4.Llama4",
    "ministral": "mistral.Mistral",
    "mistral": "mistral.Mistral",
    "mixtral": "mixtral.Mixtral",
    "qwen2": "qwen.Qwen2",
    "qwen3": "qwen.Qwen3",
    "qwen3_moe": "qwen3_moe.Qwen3Moe",
    "whisper": "whisper.Whisper",
}
# Multimodal models whose text part runs unchanged without images, and its usual type.
_MULTIMODAL = {"gemma3": "gemma3_text", "llama4": "llama4_text", "mistral3": "mistral"}


def find_model(config: Json) -> type[Model]:
    """The class for a config, by its `model_type`."""
    kind, names = str(config.get("model_type")), config.get("architectures") or []
    names = names if isinstance(names, list) else [names]
    # The same body under another head, such as a classifier's, is not a language model.
    head = "ForConditionalGeneration" if kind in (*_MULTIMODAL, "whisper") else "ForCausalLM"
    if kind in _MULTIMODAL:
        kind = str(text_config(config).get("model_type", _MULTIMODAL[kind]))
    if kind not in _MODELS or not all(str(name).endswith(head) for name in names):
        named = ", ".join(map(str, names)) or "in config.json"
        raise CheckpointError(
            f"the architecture {named} (model_type {kind!r}) is not supported; "
            f"Whimbrel runs causal models of type {', '.join(_MODELS)}"
        )
    if False in (config.get("is_causal"), text_config(config).get("is_causal")):
        raise CheckpointError("config.json: is_causal false is for embeddings, not for generating")
    file, name = _MODELS[kind].split(".")
    model: type[Model] = getattr(import_module(f"{__name__}.{file}"), name)
    return model
