"""Refuses a model that cannot run from its config, before any weight is downloaded."""

from whimbrel.checkpoint import Checkpoint, Source, open_checkpoint
from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import SettingsError
from whimbrel.core.extras import require_extra
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.estimate import check_room
from whimbrel.models import read_config
from whimbrel.models.base import ModelConfig


def open_model(model: str, settings: EngineSettings) -> Checkpoint:
    """Open a model's checkpoint. Its weights are only downloaded if it can run and may fit."""

    def check(shapes: Checkpoint) -> None:
        config = check_with_draft(shapes.config, settings)
        if shapes.config.get("model_type") == "whisper":
            require_extra("audio", "transcribing")
        if settings.load_format != "dummy":
            check_room(shapes, config, settings)

    _check_extras(settings)
    return open_checkpoint(model, settings.load_format, check, source=Source.of(settings))


def _check_extras(settings: EngineSettings) -> None:
    if settings.torch_device:
        require_extra("torch", f"device {settings.device}")
        if settings.device.startswith("npu"):
            require_extra("torch-npu", "device npu")
    elif settings.attention_backend == "flashinfer":
        require_extra("flashinfer", "attention_backend flashinfer")
    elif settings.device == "cuda" or settings.cpu_experts or settings.attention_backend != "auto":
        require_extra("cuda", "the GPU")
    if settings.tp > 1:
        require_extra("distributed", "tp")


def check_config(config: Json, settings: EngineSettings) -> ModelConfig:
    """Read config.json, refusing a family, an option or a combination of flags that cannot run."""
    model = read_config(config)
    method = (config.get("quantization_config") or {}).get("quant_method", "no quantised format")
    if settings.require_quantization not in (None, str(method).lower().replace("_", "-")):
        raise SettingsError(
            f"quantization {settings.require_quantization} was asked for, but the checkpoint is "
            f"stored in {method}"
        )
    settings.check_combinations(
        has_experts=model.has_experts,
        has_encoder=model.has_encoder,
        compresses_cache=model.compresses_cache,
        has_state=model.has_state,
        pools=model.pools,
    )
    return model


def check_with_draft(config: Json, settings: EngineSettings) -> ModelConfig:
    """Run `check_config`, and check the config of any draft that `settings` name."""
    from whimbrel.models.drafts import check_draft  # which imports several families

    model = check_config(config, settings)
    if settings.speculative and settings.speculative not in ("ngram", "mtp"):
        check_draft(settings.speculative, Source.of(settings))
    return model
