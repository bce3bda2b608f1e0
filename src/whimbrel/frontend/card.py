"""What a client may want to know of a model before it sends a request."""

import hashlib
from dataclasses import dataclass
from typing import Self

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.request import Limits
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Json
from whimbrel.text.generation_defaults import interactive_defaults


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """A model's kind, abilities and files. It holds neither them nor the tokenizer."""

    family: str
    context: int
    capabilities: list[str]  # in Ollama's words
    interactive_defaults: Json
    template: str
    format: str
    number_format: str  # as stored
    size: int  # of the weights' files, in bytes
    modified: float  # in seconds since the epoch
    digest: str  # changes whenever those files do

    @classmethod
    def of(cls, checkpoint: Checkpoint, processor: InputProcessor, limits: Limits) -> Self:
        config, files = checkpoint.config, checkpoint.weight_files
        completes = limits.generates and not limits.encoder_input_bytes
        capabilities = {
            "completion": completes,
            "tools": completes and processor.template,
            "thinking": completes and processor.can_reason,
            "vision": not limits.image_refusal,
            "embedding": limits.pools,
        }
        stamps = [(str(file.path), file.stamp) for file in files]
        quantized = (config.get("quantization_config") or {}).get("quant_method")
        return cls(
            family=str(config.get("model_type")),
            context=limits.context,
            capabilities=[name for name, has in capabilities.items() if has],
            interactive_defaults=interactive_defaults(processor.defaults),
            template=processor.template,
            format="gguf" if files and files[0].path.suffix == ".gguf" else "safetensors",
            number_format=str(quantized or config.get("dtype") or config.get("torch_dtype") or ""),
            size=sum(file.size for file in files),
            modified=max((file.path.stat().st_mtime for file in files), default=0),
            digest=hashlib.sha256(repr((config, stamps)).encode()).hexdigest(),
        )
