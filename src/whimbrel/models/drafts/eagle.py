"""EAGLE heads, in their authors' layout and in that of `speculators`.

A head is a Llama layer that predicts the token after next, from a token and the target's state.
"""

import re
from collections.abc import Sequence

import msgspec

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import Block, LayerSpec, PreNormBlock
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.base import LayerCount
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.drafts.head import Head, HeadConfig, speculators_kind
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class EagleConfig(HeadConfig, frozen=True, kw_only=True):
    """An EAGLE head's config.json: a Llama config, and the options of the head's variants."""

    num_hidden_layers: LayerCount = 1
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    layernorms: bool = False

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention, self.mlp)

    def check_options(self, config: Json) -> None:
        """Refuse none: trainers copy the target's keys to a head, but train a Llama layer."""

    @classmethod
    def of(cls, config: Json) -> "EagleConfig":
        """Read either layout. `speculators` nests the layer's keys."""
        flat = dict(config)
        if isinstance(layer := config.get("transformer_layer_config"), dict):
            flat = {"norm_before_residual": True} | layer | config | {"num_hidden_layers": 1}
        head, nested = cls.read(flat), config.get("eagle_config")
        outputs = (
            nested.get("eagle_aux_hidden_state_layer_ids") if isinstance(nested, dict) else None
        )
        if head.eagle_aux_hidden_state_layer_ids or not outputs:
            return head
        inputs = tuple(int(layer) + 1 for layer in outputs)
        return msgspec.structs.replace(head, eagle_aux_hidden_state_layer_ids=inputs)


class _EagleHead(Head):
    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        self._config = EagleConfig.of(scope.checkpoint.config)
        super().__init__(self._config, target, scope)
        match scope.checkpoint.config.get("speculators_config"):
            case {"proposal_methods": [{"speculative_tokens": int(steps)}, *_]} if 0 < steps <= 8:
                self.steps = steps

    def _block_without_input_norm(self, layer: Scope, inputs: int) -> Block:
        """Load a block that stores no input norm, and whose attention takes `[tokens, inputs]`."""
        unused = layer.norm(inputs, self._config.norm._replace(learned=False))
        return PreNormBlock(layer, self._config.layer(0), self._config.norm, input_norm=unused)


class Eagle(_EagleHead):
    """An EAGLE or EAGLE-2 head, which reads the target's final hidden state."""

    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        super().__init__(target, scope)
        config, layers = self._config, scope / "layers"
        self._merge = Linear(scope / "fc", self.width, 2 * self.width)
        self._blocks = [
            config.build_block(layers / index, index)
            if index or config.layernorms
            else self._block_without_input_norm(layers / index, self.width)
            for index in range(config.num_hidden_layers)
        ]
        names = ("embedding_layernorm", "pre_lm_head_layernorm") if config.layernorms else ()
        self._norms = [self._norm(scope / name) for name in names]

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        ops, norms, token = self._ops, self._norms, self._embed(batch.tokens)
        residual = self._merge(
            ops.tensor.join([ops.norm.rms_norm(token, norms[0]) if norms else token, features])
        )
        x = None
        for block in self._blocks:
            normed = residual if x is None and not norms else block.norm_input(x, residual)
            rows = batch.output_rows if block is self._blocks[-1] else None
            x, residual = block.run_branches(normed, residual, batch, rows)
        ops.tensor.add(x, residual)
        hidden = ops.norm.rms_norm(residual, norms[1]) if norms else residual
        return hidden, hidden


class Eagle3(_EagleHead):
    """An EAGLE-3 head, which fuses the inputs of several of the target's layers."""

    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        super().__init__(target, scope)
        config, layer, count = self._config, scope / "layers.0", target.num_hidden_layers
        self._tap(config.eagle_aux_hidden_state_layer_ids or (2, count // 2, count - 3), target)
        inputs = len(self.taps) * target.hidden_size
        self._fc = Linear(scope / "fc", self.width, inputs)
        parts = range(len(self.taps) if config.fc_norm else 0)
        self._part_norms = [self._norm(scope / "fc_norm" / i, target.hidden_size) for i in parts]
        self._input_norm = (
            self._norm(scope / "input_norm", inputs) if config.norm_before_fc else None
        )
        self._token_norm = self._norm(layer / "input_layernorm")
        self._feature_norm = self._norm(layer / "hidden_norm")
        self._block = self._block_without_input_norm(layer, 2 * self.width)
        self._last_norm = self._norm(scope / "norm")

    def fuse(self, states: Sequence[Tensor]) -> Tensor:
        ops, norms = self._ops, self._part_norms
        joined = ops.tensor.join(list(map(ops.norm.rms_norm, states, norms)) if norms else states)
        return self._fc(ops.norm.rms_norm(joined, self._input_norm) if self._input_norm else joined)

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        ops, config = self._ops, self._config
        normed = ops.norm.rms_norm(features, self._feature_norm)
        x = ops.tensor.join(
            [ops.norm.rms_norm(self._embed(batch.tokens), self._token_norm), normed]
        )
        residual = normed if config.norm_before_residual else features
        x, residual = self._block.run_branches(x, residual, batch, batch.output_rows)
        hidden = ops.norm.add_rms_norm(x, residual, self._last_norm)
        return hidden, hidden if config.norm_output else residual


def may_be_head(config: Json) -> bool:
    """Whether a config may be an EAGLE head's. Only their tensors tell the oldest from a Llama."""
    names = f"{config.get('model_type')} {config.get('architectures')}".lower()
    is_marked = speculators_kind(config) or "draft_vocab_size" in config or "eagle" in names
    return bool(is_marked) or config.get("num_hidden_layers") == 1


def recognize(checkpoint: Checkpoint) -> type[Eagle] | type[Eagle3] | None:
    """Return the checkpoint's class of EAGLE head, if it is one, and rename its tensors to suit."""
    kind = speculators_kind(checkpoint.config)
    is_eagle3 = kind == "eagle3" or "draft_vocab_size" in checkpoint.config
    if not (kind or is_eagle3 or checkpoint.shape_of("fc.weight")):
        return None
    checkpoint.rename(_tensor_name)
    return Eagle3 if is_eagle3 or checkpoint.shape_of("layers.0.hidden_norm.weight") else Eagle


def _tensor_name(stored: str) -> str:
    return re.sub(r"^(midlayer|transformer)\.", "layers.0.", stored).replace("fusion_fc.", "fc.")
