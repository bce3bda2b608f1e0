"""Qwen3-Embedding and Qwen3-Reranker: Qwen3's decoder, with a pooler in place of its LM head."""

from typing import ClassVar

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.sentence_files import Mode
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.pooling import HostLayer, linear, load_linear
from whimbrel.layers.scope import Scope
from whimbrel.models.pooling.base import PoolingConfig, PoolingModel
from whimbrel.models.qwen import Qwen3Config
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Qwen3PoolingConfig(PoolingConfig, frozen=True, kw_only=True):
    is_causal: ClassVar[bool] = True
    renames: ClassVar[dict[str, str]] = {r"^(embed_tokens|layers|norm)\.": r"model.\1."}

    decoder: Qwen3Config

    def __post_init__(self) -> None:
        if not all(0 <= token < self.vocab_size for token in self._answers):
            raise ValueError("a token of the module LogitScore is outside the vocabulary")
        super().__post_init__()

    @classmethod
    def derive(cls, config: Json) -> Json:
        if config.get("is_causal") is False:
            raise CheckpointError("config.json: is_causal false is not supported in this family")
        return {"decoder": Qwen3Config.read(config)}

    def check_options(self, config: Json) -> None:
        """The decoder's config has checked them."""

    @property
    def positions(self) -> int:
        return self.decoder.context

    @property
    def head_mode(self) -> Mode:
        return "lasttoken"

    @property
    def _answers(self) -> list[int]:
        tokens = self.sentence_pipeline.true_token_id, self.sentence_pipeline.false_token_id
        return [token for token in tokens if token is not None]

    def build(self, scope: Scope) -> PoolingModel:
        return PooledDecoder(self, scope)

    def load_head(self, scope: Scope) -> list[HostLayer]:
        if not self._answers:
            return [load_linear(scope / "score", 1, self.hidden_size)]
        is_tied = self.decoder.tie_word_embeddings and not (scope / "lm_head").is_stored
        head = scope / ("model.embed_tokens" if is_tied else "lm_head")
        rows = head.matrix(self.vocab_size, self.hidden_size, outputs=np.array(self._answers))
        yes, *no = rows.dequantize().astype(np.float32)
        return [linear((yes - sum(no))[None])]


class PooledDecoder(PoolingModel):
    def __init__(self, config: Qwen3PoolingConfig, scope: Scope) -> None:
        # Tied, the decoder asks for no LM head, which an embedding model does not store.
        tied = config.decoder.tie_word_embeddings or not (scope / "lm_head").is_stored
        body = msgspec.structs.replace(config.decoder, tie_word_embeddings=tied)
        self._decoder, self.pooler = body.build(scope), config.load_pooler(scope)

    def states(self, batch: Batch, token_types: Tensor) -> Tensor:
        return self._decoder(batch)
