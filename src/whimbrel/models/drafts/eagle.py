"""EAGLE heads, in their authors' layout and in that of `speculators`.

A head is a Llama layer that predicts the token after next, from a token and the target's state.
"""

import re
from collections.abc import Sequence

import msgspec
import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.blocks import Block, PreNormBlock
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.layers.vocabulary import pack_vocabulary
from whimbrel.models.base import LayerCount, Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.drafts.base import Draft
from whimbrel.models.llama import LlamaConfig
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

_FOR_TRAINING = ("t2d", "verifier_lm_head", "verifier_norm")


class HeadConfig(LlamaConfig, frozen=True, kw_only=True):
    """An EAGLE head's config.json: a Llama config, and the options of the head's variants."""

    num_hidden_layers: LayerCount = 1
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    layernorms: bool = False

    def check_options(self, config: Json) -> None:
        """Refuse none: trainers copy the target's keys to a head, but train a Llama layer."""

    @classmethod
    def of(cls, config: Json) -> "HeadConfig":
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

    def build_least(self, scope: Scope) -> None:
        """Build what every head with this config has. Only its tensors would tell the rest."""
        self.build_block(scope / "layers.0", 0)
        if (size := self.draft_vocab_size) and size != self.vocab_size:
            pack_vocabulary(scope, (scope / "lm_head").matrix(size, self.hidden_size))


class Head(Draft):
    """The base of EAGLE heads, which use the target's embedding and LM head if they store none."""

    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        self._ops, self._config = scope.ops, HeadConfig.of(scope.checkpoint.config)
        ops, config, self.width = scope.ops, self._config, self._config.hidden_size
        if config.vocab_size != target.vocab_size:
            raise CheckpointError(f"its vocab_size is {config.vocab_size}, not {target.vocab_size}")
        expected = config.target_hidden_size or self.width
        has_own = (scope / "embed_tokens").is_stored
        if expected != target.hidden_size or not (has_own or self.width == expected):
            raise CheckpointError(
                f"it is for a hidden_size of {expected}, but the model's is {target.hidden_size}"
            )
        match scope.checkpoint.config.get("speculators_config"):
            case {"proposal_methods": [{"speculative_tokens": int(steps)}, *_]} if 0 < steps <= 8:
                self.steps = steps
        for name in _FOR_TRAINING:
            (scope / name).skip()
        self._table = self._head = None
        if has_own:
            table = (scope / "embed_tokens").matrix(config.vocab_size, self.width)
            self._table = pack_vocabulary(scope, table)
        size = config.draft_vocab_size or config.vocab_size
        if size != config.vocab_size or (scope / "lm_head").is_stored:
            self._head = pack_vocabulary(scope, (scope / "lm_head").matrix(size, self.width))
        if size != config.vocab_size or scope.checkpoint.shape_of("d2t"):
            ids = np.arange(size) + scope.checkpoint.ids("d2t", (size,))
            if ids.min() < 0 or ids.max() >= config.vocab_size:
                raise CheckpointError(f"d2t maps to ids outside the {config.vocab_size} tokens")
            self.vocabulary = ops.upload(ids.astype(np.int32))

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            return self.target.logits(hidden)
        return self._ops.linear.logits(hidden, self._head)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._table is None:
            return self.target.embed(tokens)
        return self._ops.linear.embed(tokens, self._table)

    def _norm(self, scope: Scope, width: int | None = None) -> Norm:
        return scope.norm(width or self.width, self._config.norm)

    def _block_without_input_norm(self, layer: Scope, inputs: int) -> Block:
        """Load a block that stores no input norm, and whose attention takes `[tokens, inputs]`."""
        unused = layer.norm(inputs, self._config.norm._replace(learned=False))
        return PreNormBlock(layer, self._config.layer(0), self._config.norm, input_norm=unused)


class Eagle(Head):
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


class Eagle3(Head):
    """An EAGLE-3 head, which fuses the inputs of several of the target's layers."""

    def __init__(self, target: DecoderConfig, scope: Scope) -> None:
        super().__init__(target, scope)
        config, layer, count = self._config, scope / "layers.0", target.num_hidden_layers
        self.taps = config.eagle_aux_hidden_state_layer_ids or (2, count // 2, count - 3)
        if not all(0 <= tap < count for tap in self.taps):
            raise CheckpointError(f"it reads layers {list(self.taps)}, but the model has {count}")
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
    is_marked = _speculators_kind(config) or "draft_vocab_size" in config or "eagle" in names
    return bool(is_marked) or config.get("num_hidden_layers") == 1


def _speculators_kind(config: Json) -> str | None:
    kind: str | None = config.get("speculators_model_type")
    if kind not in (None, "eagle", "eagle3"):
        raise CheckpointError(f"speculators_model_type {kind!r} is not supported")
    return kind


def recognize(checkpoint: Checkpoint) -> type[Eagle] | type[Eagle3] | None:
    """Return the checkpoint's class of EAGLE head, if it is one, and rename its tensors to suit."""
    kind = _speculators_kind(checkpoint.config)
    is_eagle3 = kind == "eagle3" or "draft_vocab_size" in checkpoint.config
    if not (kind or is_eagle3 or checkpoint.shape_of("fc.weight")):
        return None
    checkpoint.rename(_tensor_name)
    return Eagle3 if is_eagle3 or checkpoint.shape_of("layers.0.hidden_norm.weight") else Eagle


def _tensor_name(stored: str) -> str:
    return re.sub(r"^(midlayer|transformer)\.", "layers.0.", stored).replace("fusion_fc.", "fc.")
