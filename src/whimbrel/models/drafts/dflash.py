"""DFlash block drafters, in their authors' layout and in that of `speculators`.

A block is the last token and then mask tokens. Qwen3 layers run it in one pass, and each mask
predicts the token in its own place. The keys before the block come from the target's states.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.context_attention import ContextAttention, ContextAttentionShape
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.drafts.head import Head, HeadConfig, speculators_kind
from whimbrel.models.options import Options
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class DFlashConfig(HeadConfig, frozen=True, kw_only=True):
    """A block drafter's config.json, with the keys that either layout nests at the top level."""

    aliases: ClassVar[dict[str, str]] = {"swa_window_size": "sliding_window", "is_causal": "causal"}
    fixed: ClassVar[Options] = {
        "attention_mode": ("gqa", "mha"),
        "attention_sink_bias": (False,),
        "backbone_rotary_base": (),
        "causal_head": (False,),
        "conv_kernel_size": (0,),  # DFlash 2
        "selector_rank": (0,),
        "input_embedding_scale": (1,),
        "is_neox_style": (True,),
        "markov_rank": (0,),  # DSpark
        "projector_type": ("dflash",),
        "use_aux_hidden_state": (True,),
    }

    block_size: Annotated[int, msgspec.Meta(ge=2)]
    mask_token_id: Count
    num_target_layers: Size | None = None
    target_layer_ids: tuple[int, ...] = ()  # of the layers whose outputs it reads
    aux_hidden_state_layer_ids: tuple[int, ...] = ()  # or whose inputs, in `speculators`
    sample_from_anchor: bool = False  # whether every row predicts the token after its own instead
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    use_swa: bool = False  # whether all layers slide, unless `layer_types` names some
    sliding_window: Size | None = None
    sliding_window_non_causal: bool = False
    causal: bool | None = None  # within a block; by default, only the layers named as sliding are

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layer_types)
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id is not among the {self.vocab_size} tokens")
        if (self.use_swa or self._sliding_layers) and not self.sliding_window:
            raise ValueError("some layers slide, but there is no sliding_window")
        super().__post_init__()

    @classmethod
    def of(cls, config: Json) -> "DFlashConfig":
        layer, own = (
            config.get(key) or {} for key in ("transformer_layer_config", "dflash_config")
        )
        if not (isinstance(layer, dict) and isinstance(own, dict)):
            raise CheckpointError("dflash_config and transformer_layer_config must be objects")
        return cls.read(layer | config | own)

    def layer(self, index: int) -> LayerSpec:
        is_named = index in self._sliding_layers
        slides = is_named or (self.use_swa and not self._sliding_layers)
        causal = is_named and not self.sliding_window_non_causal
        attention = replace(
            self.attention,
            head_norm=self.norm,
            window=self.sliding_window if slides else None,
            causal=causal if self.causal is None else self.causal,
        )
        return LayerSpec(ContextAttentionShape.of(attention), self.mlp)

    def taps(self, target_layers: int) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. By default they are evenly spaced."""
        gaps, span = self.num_hidden_layers - 1, target_layers - 4
        spaced = [round(1 + i * span / gaps) for i in range(gaps + 1) if gaps]
        outputs = self.target_layer_ids or spaced or [target_layers // 2]
        return self.aux_hidden_state_layer_ids or tuple(layer + 1 for layer in outputs)

    @property
    def _sliding_layers(self) -> list[int]:
        return [i for i, kind in enumerate(self.layer_types or ()) if kind == "sliding_attention"]


class DFlash(Head):
    """A block drafter. Its cache holds a row for each of the target's tokens, and then a block."""

    steps: int

    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        config, count = DFlashConfig.of(scope.checkpoint.config), target.num_hidden_layers
        super().__init__(config, target, scope)
        if config.num_target_layers not in (None, count):
            raise CheckpointError(
                f"its num_target_layers is {config.num_target_layers}, but the model has {count}"
            )
        if count in (taps := config.taps(count)):
            raise CheckpointError(
                "it reads the output of the model's last layer, which is not supported"
            )
        self._tap(taps, target)
        self.mask_token = config.mask_token_id
        self.silent_rows = int(not config.sample_from_anchor)  # which lead a block, and draft none
        self.steps = config.block_size - self.silent_rows
        self._fc = Linear(scope / "fc", self.width, len(self.taps) * target.hidden_size)
        self._feature_norm = self._norm(scope / "hidden_norm")
        layers = range(config.num_hidden_layers)
        self._blocks = [config.build_block(scope / "layers" / index, index) for index in layers]
        self._last_norm = self._norm(scope / "norm")

    def fuse(self, states: Sequence[Tensor]) -> Tensor:
        return self._ops.norm.rms_norm(self._fc(self._ops.tensor.join(states)), self._feature_norm)

    def store(self, batch: Batch, features: Tensor) -> None:
        """Cache every layer's keys and values for the target's `features` `[tokens, width]`."""
        for block in self._blocks:
            assert isinstance(block.mixer, ContextAttention)
            block.mixer.store(features, batch)

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run a batch of blocks, which take no features and pass none on."""
        x, residual = None, self._embed(batch.tokens)
        for block in self._blocks:
            rows = batch.output_rows if block is self._blocks[-1] else None
            x, residual = block(x, residual, batch, rows)
        return self._ops.norm.add_rms_norm(x, residual, self._last_norm), None


def recognize(checkpoint: Checkpoint) -> type[DFlash] | None:
    """Return the class of block drafters, if the checkpoint's config says that it is one."""
    config = checkpoint.config
    is_named = "dflash" in f"{speculators_kind(config)} {config.get('architectures')}".lower()
    return DFlash if is_named or "dflash_config" in config else None
