"""What each of `torch_npu`'s fused ops cannot take, and the warning when PyTorch runs it."""

import logging
from collections.abc import Mapping
from enum import Enum

logger = logging.getLogger(__name__)


class Limit(Enum):
    """A case that a fused op cannot take: the op's name, and the case."""

    LAYER_NORM = "npu_rms_norm", "LayerNorm"
    NORM_GROUPS = "npu_rms_norm", "a norm with a bias, or with weights for each head or group"
    GATE = "npu_swiglu", "a gate other than plain SiLU"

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
