"""What EAGLE heads and block drafters share: they read the target's states, and its vocabulary."""

import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.layers.vocabulary import pack_vocabulary
from whimbrel.models.base import Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.drafts.base import Draft
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

_FOR_TRAINING = ("t2d", "verifier_lm_head", "verifier_norm")


class HeadConfig(DecoderConfig, frozen=True, kw_only=True):
    """The keys that every head's config.json has: those of its layers, and two sizes."""

    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None

    def build_least(self, scope: Scope) -> None:
        """Build what every head with this config has. Only its tensors would tell the rest."""
        scope = scope.for_draft_head()
        for index in range(self.num_hidden_layers):
            self.build_block(scope / "layers" / index, index)
        if (size := self.draft_vocab_size) and size != self.vocab_size:
            pack_vocabulary(scope, (scope / "lm_head").matrix(size, self.hidden_size))


class Head(Draft):
    """A draft that uses the target's embedding and LM head, if it stores none."""

    def __init__(self, config: HeadConfig, target: DecoderConfig, scope: Scope) -> None:
        ops = self._ops = scope.ops
        self._norm_kind, self.width = config.norm, config.hidden_size
        if config.vocab_size != target.vocab_size:
            raise CheckpointError(f"its vocab_size is {config.vocab_size}, not {target.vocab_size}")
        expected = config.target_hidden_size or self.width
        has_own = (scope / "embed_tokens").is_stored
        if expected != target.hidden_size or not (has_own or self.width == expected):
            raise CheckpointError(
                f"it is for a hidden_size of {expected}, but the model's is {target.hidden_size}"
            )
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
        return scope.norm(width or self.width, self._norm_kind)

    def _tap(self, layers: tuple[int, ...], target: DecoderConfig) -> None:
        """Draft from the inputs of these layers of the target."""
        self.taps, count = layers, target.num_hidden_layers
        if not all(0 <= layer < count for layer in layers):
            raise CheckpointError(f"it reads layers {list(layers)}, but the model has {count}")


def speculators_kind(config: Json) -> str | None:
    """The kind of head, if the config has the layout of `speculators`."""
    kind: str | None = config.get("speculators_model_type")
    if kind not in (None, "eagle", "eagle3", "dflash"):
        raise CheckpointError(f"speculators_model_type {kind!r} is not supported")
    return kind
