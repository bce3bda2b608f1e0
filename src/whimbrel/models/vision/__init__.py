"""The vision parts of multimodal families, and the registry that finds one by its `model_type`."""

from importlib import import_module

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.models.vision.config import VisionConfig

__all__ = ["VisionConfig", "read_vision"]

_FAMILIES = {
    "gemma3": "gemma3.Gemma3Vision",
    "gemma4": "gemma4.Gemma4Vision",
    "idefics3": "smolvlm.SmolVlmVision",
    "qwen2_5_vl": "qwen2_5.Qwen25Vision",
    "qwen3_5": "qwen3.Qwen35Vision",
    "qwen3_5_moe": "qwen3.Qwen35Vision",
    "qwen3_vl": "qwen3.Qwen3Vision",
    "qwen3_vl_moe": "qwen3.Qwen3Vision",
    "smolvlm": "smolvlm.SmolVlmVision",
}


def read_vision(checkpoint: Checkpoint, settings: EngineSettings) -> VisionConfig | None:
    """Read a checkpoint's vision config, or return `None` if it has none.

    Raises `CheckpointError` if its images cannot be read, though its text may run.
    """
    config, kind = checkpoint.config, str(checkpoint.config.get("model_type"))
    if not isinstance(config.get("vision_config"), dict):
        return None
    if kind not in _FAMILIES:
        raise CheckpointError(f"the vision tower of {kind} is not supported")
    if not (processor := checkpoint.image_processor_config()):
        raise CheckpointError("it has no preprocessor_config.json")
    file, name = _FAMILIES[kind].split(".")
    family: type[VisionConfig] = getattr(import_module(f"{__name__}.{file}"), name)
    vision = family.read(config, processor)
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
