"""Phi-3 and Phi-4: Mistral with fused projections, and perhaps partial RoPE or LongRoPE."""

from dataclasses import replace

from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.rope import read_rope
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig

_ORIGINAL = "original_max_position_embeddings"


class Phi3Config(WindowedConfig, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Read RoPE's settings. The first releases called LongRoPE `su` or `yarn`."""
        group = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(group, dict):
            group = group | {_ORIGINAL: config.get(_ORIGINAL) or group.get(_ORIGINAL) or 4096}
            if group.get("rope_type", group.get("type")) in ("su", "yarn"):
                group["rope_type"] = "longrope"
        config = config | {"rope_scaling": group}
        return {"rope": read_rope(config, 10_000.0, 4096, 1.0, has_longrope=True)}

    @property
    def rope_switch(self) -> int:
        return self.rope.original_max_position_embeddings if self.rope.long_factor else 0

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=True)
        if window and window >= self.context:  # as in Phi-3.5; a full cache has better prefix hits
            window = None
        return LayerSpec(replace(self.attention, window=window, fused_qkv=True), self.mlp)
