"""Mixtral: Mistral with a mixture of experts for each MLP."""

from typing import ClassVar

from whimbrel.layers.expert_stacks import ExpertShape
from whimbrel.layers.experts import Experts
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Size
from whimbrel.models.llama import Branch, Llama, WindowedConfig
from whimbrel.ops.activation import SILU
from whimbrel.ops.moe import Routing


class MoeConfig(WindowedConfig, frozen=True, kw_only=True):
    """The keys that other mixtures of experts took over from Mixtral."""

    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.experts.check()

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            count=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=True),
            activation=SILU,
        )


class MixtralConfig(MoeConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1_000_000.0
    default_positions: ClassVar[int] = 131_072

    rms_norm_eps: float = 1e-5


class Mixtral(Llama):
    Config = MixtralConfig
    has_experts = True

    @classmethod
    def load_mlp(cls, config: MixtralConfig, layer: Scope, index: int) -> Branch:
        block = layer / ("mlp" if (layer / "mlp.gate").is_stored else "block_sparse_moe")
        return Experts(block, block / "gate", config.experts)
