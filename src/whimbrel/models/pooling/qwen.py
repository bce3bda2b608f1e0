"""Qwen3-Embedding and Qwen3's classifiers: the decoder, with a pooler in place of its LM head."""

from typing import ClassVar

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.sentence_files import Mode
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.pooling import HostLayer, load_linear
from whimbrel.layers.scope import Scope
from whimbrel.models.pooling.base import PoolingConfig, PoolingModel
from whimbrel.models.qwen import Qwen3Config
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class Qwen3PoolingConfig(PoolingConfig, frozen=True, kw_only=True):
    is_causal: ClassVar[bool] = True
    renames: ClassVar[dict[str, str]] = {r"^(embed_tokens|layers|norm)\.": r"model.\1."}

    decoder: Qwen3Config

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

    def build(self, scope: Scope) -> PoolingModel:
        return PooledDecoder(self, scope)

    def load_head(self, scope: Scope) -> list[HostLayer]:
        return [load_linear(scope / "score", 1, self.hidden_size)]


class PooledDecoder(PoolingModel):
    def __init__(self, config: Qwen3PoolingConfig, scope: Scope) -> None:
        # Tied, the decoder asks for no LM head, which an embedding model does not store.
        tied = config.decoder.tie_word_embeddings or not (scope / "lm_head").is_stored
        body = msgspec.structs.replace(config.decoder, tie_word_embeddings=tied)
        self._decoder, self.pooler = body.build(scope), config.load_pooler(scope)

    def states(self, batch: Batch, token_types: Tensor) -> Tensor:
        return self._decoder(batch)
