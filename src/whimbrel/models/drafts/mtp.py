"""The multi-token prediction layers that come with DeepSeek, GLM and Qwen checkpoints."""

from whimbrel.core.errors import SettingsError
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.base import ModelConfig
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.deepseek import DeepseekMoeConfig
from whimbrel.models.drafts.base import Draft
from whimbrel.models.qwen3_5 import Qwen35Config
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Mtp(Draft):
    """A draft of one more decoder layer, fed a token's embedding and the target's final state."""

    spans_replicas = True

    def __init__(
        self, config: DecoderConfig, layer: Scope, merge: Scope, norms: list[Scope]
    ) -> None:
        """`norms` are those of the embedding, of the target's state, and of the output."""
        self._ops, self.width = layer.ops, config.hidden_size
        self._token_norm, self._feature_norm, self._norm = (
            norm.norm(self.width, config.norm) for norm in norms
        )
        self._merge = Linear(merge, self.width, 2 * self.width)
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


def load_mtp(config: ModelConfig, scope: Scope) -> Mtp:
    """Load the first MTP layer of the target's own checkpoint."""
    if isinstance(config, DeepseekMoeConfig) and config.num_nextn_predict_layers:
        layer = scope / "model.layers" / config.num_hidden_layers
        for copy in ("embed_tokens", "shared_head.head"):  # copies of the target's
            (layer / copy).skip()
        norms = [layer / name for name in ("enorm", "hnorm", "shared_head.norm")]
        return Mtp(config, layer, layer / "eh_proj", norms)
    if isinstance(config, Qwen35Config) and config.mtp_num_hidden_layers:
        if config.mtp_use_dedicated_embeddings:
            raise SettingsError(
                "speculative is mtp, but mtp_use_dedicated_embeddings is not supported"
            )
        mtp = scope / "mtp"
        norms = [mtp / name for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
        return Mtp(config, mtp / "layers.0", mtp / "fc", norms)
    raise SettingsError("speculative is mtp, but this model has no MTP layer that we read")
