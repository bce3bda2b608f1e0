"""What each of `torch_npu`'s fused ops cannot take, and the warning when PyTorch runs it."""

import logging
from collections.abc import Mapping
from enum import Enum

logger = logging.getLogger(__name__)

_ATTENTION = "npu_fused_infer_attention_score"


class Limit(Enum):
    """A case that a fused op cannot take: the op's name, and the case."""

    LAYER_NORM = "npu_rms_norm", "LayerNorm"
    NORM_GROUPS = "npu_rms_norm", "a norm with a bias, or with weights for each head or group"
    GATE = "npu_swiglu", "a gate other than plain SiLU"
    ROTATED = "npu_rotary_mul", "RoPE over 896 or more values, or 1,000 or more heads"
    FLOAT32 = _ATTENTION, "attention in float32"
    FP8_CACHE = _ATTENTION, "attention over an FP8 cache"
    HEAD_DIM = _ATTENTION, "a head size that is above 512, or no multiple of 16"
    HEADS = _ATTENTION, "more than 256 query heads, or more than 64 for one KV head"
    SOFT_CAP = _ATTENTION, "attention with a soft cap"
    SINKS = _ATTENTION, "attention with sinks"
    WINDOWED_TREE = _ATTENTION, "a tree of draft tokens in a window or a chunk"
    KEYS = _ATTENTION, "more than 262,144 keys in a request"

    def __str__(self) -> str:
        return f"{self.value[1]} (not {self.value[0]})"


class Limits:
    """Logs each limit that a model meets, once."""

    def __init__(self) -> None:
        self.met: set[Limit] = set()

    def allow(self, applies: Mapping[Limit, object]) -> bool:
        """Whether the fused op may run, because none of these limits applies."""
        met = [limit for limit, does in applies.items() if does]
        for limit in met:
            if limit not in self.met:
                self.met.add(limit)
                logger.warning("the npu back end falls back on plain PyTorch for %s", limit)
        return not met
