"""The vision parts of multimodal families, and the registry that finds one by its `model_type`."""

from importlib import import_module

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.models.vision.config import VisionConfig

__all__ = ["VisionConfig", "read_vision", "vision_family"]

_FAMILIES = {
    "gemma3": "gemma3.Gemma3Vision",
    "gemma4": "gemma4.Gemma4Vision",
    "gemma4_unified": "gemma4_unified.Gemma4UnifiedVision",
    "idefics3": "smolvlm.SmolVlmVision",
    "qwen2_5_vl": "qwen2_5.Qwen25Vision",
    "qwen3_5": "qwen3.Qwen35Vision",
    "qwen3_5_moe": "qwen3.Qwen35Vision",
    "qwen3_vl": "qwen3.Qwen3Vision",
    "qwen3_vl_moe": "qwen3.Qwen3Vision",
    "smolvlm": "smolvlm.SmolVlmVision",
}


def vision_family(config: Json) -> type[VisionConfig] | None:
    """Find the class for config.json's tower, if it has one. Refuse one that is not supported."""
    if not isinstance(config.get("vision_config"), dict):
        return None
    if (kind := str(config.get("model_type"))) not in _FAMILIES:
        raise CheckpointError(f"the vision tower of {kind} is not supported")
    file, name = _FAMILIES[kind].split(".")
    family: type[VisionConfig] = getattr(import_module(f"{__name__}.{file}"), name)
    return family


def read_vision(checkpoint: Checkpoint, settings: EngineSettings) -> VisionConfig | None:
    """Read a checkpoint's vision config, or return `None` if it has none.

    Raises `CheckpointError` if its images cannot be read, though its text may run.
    """
    if not (family := vision_family(config := checkpoint.config)):
        return None
    if not (processor := checkpoint.image_processor_config()):
        raise CheckpointError("it has no preprocessor_config.json")
    if not (vision := family.read(config, processor)).sizes_agree:
        raise CheckpointError("its image processor's size is not its tower's image_size")
    if not (overrides := settings.mm_processor_kwargs):
        return vision
    for key in overrides.keys() - family.adjustable:
        known = ", ".join(family.adjustable) or "none"
        raise SettingsError(
            f"mm_processor_kwargs has no key {key!r} for this model: it has {known}"
        )
    try:
        return family.read(config, processor | overrides)
    except CheckpointError as error:
        raise SettingsError(f"mm_processor_kwargs: {error.__cause__}") from None
