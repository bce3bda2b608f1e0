"""The multi-token prediction layer that DeepSeek and GLM store after their last one."""

from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.deepseek import DeepseekMoeConfig
from whimbrel.models.drafts.base import Draft
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Mtp(Draft):
    """A draft of one more decoder layer, fed a token's embedding and the target's final state."""

    spans_replicas = True

    def __init__(self, config: DeepseekMoeConfig, scope: Scope) -> None:
        self._ops, self.width = scope.ops, config.hidden_size
        layer = scope / "model.layers" / config.num_hidden_layers
        self._token_norm, self._feature_norm, self._norm = (
            (layer / name).norm(self.width, config.norm)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        for copy in ("embed_tokens", "shared_head.head"):  # copies of the target's
            (layer / copy).skip()
        self._merge = Linear(layer / "eh_proj", self.width, 2 * self.width)
        self._block = config.build_block(layer, config.num_hidden_layers)

    def __call__(self, batch: Batch, features: Tensor | None) -> tuple[Tensor, Tensor]:
        ops = self._ops
        token = ops.norm.rms_norm(self.target.embed(batch.tokens), self._token_norm)
        merged = self._merge(
            ops.tensor.join([token, ops.norm.rms_norm(features, self._feature_norm)])
        )
        x, residual = self._block(None, merged, batch.fresh(), batch.output_rows)
        hidden = ops.norm.add_rms_norm(x, residual, self._norm)
        return hidden, hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.logits(hidden)
